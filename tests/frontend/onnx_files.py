"""Writing small ONNX models as text, and running them in ONNX Runtime."""

import numpy as np
import onnx

from tests.frontend.tflite_files import loaded_and_compiled, random, spanning_inputs
from tests.support import within
from tvm_ext.checking.comparison import difference, proves_nothing
from tvm_ext.checking.peers import run_onnx_runtime
from tvm_ext.checking.running import run_executor


def write(folder, text, opset=21, **weights):
    """The model of this graph; `weights` become its initializers."""
    imports = f'["": {opset}, "com.microsoft": 1, "local": 1]'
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
