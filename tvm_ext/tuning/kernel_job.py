"""The worker's job for some schedules of one kernel: compile, check the values, and time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm.relay.backend import Runtime
from tvm.target import Target

from tvm_ext.checking.comparison import difference
from tvm_ext.checking.inputs import MASK, random_array
from tvm_ext.codegen.bodies import Body
from tvm_ext.codegen.graph_executor.entry_points import Entry, Pointer, compile_entries
from tvm_ext.ir.graph import TensorType
from tvm_ext.kernels.kernel import Kernel, Schedule
from tvm_ext.kernels.passes import lower
from tvm_ext.support.target import resolve_target
from tvm_ext.tuning import stopwatch
from tvm_ext.tuning.devices import QUEUE_SECONDS, Device, Farm
from tvm_ext.tuning.timing import FEWEST_ROUNDS, take_turns
from tvm_ext.tuning.worker import Step

_BUILD_SECONDS = 60.0
_HANG_SECONDS = 5.0  # beyond many times what the untuned schedule needs
_TIMING_SECONDS = 0.04
_SESSION_SECONDS = 120.0
_MOST_KEPT = 200


@dataclass(frozen=True, eq=False)
class Problem:
    """A kernel with all that it takes to run it alone."""

    kernel: Kernel
    operands: tuple[TensorType, ...]
    constants: dict[int, np.ndarray]  # the operands that are known
    weights: Sequence[np.ndarray]
    result: TensorType
    others_bytes: int  # what the rest of the model moves through the cores' caches


@dataclass(frozen=True)
class Timing:
    schedule: Schedule
    seconds: float
    untuned_seconds: float


class WrongValues(Exception):
    pass


@dataclass(frozen=True)
class _Compiled:
    module: tvm.runtime.Module
    symbol: str
    workspace_bytes: tuple[int, ...]


# The untuned schedule and the contenders come back, so the worker keeps its latest code.
_compiled: dict[tuple, _Compiled] = {}


def time_schedules(
    problem: Problem, untuned: Schedule, schedules: Sequence[Schedule], target: str,
    farm: Farm | None,
) -> Iterator[Step | Timing]:  # fmt: skip
    yield Step(_BUILD_SECONDS)
    bench = _Bench(problem, resolve_target(target))
    bench.compile([untuned])
    yield Step(_BUILD_SECONDS, tuple(schedules))
    bench.compile(schedules)
    yield Step(QUEUE_SECONDS + _BUILD_SECONDS)
    runner = _Runner(bench, Device(farm, _SESSION_SECONDS))
    baseline = runner.prepare(untuned)
    expected, once = runner.values(baseline), baseline()
    for schedule in schedules:
        yield Step(_BUILD_SECONDS)
        candidate = runner.prepare(schedule)
        yield Step(_HANG_SECONDS + 20 * FEWEST_ROUNDS * once, (schedule,))
        if difference([expected], [runner.values(candidate)]):
            raise WrongValues("its values differ from the untuned schedule's")
        untuned_seconds, seconds = take_turns([baseline, candidate], _TIMING_SECONDS)
        yield Timing(schedule, seconds, untuned_seconds)


class _Bench:
    """The host's side: packed weights and compiled code."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.packings: dict[tuple[int, ...], list[np.ndarray]] = {}
        self.code: dict[Schedule, _Compiled] = {}

    def packed(self, schedule: Schedule) -> list[np.ndarray]:
        if schedule.packing not in self.packings:
            problem = self.problem
            self.packings[schedule.packing] = problem.kernel.pack(problem.weights, schedule)
        return self.packings[schedule.packing]

    def compile(self, schedules: Sequence[Schedule]) -> None:
        """Those that are not kept share one module."""
        problem = self.problem
        keys = {s: (problem.kernel, problem.operands, problem.result, s) for s in schedules}
        bodies = {s: self._body(s) for s, key in keys.items() if key not in _compiled}
        if bodies:
            # The library's own code generator, so that what is timed is what ships.
            entries = {
                Entry(
                    body, tuple(Pointer(n, 0) for n in range(len(body.pointers)))
                ): f"run_{body.name}"
                for body in bodies.values()
            }
            module, *others = compile_entries(entries, self.target, Runtime("cpp"))
            for other in others:
                module.import_module(other)
            for (schedule, body), symbol in zip(bodies.items(), entries.values(), strict=True):
                _compiled[keys[schedule]] = _Compiled(module, symbol, body.workspace_bytes)
        for schedule, key in keys.items():
            self.code[schedule] = _compiled[key] = _compiled.pop(key)  # now the newest
        for key in list(_compiled)[:-_MOST_KEPT]:
            del _compiled[key]

    def _body(self, schedule: Schedule) -> Body:
        problem, packed = self.problem, self.packed(schedule)
        function = lower(problem.kernel, schedule, problem.operands, packed, problem.result)
        inputs = [n for n in range(len(problem.operands)) if n not in problem.constants]
        # The result takes the place of a tensor that was used shortly before.
        warm = [len(function.params) - 1, *inputs]
        timed = stopwatch.timed(function, problem.others_bytes, warm, problem.kernel.is_parallel)
        return Body.of(str(function.attrs["global_symbol"]), timed, is_ours=True)


@dataclass(frozen=True)
class _Call:
    function: tvm.runtime.PackedFunc
    arguments: Sequence[tvm.nd.NDArray]
    clock: tvm.nd.NDArray

    def __call__(self) -> float:
        self.function(*self.arguments)
        return stopwatch.elapsed_seconds(self.clock)


class _Runner:
    """The device's side: arrays and loaded code."""

    def __init__(self, bench: _Bench, device: Device) -> None:
        self.bench, self.device = bench, device
        self.modules: dict[int, tvm.runtime.Module] = {}
        problem, known, rng = bench.problem, bench.problem.constants, np.random.default_rng(0)
        self.operands = [
            self._array(known[n] if n in known else random_array(tensor, rng, MASK))
            for n, tensor in enumerate(problem.operands)
        ]
        # An element that a candidate fails to write must not keep the right value.
        filler = np.nan if "float" in problem.result.dtype else 85
        self.poison = np.full(problem.result.shape, filler, problem.result.dtype)
        self.result = self._array(self.poison)
        self.others = self._array(np.ones(problem.others_bytes, "uint8"))
        self.clock = self._array(np.zeros(stopwatch.CLOCK_WORDS, "int64"))

    def prepare(self, schedule: Schedule) -> _Call:
        code = self.bench.code[schedule]
        module = code.module
        if id(module) not in self.modules:
            self.modules[id(module)] = self.device.load(module)
        packed = map(self._array, self.bench.packed(schedule))
        arguments = [*self.operands, *packed, self.result, self.others, self.clock]
        arguments += [self._array(np.zeros(size, "uint8")) for size in code.workspace_bytes]
        function = self.modules[id(module)].get_function(code.symbol, query_imports=True)
        return _Call(function, arguments, self.clock)

    def values(self, call: _Call) -> np.ndarray:
        self.result.copyfrom(self.poison)
        call()
        return self.result.numpy()

    def _array(self, values: np.ndarray) -> tvm.nd.NDArray:
        return tvm.nd.array(values, self.device.cpu)
