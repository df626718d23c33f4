"""Timing several engines on one model in turns."""

import contextlib
import importlib.util
import json
import signal
import statistics
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from benchmarks.latency import runners
from benchmarks.models.catalogue import INT8, MODELS, Model
from tvm_ext.checking.comparison import largest_error
from tvm_ext.checking.peers import run_peer

PEERS = ("onnxruntime", "litert", "openvino")


def peers_of(model: Model) -> list[str]:
    """The first is the format's own runtime. OpenVINO takes part where it is installed."""
    is_readable = model.group != INT8 and not model.has_custom_operator
    in_openvino = is_readable and importlib.util.find_spec("openvino") is not None
    return ["onnxruntime" if model.is_onnx else "litert"] + ["openvino"] * in_openvino


class Engine:
    """Stopped between its turns, so that its spinning threads take nothing from the others."""

    def __init__(self, runtime: str, path: Path, inputs: Path, threads: int) -> None:
        saved = inputs.with_suffix(".outputs.npz")
        arguments = [runtime, path, inputs, threads, saved]
        self.process = subprocess.Popen(
            [sys.executable, runners.__file__, *map(str, arguments)],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip
        if not (answer := self._answer()):
            raise RuntimeError(f"{runtime} cannot run {path.name}")
        self.start: dict[str, float] = json.loads(answer)  # up to its first result
        self.outputs = list(np.load(saved).values())

    def turn(self) -> list[float]:
        self.process.send_signal(signal.SIGCONT)
        print(file=self.process.stdin, flush=True)
        return json.loads(self._answer())

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()

    def _answer(self) -> str:
        assert self.process.stdout
        line = self.process.stdout.readline()
        self.process.send_signal(signal.SIGSTOP)
        return line


def median_seconds(engines: Mapping[str, Engine], rounds: int) -> dict[str, float]:
    turns = [{name: engine.turn() for name, engine in engines.items()} for _ in range(rounds)]
    return {name: statistics.median(statistics.median(t[name]) for t in turns) for name in engines}


def measure(
    model: Model, compiled: list[str], folder: Path, *, threads: int, rounds: int
) -> dict[str, dict]:
    """Each engine's median seconds, and its largest error over the reference's largest value.

    For a model that was quantized from another, "loss" is the mean distance from that one.
    """
    peers, inputs = peers_of(model), folder / f"{model.name}.inputs.npz"
    with contextlib.ExitStack() as stack:

        def start(name: str) -> Engine:
            ours = "tvm", folder / f"{model.name}.{name}.so"
            runtime, path = (name, model.path) if name in peers else ours
            return stack.enter_context(contextlib.closing(Engine(runtime, path, inputs, threads)))

        engines = {name: start(name) for name in [*compiled, *peers]}
        expected = engines[peers[0]].outputs
        if model.group == INT8:  # LiteRT's fast kernels round otherwise than its reference ones
            _, expected = run_peer(model.path, np.load(inputs))
        seconds = median_seconds(engines, rounds)
    losses: dict[str, dict] = {name: {} for name in engines}
    if model.original:
        inputs = np.load(folder / f"{model.name}.inputs.npz")
        _, (real, *_) = run_peer(MODELS[model.original].path, inputs)
        losses = {n: {"loss": float(abs(e.outputs[0] - real).mean())} for n, e in engines.items()}
    return {
        name: {
            **losses[name],
            "seconds": seconds[name],
            "error": largest_error(
                expected,
                [x.reshape(like.shape) for x, like in zip(engine.outputs, expected, strict=True)],
            ),
        }
        for name, engine in engines.items()
    }
