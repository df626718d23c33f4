"""A model file's own runtime as its reference: ONNX Runtime or LiteRT."""

import os
from pathlib import Path

import numpy as np

from tvm_ext.frontend.formats import Format, identify
from tvm_ext.ir.modules import Arrays
from tvm_ext.support.errors import Error, import_extra

LITERT = "LiteRT"
TUNINGS = range(3)
_LITERT_KERNELS = ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN")
# Its fused int8 kernels round otherwise than the operators that they replace.
_ORT_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_ALL")


def run_peer(
    path: Path, inputs: Arrays, signature: str | None = None, *, tuned: int = 0
) -> tuple[str, list[np.ndarray]]:
    """The name of the runtime for this file's format, and its outputs.

    `tuned` is one of `TUNINGS`: 0 for plain arithmetic, up to 2 for what the runtime's users get.
    """
    found = identify(content := path.read_bytes())
    if found is Format.TFLITE:
        return LITERT, run_litert(content, inputs, _LITERT_KERNELS[tuned], signature)
    if found is Format.ONNX:
        return "ONNX Runtime", run_onnx_runtime(path, inputs, _ORT_LEVELS[tuned])
    raise Error(f"{path}: only ONNX and TFLite models have a runtime of their own.")


def run_onnx_runtime(path: Path, inputs: Arrays, level: str = _ORT_LEVELS[0]) -> list[np.ndarray]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    ort = import_extra("onnxruntime", extra="peers", purpose="Running an ONNX model as it is")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return [np.asarray(output) for output in session.run(None, dict(inputs))]


def run_litert(
    model: bytes, inputs: Arrays, kernels: str = "BUILTIN_REF", signature: str | None = None
) -> list[np.ndarray]:
    """Inputs go by their order, since names may be empty or repeat. `kernels` names a resolver."""
    from tvm_ext.frontend.from_tflite.storage import Model  # slow to import

    litert = import_extra(
        "ai_edge_litert.interpreter", extra="peers", purpose="Running a TFLite model as it is"
    )
    interpreter = litert.Interpreter(
        model_content=model, experimental_op_resolver_type=litert.OpResolverType[kernels]
    )
    stored = Model(model)
    if (key := stored.entry_point(signature)) is not None and stored.signatures[key].subgraph:
        entry = stored.signatures[key]
        graph = stored.subgraph(entry.subgraph)
        names = [entry.inputs[slot.index] for slot in graph.inputs]
        outputs = interpreter.get_signature_runner(key)(
            **dict(zip(names, inputs.values(), strict=True))
        )
        return [outputs[entry.outputs[slot.index]] for slot in graph.outputs]
    slots = [detail["index"] for detail in interpreter.get_input_details()]
    for slot, array in zip(slots, inputs.values(), strict=True):
        interpreter.resize_tensor_input(slot, array.shape)
    interpreter.allocate_tensors()
    for slot, array in zip(slots, inputs.values(), strict=True):
        interpreter.set_tensor(slot, array)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]
