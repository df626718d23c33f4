"""Fit the cost model to this machine's core, and print its entry for kernels/isa/cores.json.

The layers are made up, so the benchmark's models stay unseen. Half of them are kept out of the fit,
to judge it. The model only has to rank, so the loss is the measured time of its first choices.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import statistics
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import tvm
from tvm import relay

import tvm_ext
from benchmarks.latency.sampling import trials_of
from tvm_ext.ir.graph import constant
from tvm_ext.kernels import Cpu
from tvm_ext.kernels.isa.cores import Core
from tvm_ext.support.target import resolve_target
from tvm_ext.tuning.records import Settings
from tvm_ext.tuning.tasks import Task, tasks_of
from tvm_ext.tuning.worker import Worker

Layer = tuple[int, int, int, int, int]  # side, inputs, outputs, taps, stride
Times = dict[str, dict[Settings, float]]  # by task, over its fastest schedule's
_LAYERS: list[Layer] = [
    *((64, 32, 96, 1, 1), (48, 192, 48, 1, 1), (20, 80, 320, 1, 1), (24, 320, 64, 1, 1)),
    *((10, 640, 160, 1, 1), (8, 256, 768, 1, 1), (32, 64, 64, 1, 1), (16, 512, 512, 1, 1)),
    *((40, 48, 48, 3, 1), (20, 128, 96, 3, 1), (10, 256, 192, 3, 1), (12, 160, 160, 3, 1)),
    *((48, 32, 64, 3, 2), (20, 128, 160, 3, 2), (24, 32, 48, 5, 1), (80, 16, 32, 3, 1)),
]
_FITTED = (
    *(
        ("step", name)
        for name in ("loads_per_cycle", "latency_cycles", "pixel_cycles", "vector_cycles")
    ),
    *((name,) for name in ("l2_bytes_per_cycle", "memory_bytes_per_cycle", "sweep_cycles")),
    ("transform_cycles",),
    *(("pairing", name) for name in ("staging_cycles", "ending_cycles")),
    ("pairing", "step", "pixel_cycles"),
)
_REPEATS, _NOTABLE = 3, 0.97
_FACTORS = 2, 2, 1.4  # by which a constant may change, in each sweep over them
_LEAST_GAIN = 0.002  # less is noise, and leaves a constant as it was


def _module(layers: list[Layer]) -> tvm.IRModule:
    rng, outputs = np.random.default_rng(0), []
    for number, (side, inputs, units, taps, stride) in enumerate(layers):
        x = relay.var(f"x{number}", shape=(1, 1, side, side))
        spread = relay.nn.conv2d(x, constant(np.ones((inputs, 1, 1, 1)), "float32"))
        weight = constant(rng.standard_normal((units, inputs, taps, taps)), "float32")
        outputs.append(relay.nn.relu(relay.nn.conv2d(spread, weight, stride, taps // 2)))
    return tvm_ext.optimize(tvm.IRModule.from_expr(relay.Tuple(outputs)))


def _tasks(mod: tvm.IRModule, cpu: Cpu) -> list[Task]:
    return [task for task in tasks_of(mod, cpu, 1) if task.space.workload["channels"] > 1]


def _measure(mod: tvm.IRModule, cpu: Cpu, count: int) -> Times:
    """Half of the sample is the model's favourites, and half is drawn from its better third."""
    times: Times = {}
    with contextlib.closing(Worker()) as worker:
        for task in _tasks(mod, cpu):
            _, *others = task.schedules
            rest = others[count // 2 : max(len(others) // 3, count)]
            chosen = others[: count // 2] + random.Random(0).sample(
                rest, min(len(rest), count // 2)
            )
            for _ in range(_REPEATS):  # a winner must win again, since all are measured against it
                task.learn(trials_of(worker, task, chosen, str(resolve_target(None))))
                chosen = [s for s in chosen if task.space.results.ratio(s) < _NOTABLE]
            found = task.space.results
            ratios = {task.untuned: 1.0} | {s: found.ratio(s) for s in found.ratios}
            times[task.name] = {s: ratio / min(ratios.values()) for s, ratio in ratios.items()}
    return times


def _loss(mod: tvm.IRModule, cpu: Cpu, times: Times) -> float:
    """The mean logarithm of the time lost, with half the weight for each further choice."""
    losses = []
    for task in _tasks(mod, cpu):
        ranked = [times[task.name][s] for s in task.schedules if s in times[task.name]]
        losses.append(sum(math.log(ratio) / 2**rank for rank, ratio in enumerate(ranked, 1)))
    return statistics.mean(losses)


def _scaled(owner: Any, path: tuple[str, ...], factor: float) -> Any:
    value = getattr(owner, path[0])
    if value is None:
        return owner
    new = _scaled(value, path[1:], factor) if path[1:] else float(f"{value * factor:.2g}")
    return replace(owner, **{path[0]: new})


def _fit(mod: tvm.IRModule, cpu: Cpu, times: Times) -> Core:
    best, least = cpu.core, _loss(mod, cpu, times)
    for factor, path in itertools.product(_FACTORS, _FITTED):
        for core in (_scaled(best, path, factor), _scaled(best, path, 1 / factor)):
            if (loss := _loss(mod, replace(cpu, core=core), times)) < least - _LEAST_GAIN:
                best, least = core, loss
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=24, help="to time for each layer")
    count, target = parser.parse_args().schedules, resolve_target(None)
    cpu = Cpu.of(target)
    if cpu is None or cpu.family != "x86_64":
        raise SystemExit("The fit is for x86-64. Arm's tiles go by instruction counts.")
    fitted, held_out = _module(_LAYERS[::2]), _module(_LAYERS[1::2])
    times = _measure(fitted, cpu, count) | _measure(held_out, cpu, count)
    core = _fit(fitted, cpu, times)
    for name, mod in (("fitted", fitted), ("held out", held_out)):
        before, after = (
            math.exp(_loss(mod, replace(cpu, core=c), times)) for c in (cpu.core, core)
        )
        print(
            f"Time over the best schedule's, layers {name}: {before:.3f} before, {after:.3f} after"
        )
    entry = {"cpus": [str(target.attrs["mcpu"])], "lanes": cpu.lanes, "core": asdict(core)}
    print(json.dumps(entry))


if __name__ == "__main__":
    main()
