"""What tuning gains, and what XGBoost gains over a random search.

python -m benchmarks.latency.tuning gain MODEL... [--seconds 300]
python -m benchmarks.latency.tuning search MODEL... [--kernels 6] [--schedules 120]
"""

import argparse
import contextlib
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tvm
from tvm.contrib import graph_executor

import tvm_ext
from benchmarks.latency.sampling import trials_of
from tvm_ext.checking.comparison import difference
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.running import run_executor
from tvm_ext.frontend import parse_shape
from tvm_ext.kernels import Cpu
from tvm_ext.support.target import resolve_target
from tvm_ext.tuning import records
from tvm_ext.tuning.choices import Knowledge
from tvm_ext.tuning.devices import survey
from tvm_ext.tuning.records import Settings
from tvm_ext.tuning.search import Search, Space
from tvm_ext.tuning.tasks import tasks_of
from tvm_ext.tuning.trials import BATCH
from tvm_ext.tuning.worker import Worker
from tvm_ext.tuning.workload import cpu_name

Propose = Callable[[Space], list[Settings]]
Table = dict[Settings, float]  # each schedule's time over the untuned one's, in analytic order


def gain(options: argparse.Namespace) -> None:
    """Tune, then build both ways and time them afresh: the tuner does not mark its own work."""
    print("| Model | Untuned ms | Tuned ms | Ratio | Block | Trials | Tuning s |")
    print("|---|---|---|---|---|---|---|")
    ratios = []
    for path in options.models:
        mod, params = _load(path, options)
        with tempfile.TemporaryDirectory() as folder:
            file, began = Path(folder, "records.jsonl"), time.monotonic()
            summary = tvm_ext.tune(mod, params=params, records=file, seconds=options.seconds)
            spent = time.monotonic() - began
            libraries = [tvm_ext.build(mod, params=params, records=r) for r in (None, file)]
        inputs, timers, outputs = random_inputs(mod, given=params, as_indices=True), [], []
        for library in libraries:
            executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
            outputs.append(
                run_executor(executor, {n: x for n, x in inputs.items() if n not in params})
            )
            timers.append(executor.module.time_evaluator("run", tvm.cpu(), number=3))
        if found := difference(outputs[0], outputs[1]):
            raise SystemExit(f"{path}: in the tuned build, {found}")
        rounds = np.array([[timer().mean for timer in timers] for _ in range(options.rounds)])
        untuned, tuned = np.median(rounds, axis=0) * 1e3
        ratios.append(np.median(rounds[:, 1] / rounds[:, 0]))
        cells = f"{untuned:.3f} | {tuned:.3f} | {ratios[-1]:.3f} | {summary.block}"
        print(f"| {path.stem} | {cells} | {summary.trials} | {spent:.0f} |", flush=True)
    print(f"\nGeometric mean of tuned over untuned: {statistics.geometric_mean(ratios):.3f}")


def search(options: argparse.Namespace) -> None:
    """Time every schedule of some kernels once, then replay each search over many seeds."""
    tables = _measure(options)
    searches: dict[str, Callable[[Sequence[Space], int], Propose]] = {
        "XGBoost": _xgboost,
        "analytic order": lambda *_: lambda space: space.untried()[:BATCH],
        "random": _random,
    }
    curves = {
        name: np.mean([_replay(tables, make, s, options.trials) for s in range(options.seeds)], 0)
        for name, make in searches.items()
    }
    best = statistics.geometric_mean(min(table.values()) for _, table in tables)
    print(f"{len(tables)} kernels, {sum(len(t) for _, t in tables)} schedules; best {best:.3f}\n")
    print(f"| Trials a kernel | {' | '.join(curves)} |\n|---|{'---|' * len(curves)}")
    for step in range(1, options.trials // BATCH + 1):
        print(f"| {step * BATCH} | {' | '.join(f'{c[step]:.3f}' for c in curves.values())} |")
    _plot(curves, best, options.curve)


def _load(path: Path, options: argparse.Namespace) -> tuple[tvm.IRModule, dict]:
    return tvm_ext.load(path, shapes=dict(map(parse_shape, options.shape)) or None)


def _measure(options: argparse.Namespace) -> list[tuple[dict, Table]]:
    """Of each model's costliest kernels: the untuned schedule and a uniform sample of the rest."""
    target, tables = resolve_target(None), []
    cpu = Cpu.of(target)
    assert cpu is not None
    with contextlib.closing(Worker()) as worker, tempfile.TemporaryDirectory() as folder:
        (_, threads), _ = worker.result(survey, None)
        machine, file = (
            records.Machine(cpu_name(target), threads),
            options.keep or Path(folder, "r"),
        )
        records.create(file)
        known = Knowledge((r for m, r in records.read(file, machine.cpu) if m == machine), "")
        for path in options.models:
            mod, params = _load(path, options)
            tasks = tasks_of(tvm_ext.optimize(mod, params=params), cpu, threads)
            tasks.sort(key=lambda task: -task.layers * task.problem.kernel.cycles)
            for task in tasks[: options.kernels]:
                task.learn(known.trials.get(task.name, ()))
                others = list(task.schedules)[1:]
                chosen = random.Random(0).sample(others, min(len(others), options.schedules))
                untimed = [s for s in chosen if s not in task.space.results.ratios]
                for trial in trials_of(worker, task, untimed, str(target)):
                    records.append(file, machine, trial)
                    task.learn([trial])
                table = {s: task.space.results.ratio(s) for s in others if s in chosen}
                tables.append((task.space.workload, {task.untuned: 1.0, **table}))
    return tables


def _xgboost(spaces: Sequence[Space], seed: int) -> Propose:
    model = Search(spaces, seed)
    return lambda space: model.propose(space, BATCH)


def _random(_: Sequence[Space], seed: int) -> Propose:
    rng = random.Random(seed)
    return lambda space: rng.sample(untried := space.untried(), min(len(untried), BATCH))


def _replay(
    tables: list[tuple[dict, Table]], make: Callable[[Sequence[Space], int], Propose], seed: int,
    trials: int,
) -> list[float]:  # fmt: skip
    """After each batch for every kernel: the geometric mean of the best ratios so far."""
    spaces = {Space(workload, list(table)): table for workload, table in tables}
    order = random.Random(seed).sample(list(spaces), len(spaces))
    propose, best, curve = make(order, seed), dict.fromkeys(spaces, 1.0), [1.0]
    for _ in range(math.ceil(trials / BATCH)):
        for space in order:
            for schedule in propose(space):
                space.results.add(schedule, spaces[space][schedule])
                best[space] = min(best[space], spaces[space][schedule])
        curve.append(statistics.geometric_mean(best.values()))
    return curve


def _plot(curves: dict[str, np.ndarray], best: float, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, curve), marker in zip(curves.items(), "os^", strict=True):
        axes.plot(BATCH * np.arange(len(curve)), curve, marker=marker, markersize=4, label=name)
    axes.axhline(best, color="gray", linestyle=":", label="best of all schedules")
    axes.set(xlabel="Trials a kernel", ylabel="Best time / untuned time (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tuning"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    gains, searches = (
        commands.add_parser(run.__name__, help=run.__doc__) for run in (gain, search)
    )
    for command, run in ((gains, gain), (searches, search)):
        command.set_defaults(run=run)
        command.add_argument("models", nargs="+", type=Path)
        command.add_argument("--shape", action="append", default=[], metavar="NAME=1,3,...")
    gains.add_argument("--seconds", type=float, default=300, help="of tuning, for each model")
    gains.add_argument("--rounds", type=int, default=40, help="of timing both builds in turns")
    searches.add_argument("--kernels", type=int, default=4, help="of each model")
    searches.add_argument("--schedules", type=int, default=120, help="at most, of each kernel")
    searches.add_argument("--trials", type=int, default=32, help="of each kernel, in a replay")
    searches.add_argument("--seeds", type=int, default=20)
    searches.add_argument("--keep", type=Path, help="a records file, to measure only once")
    searches.add_argument("--curve", type=Path, default=Path("docs/tuning_curve.svg"))
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
