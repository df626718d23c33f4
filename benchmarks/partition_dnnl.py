"""Latency of ONNX models through the back end "dnnl", against ONNX Runtime.

TVM_NUM_THREADS=2 python -m benchmarks.partition_dnnl MODEL.onnx ...
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import tvm
from tvm.contrib import graph_executor

import tvm_ext
from tvm_ext.base import findings
from tvm_ext.base.values import random_inputs

_PAUSE_SECONDS = 0.3  # for the other runtime's threads to stop spinning


def fastest_ms(runs: dict[str, Callable[[], object]], *, rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(_PAUSE_SECONDS)
            for _ in range(10):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * min(seconds) for name, seconds in times.items()}


def measure(path: Path, *, rounds: int) -> str:
    mod, params = tvm_ext.load(path)
    found: dict[str, list] = {}
    start = time.process_time()
    with findings.listening(found.__setitem__), tvm.transform.PassContext(opt_level=3):
        library = tvm_ext.build(mod, params=params, backends=["dnnl"])
    compile_seconds = time.process_time() - start
    executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
    inputs = random_inputs(mod)
    executor.run(**inputs)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads = tvm.runtime.num_threads()
    peer = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    expected = peer.run(None, inputs)[0]
    error = np.abs(executor.get_output(0).numpy() - expected).max() / np.abs(expected).max()
    ms = fastest_ms({"ours": executor.run, "peer": lambda: peer.run(None, inputs)}, rounds=rounds)
    return (
        f"{path.stem}: {threads} threads, {len(found['regions'])} regions, "
        f"{len(found['host_operators'])} host operators, built in {compile_seconds:.1f} s, "
        f"error {error:.1e}, {ms['ours']:.2f} ms against {ms['peer']:.2f} ms "
        f"({ms['ours'] / ms['peer']:.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for path in arguments.models:
        print(measure(path, rounds=arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
