"""Writing small ONNX models as text, and running them in ONNX Runtime."""

import re

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import tvm_ext
from tests.frontend.tflite_files import loaded_and_compiled, random, spanning_inputs
from tests.support import within
from tvm_ext.checking.comparison import difference, proves_nothing
from tvm_ext.checking.peers import run_onnx_runtime
from tvm_ext.checking.running import run_executor, run_library


def write(folder, text, opset=21, *, ml=5, **weights):
    """The model of this graph; `weights` become its initializers."""
    imports = f'["": {opset}, "com.microsoft": 1, "ai.onnx.ml": {ml}, "local": 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}>\n{text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def write_cases(folder, signature, lines, opset=21, **weights):
    """A model whose outputs are the results of these lines, each `Op<attributes>(inputs)`."""
    body = "\n".join(f"y{number} = {line}" for number, line in enumerate(lines))
    outputs = ", ".join(f"y{number}" for number in range(len(lines)))
    return write(folder, f"cases ({signature}) => ({outputs}) {{ {body} }}", opset, **weights)


def floats(*shape, dtype="float32"):
    return random(np.random.default_rng(shape), shape, dtype)


def assert_matches_onnxruntime(path, *, shapes=None, tolerance=1e-4, steps=0, **given):
    mod, executor = loaded_and_compiled(path, shapes)
    inputs = spanning_inputs(mod, np.random.default_rng(0)) | given
    expected = run_onnx_runtime(path, inputs)
    assert not proves_nothing(expected)
    found = difference(expected, run_executor(executor, inputs), within(tolerance, steps))
    assert not found, found


def write_lines(folder, lines, inputs, opset=21, **weights):
    """`write_cases` for these arrays. A line that starts with `3:` has three outputs.

    Returns the path, and the line of each output.
    """
    body, outputs = [], {}
    for line in lines:
        count, call = re.fullmatch(r"(?:(\d):)?(.*)", line, re.DOTALL).groups("1")
        names = [f"y{len(outputs) + number}" for number in range(int(count))]
        outputs |= dict.fromkeys(names, line)
        body.append(f"{', '.join(names)} = {call.replace('ms.', 'com.microsoft.', 1)}")
    signature = ", ".join(f"{_type_text(np.asarray(x))} {name}" for name, x in inputs.items())
    text = f"cases ({signature}) => ({', '.join(outputs)}) {{ {'  '.join(body)} }}"
    return write(folder, text, opset, **weights), list(outputs.values())


def _type_text(array):
    element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
    return element.lower() + (str(list(array.shape)) if array.ndim else "")


def run_standards_reference(path, inputs):
    return ReferenceEvaluator(onnx.load(path)).run(None, inputs)


def assert_lines_match(
    folder, lines, inputs, opset=21, *, reference=run_onnx_runtime, run=None, **weights
):
    """All lines are one model, which costs less than a model each. `run` stands in for a build."""
    path, sources = write_lines(folder, lines, inputs, opset, **weights)
    mod, _ = tvm_ext.load(path)
    results = run(mod, inputs) if run else run_library(tvm_ext.build(mod), inputs)
    faults = [
        f"{line}: {found}"
        for line, want, got in zip(sources, reference(path, inputs), results, strict=True)
        if (found := difference([want], [got], _nearly_exact))
    ]
    assert not faults, "\n".join(faults)


def _nearly_exact(want):
    return 1e-5 * (1 + abs(np.nan_to_num(want, posinf=0, neginf=0))) * (want.dtype.kind == "f")
