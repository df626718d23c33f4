import itertools
import math
import random
import statistics

from tvm_ext.tuning.records import settings_from
from tvm_ext.tuning.search import Search, Space
from tvm_ext.tuning.trial_results import TrialResults

A, B = (("pixels", 1),), (("pixels", 2),)


def results(**ratios):
    found = TrialResults()
    for name, values in ratios.items():
        for value in values:
            found.add({"a": A, "b": B}[name], value)
    return found


def test_one_lucky_timing_wins_nothing():
    lucky = results(a=[0.5], b=[0.9, 0.9, 0.9])
    assert (lucky.winner([A, B]), lucky.contender([A, B])) == (B, A)
    exposed = results(a=[0.5, 1.0], b=[0.9, 0.9, 0.9])
    assert (exposed.winner([A, B]), exposed.contender([A, B])) == (B, None)


def test_ties_failures_and_illegal_schedules_do_not_win():
    assert results(a=[0.995] * 3).winner([A]) is None
    assert results(a=[0.5, 0.5, 0.5, math.inf]).winner([A]) is None
    assert results(a=[0.5] * 3, b=[0.9] * 3).winner([B]) == B


def landscape(seed):
    """Kernels that share a best tile, which their order, being shuffled, says nothing about."""
    rng, tables = random.Random(seed), {}
    for channels in (16, 32, 64, 128, 256, 512):
        grid = list(itertools.product(range(1, 11), range(1, 6), (1, 2, 4, 7, 14, 28)))
        rng.shuffle(grid)
        grid.sort(key=lambda point: point != (4, 2, 4))
        times = [1 + 0.04 * abs(p - 7) + 0.06 * abs(v - 4) + 0.004 * b for p, v, b in grid]
        options = [settings_from({"pixels": p, "vectors": v, "band": b}) for p, v, b in grid]
        workload = {"kind": "conv2d", "block": 8, "channels": channels, "units": channels}
        space = Space({**workload, "outputs": [28, 28], "epilogue": []}, options)
        tables[space] = {s: time / times[0] for s, time in zip(options, times, strict=True)}
    return tables


def regret(tables, propose):
    for _, space in itertools.product(range(3), tables):
        for schedule in propose(space):
            assert schedule in space.untried()
            space.results.add(schedule, tables[space][schedule])
    return statistics.mean(
        min(map(table.get, space.results.ratios)) - min(table.values())
        for space, table in tables.items()
    )


def test_xgboost_learns_what_the_analytic_order_misses():
    def learned(seed):
        tables = landscape(seed)
        search = Search(list(tables), seed)
        return regret(tables, lambda space: search.propose(space, 4))

    def blind(seed):
        return regret(landscape(seed), lambda space: space.untried()[:4])

    assert sum(map(learned, range(3))) < 0.6 * sum(map(blind, range(3)))


def test_the_first_batch_tries_each_algorithm():
    options = [
        settings_from({"winograd": size, "band": band})
        for size in (0, 2, 4)
        for band in range(1, 21)
    ]
    space = Space({"kind": "conv2d", "channels": 8, "outputs": [9, 9], "epilogue": []}, options)

    batch = Search([space]).propose(space, 4)

    assert {2, 4} <= {dict(schedule).get("winograd") for schedule in batch}
