"""Handing batches of schedules to the workers until the time is up, costly kernels first."""

import statistics
import time
import warnings
from collections.abc import Iterator, Sequence

from tvm_ext.tuning.devices import Farm
from tvm_ext.tuning.kernel_job import Timing, time_schedules
from tvm_ext.tuning.records import Settings, Trial
from tvm_ext.tuning.search import Search
from tvm_ext.tuning.tasks import Task
from tvm_ext.tuning.worker import End, Worker, ready
from tvm_ext.tuning.workload import settings_of

BATCH = 4
_MOST_MISHAPS = 3

Batch = tuple[Task, list[Settings]]


class Trials:
    def __init__(self, tasks: Sequence[Task], target: str, farm: Farm | None) -> None:
        self.tasks, self.target, self.farm = tasks, target, farm
        self.search = Search([task.space for task in tasks])
        self.suspects: list[Batch] = []  # of a failed compilation; each is tried alone

    def run(self, workers: Sequence[Worker], until: float) -> Iterator[Trial]:
        """Each trial as it ends, up to the time `until` or the last schedule."""
        busy: dict[Worker, Batch] = {}
        while time.monotonic() < until:
            for worker in workers:
                if worker not in busy and (batch := self._next_batch()):
                    busy[worker] = batch
                    self._submit(worker, *batch)
            if not busy:
                return
            for worker in ready(list(busy), until):
                task, schedules = busy[worker]
                message = worker.receive()
                if isinstance(message, End):
                    task.running.difference_update(schedules)
                    del busy[worker]
                if trial := self._trial(task, message):
                    task.learn([trial])
                    yield trial
        for worker in busy:
            worker.close()

    def _submit(self, worker: Worker, task: Task, batch: list[Settings]) -> None:
        task.running.update(batch)
        untuned, *schedules = (task.schedules[settings] for settings in (task.untuned, *batch))
        worker.submit(time_schedules, task.problem, untuned, schedules, self.target, self.farm)

    def _trial(self, task: Task, message: object) -> Trial | None:
        workload = task.space.workload
        if isinstance(message, Timing):
            task.mishaps = 0
            times = (message.seconds, message.untuned_seconds)
            return Trial(workload, settings_of(message.schedule), task.untuned, *times)
        if not isinstance(message, End) or message.failure is None:
            return None
        suspects = [settings_of(schedule) for schedule in message.suspects]
        if len(suspects) == 1:
            return Trial(workload, suspects[0], task.untuned, error=message.failure)
        self.suspects += [(task, [suspect]) for suspect in suspects]
        task.mishaps += not suspects
        if not suspects and task.mishaps == _MOST_MISHAPS:
            kind = workload["kind"]
            warnings.warn(f"gave up on tuning a {kind} kernel: {message.failure}", stacklevel=1)
        return None

    def _next_batch(self) -> Batch | None:
        if self.suspects:
            return self.suspects.pop(0)
        costs = self._costs()
        tasks = [task for task in self.tasks if task.mishaps < _MOST_MISHAPS]
        for task in sorted(tasks, key=costs.__getitem__, reverse=True):
            if not task.running and (contender := task.space.results.contender(task.schedules)):
                return task, [contender]

        def claim(task: Task) -> float:
            """Trials are shared out in proportion to cost."""
            return costs[task] / (BATCH + len(task.space.results.ratios) + len(task.running))

        for task in sorted(tasks, key=claim, reverse=True):
            if batch := self.search.propose(task.space, BATCH, task.running):
                return task, batch
        return None

    def _costs(self) -> dict[Task, float]:
        """Each task's part of a run: as measured, or until then as the analytic model has it."""
        timed = {t: statistics.median(t.untuned_seconds) for t in self.tasks if t.untuned_seconds}
        cycle = statistics.median([s / t.problem.kernel.cycles for t, s in timed.items()] or [1.0])
        return {t: t.layers * timed.get(t, t.problem.kernel.cycles * cycle) for t in self.tasks}
