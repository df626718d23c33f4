"""Small networks, and kernels that misbehave."""

import dataclasses
import os
import time

import numpy as np
from tvm import relay, tir

import tvm_ext
from tests.support import module
from tvm_ext.kernels import Cpu
from tvm_ext.kernels.kernel import schedules_of
from tvm_ext.kernels.library.matmul import Matmul
from tvm_ext.support.target import resolve_target
from tvm_ext.tuning.search import Space
from tvm_ext.tuning.tasks import tasks_of
from tvm_ext.tuning.workload import options_of

TARGET = resolve_target(None)
CPU = Cpu.of(TARGET)


def weights(*shape, dtype="float32"):
    values = np.random.default_rng(0).uniform(-1, 1, shape)
    return relay.const((values * (100 if "int" in dtype else 0.2)).astype(dtype))


def convolution(channels=16, size=8):
    x = relay.var("x", shape=(1, channels, size, size))
    y = relay.nn.conv2d(x, weights(32, channels, 3, 3), padding=(1, 1))
    return module(relay.nn.relu(y))


def dense(rows=12, dtype="float32"):
    x = relay.var("x", shape=(rows, 32), dtype=dtype)
    total = "int32" if "int" in dtype else dtype
    return module(relay.nn.dense(x, weights(64, 32, dtype=dtype), out_dtype=total))


def tasks(mod, target=TARGET):
    return tasks_of(tvm_ext.optimize(mod, target), Cpu.of(target), threads=1)


@dataclasses.dataclass(frozen=True)
class Faulty(Matmul):
    """Has one schedule for each fault, after the untuned one."""

    faults: tuple[str, ...] = ()

    def schedules(self):
        return super().schedules()[: 1 + len(self.faults)]

    def emit(self, arguments, schedule):
        fault = ("none", *self.faults)[schedules_of(self).index(schedule)]
        code, result = arguments.code, arguments.result
        if fault == "compiler aborts":
            os.abort()
        if fault == "compiler raises":
            raise ValueError("no such tile")
        if fault == "compiler is slow":
            time.sleep(60)
        if fault == "writes nothing":
            return
        super().emit(arguments, schedule)
        if fault == "one wrong value":
            code.store(result, 5, result.load(5) + tir.const(1, result.dtype))
        calls = {"crashes": ("abort",), "hangs": ("sleep", 600), "slow": ("usleep", 200)}
        if fault in calls:
            code.hold(tir.call_extern("int32", *calls[fault]))


def faulty_task(*faults, dtype="float32"):
    (task,) = tasks(dense(dtype=dtype))
    fields = {f.name: getattr(task.problem.kernel, f.name) for f in dataclasses.fields(Matmul)}
    kernel = Faulty(**fields, faults=faults)
    task.problem, task.schedules = (
        dataclasses.replace(task.problem, kernel=kernel),
        options_of(kernel),
    )
    task.space = Space(task.space.workload, list(task.schedules))
    return task


def outcomes(task, trials):
    """The error, or else the ratio, of each fault's trials."""
    faults = dict(zip(list(task.schedules)[1:], task.problem.kernel.faults, strict=True))
    found = {}
    for trial in trials:
        found.setdefault(faults[trial.schedule], []).append(trial.error or trial.ratio)
    return found
