"""A model file's own runtime as its reference: ONNX Runtime or LiteRT."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tvm_ext.frontend.formats import HEAD_BYTES, Format, identify
from tvm_ext.ir.modules import Arrays
from tvm_ext.support.errors import Error, import_extra

LITERT = "LiteRT"
TUNINGS = range(3)
_LITERT_KERNELS = ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN")
# Its fused int8 kernels round otherwise than the operators that they replace.
_ORT_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_ALL")


class Peer:
    """The runtime for a file's format. Its plainest session stays open between runs."""

    def __init__(self, path: Path, signature: str | None = None) -> None:
        self._path, self._signature = path, signature
        with path.open("rb") as file:
            self._format = identify(file.read(HEAD_BYTES))
        self.name = LITERT if self._format is Format.TFLITE else "ONNX Runtime"

    def run(self, inputs: Arrays, tuned: int = 0) -> list[np.ndarray]:
        """`tuned` is one of `TUNINGS`: 0 for plain arithmetic, up to 2 for what users get."""
        if self._format is Format.TFLITE:
            return run_litert(self._content, inputs, _LITERT_KERNELS[tuned], self._signature)
        if self._format is not Format.ONNX:
            raise Error(f"{self._path}: only ONNX and TFLite models have a runtime of their own.")
        return _outputs(_session(self._path, tuned) if tuned else self._plain_session, inputs)

    @cached_property
    def _content(self) -> bytes:
        return self._path.read_bytes()

    @cached_property
    def _plain_session(self) -> Any:
        return _session(self._path, 0)


def run_peer(path: Path, inputs: Arrays) -> tuple[str, list[np.ndarray]]:
    """The name of the runtime for this file's format, and its outputs in plain arithmetic."""
    peer = Peer(path)
    return peer.name, peer.run(inputs)


def run_onnx_runtime(path: Path, inputs: Arrays) -> list[np.ndarray]:
    return _outputs(_session(path, 0), inputs)


def _session(path: Path, tuned: int) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    ort = import_extra("onnxruntime", extra="peers", purpose="Running an ONNX model as it is")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _ORT_LEVELS[tuned])
    if not tuned:  # a few runs gain nothing from memory that is kept, or from copies of weights
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_prepacking", "1")
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _outputs(session: Any, inputs: Arrays) -> list[np.ndarray]:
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
