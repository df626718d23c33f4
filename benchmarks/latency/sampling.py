"""Timing chosen schedules of a kernel against its untuned one, as the tuner does."""

from collections.abc import Iterator, Sequence

from tvm_ext.tuning.kernel_job import Timing, time_schedules
from tvm_ext.tuning.records import Settings, Trial
from tvm_ext.tuning.tasks import Task
from tvm_ext.tuning.trials import BATCH
from tvm_ext.tuning.worker import End, Worker
from tvm_ext.tuning.workload import settings_of


def trials_of(
    worker: Worker, task: Task, chosen: Sequence[Settings], target: str
) -> Iterator[Trial]:
    untuned = task.schedules[task.untuned]
    for start in range(0, len(chosen), BATCH):
        batch = [task.schedules[settings] for settings in chosen[start : start + BATCH]]
        worker.submit(time_schedules, task.problem, untuned, batch, target, None)
        while not isinstance(message := worker.receive(), End):
            if isinstance(message, Timing):
                times = message.seconds, message.untuned_seconds
                yield Trial(
                    task.space.workload, settings_of(message.schedule), task.untuned, *times
                )
        if message.failure:
            raise SystemExit(f"{message.suspects} of {task.space.workload}: {message.failure}")
