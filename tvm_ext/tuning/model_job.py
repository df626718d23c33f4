"""The worker's job for some builds of a whole model: check the values, and time."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm
from tvm.contrib import graph_executor
from tvm.relay.backend.executor_factory import GraphExecutorFactoryModule

from tvm_ext.checking.comparison import difference
from tvm_ext.checking.inputs import MASK, random_array
from tvm_ext.checking.running import run_executor
from tvm_ext.codegen import code_of
from tvm_ext.ir.graph import TensorType
from tvm_ext.tuning.devices import QUEUE_SECONDS, Device, Farm
from tvm_ext.tuning.timing import take_turns
from tvm_ext.tuning.worker import Step

_SESSION_SECONDS = 600.0
_TURN_SECONDS = 0.005  # a small model runs several times in a turn


@dataclass(frozen=True)
class Saved:
    """A build on disk. Weights stay out of the code, which makes exporting quick."""

    graph: str
    code: Path
    weights: Path

    @staticmethod
    def of(library: GraphExecutorFactoryModule, stem: Path) -> "Saved":
        saved = Saved(library.graph_json, stem.with_suffix(".tar"), stem.with_suffix(".params"))
        code_of(library).export_library(str(saved.code))
        tvm.runtime.save_param_dict_to_file(library.params, str(saved.weights))
        return saved


def time_models(
    builds: Sequence[Saved], inputs: dict[str, TensorType], seconds: float, farm: Farm | None
) -> Iterator[Step | list[float]]:
    """The latency of each build; infinite if its values are not those of the first."""
    yield Step(QUEUE_SECONDS + _SESSION_SECONDS)
    device, rng = Device(farm, _SESSION_SECONDS), np.random.default_rng(0)
    values = {name: random_array(tensor, rng, MASK) for name, tensor in inputs.items()}
    executors = [_executor(build, device) for build in builds]
    expected = run_executor(executors[0], values)
    once = _timer(executors[0], device, 1)().mean
    yield Step(30 + 2 * seconds + 100 * len(builds) * once)
    outputs = [run_executor(executor, values) for executor in executors]
    right = [n for n, found in enumerate(outputs) if not difference(expected, found)]
    timers = [_timer(executors[n], device, math.ceil(_TURN_SECONDS / once)) for n in right]
    times = take_turns([functools.partial(lambda t: t().mean, timer) for timer in timers], seconds)
    latencies = dict(zip(right, times, strict=True))
    yield [latencies.get(number, math.inf) for number in range(len(builds))]


def _executor(build: Saved, device: Device) -> graph_executor.GraphModule:
    executor = graph_executor.create(build.graph, device.load_archive(build.code), device.cpu)
    executor.load_params(build.weights.read_bytes())
    return executor


def _timer(
    executor: graph_executor.GraphModule, device: Device, runs: int
) -> tvm.runtime.PackedFunc:
    return executor.module.time_evaluator("run", device.cpu, number=runs)
