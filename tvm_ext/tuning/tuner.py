"""A tuning run: choose the block size and the fusion, search the kernels, and check the result."""

import contextlib
import math
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm.relay.backend.executor_factory import GraphExecutorFactoryModule
from tvm.target import Target

from tvm_ext.ir.graph import TensorType, read_type
from tvm_ext.ir.static import obstacle_to_graph_executor
from tvm_ext.kernels import Chooser, Cpu
from tvm_ext.support.errors import Error, import_extra
from tvm_ext.support.target import host_target
from tvm_ext.tuning import records
from tvm_ext.tuning.choices import Knowledge, require_path, variants_of
from tvm_ext.tuning.devices import Farm, survey
from tvm_ext.tuning.model_job import Saved, time_models
from tvm_ext.tuning.records import Machine, Settings, Verdict
from tvm_ext.tuning.tasks import Task, tasks_of
from tvm_ext.tuning.trials import Trials
from tvm_ext.tuning.worker import Worker
from tvm_ext.tuning.workload import cpu_name, model_name

Progress = Callable[[float, str], None]

_RATIO_TO_WIN = 0.995  # for a whole model; a tie goes to the untuned build
_RESERVE_FACTOR = 1.25  # on the time that the first build and its timing took


@dataclass(frozen=True)
class Summary:
    """What `tune` did. The latencies are of the whole model, timed in turns at the end."""

    trials: int
    failed_trials: int
    kernels: int  # workloads with a choice of schedules
    improved_kernels: int
    block: int
    threads: int
    untuned_seconds: float
    tuned_seconds: float

    def __str__(self) -> str:
        return (
            f"{self.untuned_seconds * 1e3:.4g} ms untuned, {self.tuned_seconds * 1e3:.4g} ms tuned "
            f"on {self.threads} thread{'s' * (self.threads > 1)}: {self.improved_kernels} of "
            f"{self.kernels} kernels improved, in blocks of {self.block} "
            f"({self.trials} trials, {self.failed_trials} failed)"
        )


@dataclass(frozen=True)
class Stages:
    """The pipeline's two halves."""

    optimize: Callable[[Cpu], tvm.IRModule]
    compile: Callable[[tvm.IRModule, Cpu, Chooser], GraphExecutorFactoryModule]


@dataclass(frozen=True)
class _Build:
    cpu: Cpu
    mod: tvm.IRModule
    saved: Saved


class Tuner:
    """Checks the options and starts the clock; `run` does the rest, once."""

    def __init__(
        self, target: Target, path: str | os.PathLike[str], *, seconds: float, rpc: str | None,
        key: str | None, progress: Progress | None,
    ) -> None:  # fmt: skip
        self.started = time.monotonic()
        require_path(path)
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise Error(f"cannot tune for {seconds!r} seconds. Give a positive number, as in 300.")
        self.target, self.path, self.seconds, self.progress = target, path, seconds, progress
        self.farm = Farm.parse(rpc, key)
        self.cpu = _runnable_cpu(target, self.farm)
        self.trials = self.failed_trials = 0
        import_extra("xgboost", extra="tune", purpose="Tuning")

    def run(self, mod: tvm.IRModule, stages: Stages) -> Summary:
        """Tune a typed module whose weights are bound."""
        name, self.model, self.stages = cpu_name(self.target), model_name(mod), stages
        found = records.read(self.path, name) if os.path.exists(self.path) else []
        with contextlib.ExitStack() as self.cleanup:
            # The deadline ends the searching workers, so another one times whole models.
            self.referee = self._worker()
            self._tell("optimising the model")
            optimized = stages.optimize(self.cpu)
            self.inputs = _inputs(optimized)
            boards, threads = self._survey()
            records.create(self.path)
            self.machine = Machine(name, threads)
            known = Knowledge((r for machine, r in found if machine == self.machine), self.model)
            # Each board needs a worker to compile for it.
            self.workers = [self._worker() for _ in range(min(boards, os.cpu_count() or 1))]
            self.folder = self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tvm_ext-"))
            summary = self._tune(optimized, known)
        if self.progress:
            self.progress(1.0, str(summary))
        return summary

    def _tune(self, optimized: tvm.IRModule, known: Knowledge) -> Summary:
        self._tell("building the untuned model")
        began = time.monotonic()
        untuned = self._build(self.cpu, optimized, {})
        build_seconds = time.monotonic() - began
        latency = self._latencies([untuned], 0)[0]
        timing_seconds = min(0.03 * self.seconds, 10)
        check_seconds = time.monotonic() - began - build_seconds
        reserve = _RESERVE_FACTOR * (build_seconds + 2 * check_seconds) + timing_seconds

        base = self._best_variant(untuned, known, reserve, timing_seconds)
        threads = self.machine.threads
        tasks = tasks_of(base.mod, base.cpu, threads)
        for task in tasks:
            task.learn(known.trials.get(task.name, ()))
        self._search(tasks, reserve)

        schedules = {task.name: task.winner for task in tasks}
        builds = [untuned] if base is untuned else [untuned, base]
        if any(schedules.values()):
            self._tell("building the tuned model")
            builds.append(self._build(base.cpu, base.mod, schedules))
        best, times = untuned, (latency, latency)
        if len(builds) > 1:
            self._tell("timing the tuned model against the untuned one")
            best, times = self._fastest(builds, timing_seconds)
        if best is untuned or best is base:
            losers = tasks if best is base else tasks_of(best.mod, best.cpu, threads)
            schedules = {task.name: None for task in losers}
        if any(task.space.results.ratios for task in tasks):
            self._record(Verdict(self.model, best.cpu.lanes, schedules, *times, best.cpu.fusion))
        return Summary(
            self.trials, self.failed_trials, len(schedules), sum(map(bool, schedules.values())),
            best.cpu.lanes, threads, untuned_seconds=times[1], tuned_seconds=times[0],
        )  # fmt: skip

    def _best_variant(
        self, untuned: _Build, known: Knowledge, reserve: float, timing_seconds: float
    ) -> _Build:
        """The untuned build with the fastest block size or fusion, as far as the budget allows."""
        _, *others = variants_of(self.cpu).values()
        if known.verdict and known.blocks_were_compared:
            cpu = variants_of(self.cpu).get(known.verdict.variant, self.cpu)
            return untuned if cpu == self.cpu else self._build(cpu, self.stages.optimize(cpu), {})
        builds, workloads = [untuned], [self._workloads(self.cpu, untuned.mod)]
        for cpu in others:
            if self._left() < (3 + len(builds)) * reserve:
                break
            self._tell("building the model in other blocks of channels, or fused otherwise")
            mod = untuned.mod if cpu.lanes == self.cpu.lanes else self.stages.optimize(cpu)
            if (own := self._workloads(cpu, mod)) not in workloads:
                workloads.append(own)
                builds.append(self._build(cpu, mod, {}))
        if len(builds) == 1:
            return untuned
        best, times = self._fastest(builds, timing_seconds)
        self._record(Verdict(self.model, best.cpu.lanes, {}, *times, best.cpu.fusion))
        return best

    def _workloads(self, cpu: Cpu, mod: tvm.IRModule) -> set[str]:
        return {task.name for task in tasks_of(mod, cpu, self.machine.threads)}

    def _search(self, tasks: Sequence[Task], reserve: float) -> None:
        if tasks and self._left() <= reserve:
            warnings.warn(
                f"{self.seconds:g} seconds leave no time for trials: building and timing this "
                f"model takes about {reserve:.0f}, and is needed twice. Give more seconds.",
                stacklevel=1,
            )
        elif tasks:
            self._tell(f"searching the schedules of {len(tasks)} kernels")
            trials = Trials(tasks, str(self.target), self.farm)
            for trial in trials.run(self.workers, self.started + self.seconds - reserve):
                self._record(trial)
                self.trials += 1
                self.failed_trials += bool(trial.error)
                improved = sum(bool(task.winner) for task in tasks)
                self._tell(f"{self.trials} trials, {improved} of {len(tasks)} kernels improved")

    def _build(self, cpu: Cpu, mod: tvm.IRModule, schedules: dict[str, Settings | None]) -> _Build:
        chosen = Knowledge([Verdict(self.model, cpu.lanes, schedules, 0, 0)], self.model)
        library = self.stages.compile(mod, cpu, chosen.choose)
        stem = Path(
            self.folder, f"block{cpu.lanes}_{cpu.fusion}_{'tuned' if schedules else 'untuned'}"
        )
        return _Build(cpu, mod, Saved.of(library, stem))

    def _fastest(self, builds: list[_Build], seconds: float) -> tuple[_Build, tuple[float, float]]:
        """The winner, with its latency and that of the first build."""
        times = self._latencies(builds, seconds)
        if math.inf in times:
            warnings.warn("a tuned build gave other values, and was dropped.", stacklevel=1)
        best = times.index(min(times)) if min(times) < _RATIO_TO_WIN * times[0] else 0
        return builds[best], (times[best], times[0])

    def _latencies(self, builds: Sequence[_Build], seconds: float) -> list[float]:
        saved = [build.saved for build in builds]
        for _ in range(2 if self.farm else 1):  # another board may take over
            job = (time_models, saved, self.inputs, seconds, self.farm)
            times, failure = self.referee.result(*job)
            if failure is None:
                return times
        raise Error(
            f"cannot time the model on {'a board' if self.farm else 'this machine'}: "
            f'{failure}. Check its C++ compiler, and that it runs "{self.target}".'
        )

    def _survey(self) -> tuple[int, int]:
        found, failure = self.referee.result(survey, self.farm)
        if failure is None:
            return found
        if self.farm:
            raise Error(f"cannot get a board from {self.farm}: {failure}. Check that one is free.")
        raise Error(f"cannot start a worker: {failure}. Check that Python can import tvm_ext.")

    def _worker(self) -> Worker:
        return self.cleanup.enter_context(contextlib.closing(Worker()))

    def _record(self, record: records.Record) -> None:
        records.append(self.path, self.machine, record)

    def _left(self) -> float:
        return self.started + self.seconds - time.monotonic()

    def _tell(self, text: str) -> None:
        if self.progress:
            self.progress(min(1 - self._left() / self.seconds, 0.99), text)


def _runnable_cpu(target: Target, farm: Farm | None) -> Cpu:
    cpu = Cpu.of(target)
    if cpu is None:
        raise Error(f'"{target}" has no kernels to tune. Give an x86-64 or AArch64 llvm target.')
    host = Cpu.of(host_target())
    if not farm and not (host and host.runs(cpu)):
        raise Error(
            f'this machine cannot run code for "{cpu_name(target)}". Tune on such a machine, '
            'or through an RPC tracker with rpc="HOST:PORT" and key=.'
        )
    return cpu


def _inputs(mod: tvm.IRModule) -> dict[str, TensorType]:
    if obstacle := obstacle_to_graph_executor(mod):
        raise Error(f"cannot tune this module: {obstacle}. Fix its shapes.")
    types = {str(var.name_hint): read_type(var.checked_type) for var in mod["main"].params}
    return {name: tensor for name, tensor in types.items() if isinstance(tensor, TensorType)}
