"""One engine on one model, in a process of its own that imports only that engine.

It saves its outputs and prints what its start took, then answers each line of its standard input
with a list of run times. Inputs are bound once, so every engine is timed on its run alone.
"""

import json
import os
import sys
import time
from collections.abc import Callable

import numpy as np

Inputs = dict[str, np.ndarray]
Session = tuple[Callable[[], object], Callable[[], list[np.ndarray]]]  # run, outputs
_TURN_SECONDS, _LEAST_RUNS = 0.1, 3


def tvm_library(path: str, inputs: Inputs, threads: int) -> Session:
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import tvm

    executor = tvm.runtime.load_module(path)["default"](tvm.cpu())
    for name, array in inputs.items():
        executor["get_input"](name).copyfrom(array)
    count = executor["get_num_outputs"]()
    return executor["run"], lambda: [executor["get_output"](i).numpy() for i in range(count)]


def standalone(path: str, inputs: Inputs, threads: int) -> Session:
    """A path such as "model.so#avx2" asks for one instruction set."""
    from tvm_ext import runtime

    file, _, instruction_set = path.partition("#")
    session = runtime.Session(file, threads, instruction_set=instruction_set or None)
    outputs: Inputs = {}
    return lambda: outputs.update(session.run(inputs)), lambda: list(outputs.values())


def onnx_runtime(path: str, inputs: Inputs, threads: int) -> Session:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    return lambda: session.run_with_iobinding(binding), binding.copy_outputs_to_cpu


def litert(path: str, inputs: Inputs, threads: int) -> Session:
    from ai_edge_litert.interpreter import Interpreter

    session = Interpreter(path, num_threads=threads)
    session.allocate_tensors()
    for detail, array in zip(session.get_input_details(), inputs.values(), strict=True):
        session.set_tensor(detail["index"], array)
    results = [detail["index"] for detail in session.get_output_details()]
    return session.invoke, lambda: [session.get_tensor(index) for index in results]


def openvino(path: str, inputs: Inputs, threads: int) -> Session:
    import openvino as ov

    core = ov.Core()
    model = core.read_model(path)
    model.reshape(
        {port: list(array.shape) for port, array in zip(model.inputs, inputs.values(), strict=True)}
    )
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    for number, array in enumerate(inputs.values()):
        request.set_input_tensor(number, ov.Tensor(array))
    return lambda: request.infer(share_outputs=True), lambda: [
        t.data for t in request.output_tensors
    ]


RUNTIMES: dict[str, Callable[[str, Inputs, int], Session]] = {
    "tvm": tvm_library,
    "standalone": standalone,
    "onnxruntime": onnx_runtime,
    "litert": litert,
    "openvino": openvino,
}


def private_bytes() -> int:
    """Resident memory that no file backs, so that no other process can share it. Linux only."""
    if not os.path.exists("/proc/self/status"):
        return 0
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("RssAnon"))


def main(runtime: str, path: str, inputs: str, threads: str, outputs: str) -> None:
    arrays = dict(np.load(inputs))
    before, start = private_bytes(), time.perf_counter()
    run, results = RUNTIMES[runtime](path, arrays, int(threads))
    run()
    facts = {"seconds": time.perf_counter() - start, "private_bytes": private_bytes() - before}
    np.savez(outputs, *results())
    print(json.dumps(facts), flush=True)
    for _ in sys.stdin:
        run()  # the engine before this one has emptied the caches
        times: list[float] = []
        end = time.perf_counter() + _TURN_SECONDS
        while len(times) < _LEAST_RUNS or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
