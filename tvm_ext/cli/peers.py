"""Running a model file in its own runtime: ONNX Runtime or LiteRT."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvm_ext.support.errors import Error, explained, import_extra

Inputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Peer:
    name: str
    run: Callable[[Inputs], list[np.ndarray]]


def open_peer(path: Path, *, threads: int = 1, reference: bool = False) -> Peer:
    """The runtime of this file's format. `reference` asks for its plain arithmetic, not speed."""
    with path.open("rb") as file:
        head = file.read(8)
    with explained(f"{path}: its own runtime cannot load it", "Compare with another one."):
        if head[4:] == b"TFL3":
            return Peer("LiteRT", _litert(path, threads, reference))
        if head[:1] == b"\x08":
            return Peer("ONNX Runtime", _onnx_runtime(path, threads, reference))
    raise Error(f"{path}: only ONNX and TFLite models have a runtime of their own.")


def _onnx_runtime(path: Path, threads: int, reference: bool) -> Callable[[Inputs], list]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    ort = import_extra("onnxruntime", extra="peers", purpose="Running an ONNX model as it is")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4
    # Spinning workers would take the cores from whatever is timed next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if reference:  # its fused int8 kernels round otherwise than the operators that they replace
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, dict(inputs))


def _litert(path: Path, threads: int, reference: bool) -> Callable[[Inputs], list]:
    litert = import_extra(
        "ai_edge_litert.interpreter", extra="peers", purpose="Running a TFLite model as it is"
    )
    kernels = litert.OpResolverType.BUILTIN_REF if reference else litert.OpResolverType.AUTO
    interpreter = litert.Interpreter(
        model_content=path.read_bytes(), num_threads=threads, experimental_op_resolver_type=kernels
    )
    slots = [detail["index"] for detail in interpreter.get_input_details()]
    results = [detail["index"] for detail in interpreter.get_output_details()]
    shapes: list[tuple[int, ...]] | None = None

    def run(inputs: Inputs) -> list[np.ndarray]:
        """Inputs go by their order, since TFLite's names may be empty or repeat."""
        nonlocal shapes
        if shapes != (given := [array.shape for array in inputs.values()]):
            for slot, shape in zip(slots, given, strict=True):
                interpreter.resize_tensor_input(slot, shape)
            interpreter.allocate_tensors()
            shapes = given
        for slot, array in zip(slots, inputs.values(), strict=True):
            interpreter.set_tensor(slot, array)
        interpreter.invoke()
        return [interpreter.get_tensor(slot) for slot in results]

    return run
