"""Writing small ONNX models as text, and running them in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

from tests.frontend.tflite_files import compiled, random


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


def session(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def random_inputs(reference, shapes=None):
    rng, names = np.random.default_rng(0), {"float": "float32", "double": "float64"}
    inputs = {}
    for info in reference.get_inputs():
        dtype = info.type.removeprefix("tensor(").removesuffix(")")
        inputs[info.name] = random(
            rng, (shapes or {}).get(info.name, info.shape), names.get(dtype, dtype)
        )
    return inputs


def assert_matches_onnxruntime(path, *, shapes=None, tolerance=1e-4, steps=0, **given):
    """Floats may differ by `tolerance` of the output's largest value, and integers by `steps`."""
    reference, executor = session(path), compiled(path, shapes=shapes)
    inputs = random_inputs(reference, shapes) | given
    executor.run(**{name: x for name, x in inputs.items() if executor.get_input_index(name) >= 0})
    wrong = []
    for number, want in enumerate(reference.run(None, inputs)):
        got = executor.get_output(number).numpy()
        allowed = tolerance * abs(want).max() if want.dtype.kind == "f" else steps
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            wrong.append(f"output {number} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}")
        elif not (error := abs(got.astype("float64") - want).max()) <= allowed:
            wrong.append(f"output {number} is off by {error}")
    assert not wrong, wrong
