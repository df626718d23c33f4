"""What runs under qemu for a peer: `python peer_program.py MODEL`, beside inputs.npz."""

import os
import shutil
import sys
from collections.abc import Callable

import numpy as np

Steps = tuple[Callable[[], object], Callable[[], object]]  # to set the inputs, and to run


def onnx_runtime(model: str, inputs: list[np.ndarray]) -> Steps:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {slot.name: array for slot, array in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: None, lambda: session.run(None, feed)


def litert(model: str, inputs: list[np.ndarray]) -> Steps:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model, num_threads=1)
    interpreter.allocate_tensors()

    def set_inputs() -> None:
        for slot, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(slot["index"], array)

    return set_inputs, interpreter.invoke


def main(model: str) -> None:
    load = onnx_runtime if model.endswith(".onnx") else litert
    set_inputs, run = load(model, list(np.load("inputs.npz").values()))
    for _ in range(2):  # the first run allocates, and packs weights
        set_inputs()
        os.getppid()
        run()
        os.getppid()
    shutil.copyfile("/proc/self/maps", "maps")


if __name__ == "__main__":
    main(sys.argv[1])
