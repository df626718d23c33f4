"""Which schedules to try next: XGBoost learns how far the analytic ranking is off.

One model serves all kernels, so what one layer teaches about a tile helps with the next layer.
"""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tvm_ext.support.errors import import_extra
from tvm_ext.tuning.records import Settings
from tvm_ext.tuning.trial_results import TrialResults

_TREES = 50
_BOOSTING = {"max_depth": 4, "eta": 0.15, "subsample": 0.8, "colsample_bynode": 0.6}
_BOOSTING |= {"lambda": 3, "max_bin": 32, "nthread": 1, "verbosity": 0}
_RANK_SLOPE = 0.03  # before any timing: log(time) grows by this much with log(rank)
_WORST_RATIO = 1.6  # how bad the bad ones are is not worth learning
_JITTER = 0.015  # on predictions, so that near ties are tried in turn
_NOVELTY_BONUS = 0.3  # trees cannot foresee a value that they have never met


@dataclass(eq=False)
class Space:
    """The schedules of one workload, in the analytic order. The first is the untuned one."""

    workload: dict[str, Any]
    options: Sequence[Settings]
    results: TrialResults = field(default_factory=TrialResults)

    @cached_property
    def ranks(self) -> dict[Settings, int]:
        return {option: rank for rank, option in enumerate(self.options)}

    def untried(self, running: Collection[Settings] = ()) -> list[Settings]:
        return [s for s in self.options[1:] if s not in self.results.ratios and s not in running]

    def novelty(self, known: Sequence[int]) -> np.ndarray:
        """For each schedule, the share of each field's values that trying it would uncover.

        A field with few values, such as the algorithm, counts for more than one with many.
        """
        return np.sum([~np.isin(field, field[known]) / n for field, n in self._fields], axis=0)

    @cached_property
    def _fields(self) -> list[tuple[np.ndarray, int]]:
        rows = [dict(option) for option in self.options]
        names = sorted({name for row in rows for name in row})
        columns = [[row.get(name, 0) for row in rows] for name in names]
        return [(np.array(column), len(set(column))) for column in columns]

    @cached_property
    def features(self) -> list[dict[str, float]]:
        untuned = dict(self.options[0])
        return [
            _features(self.workload, dict(option), untuned, rank)
            for rank, option in enumerate(self.options)
        ]


class Search:
    def __init__(self, spaces: Sequence[Space], seed: int = 0) -> None:
        self.xgboost = import_extra("xgboost", extra="tune", purpose="Tuning")
        self.spaces, self.random = spaces, random.Random(seed)
        self.columns = sorted({name for s in spaces for row in s.features for name in row})
        self.tables = {space: self._table(space) for space in spaces}
        self.booster: Any = None
        self.fitted_on = 0

    def propose(
        self, space: Space, count: int, running: Collection[Settings] = ()
    ) -> list[Settings]:
        """Untried schedules that promise most, or that would teach most."""
        untried = space.untried(running)
        if len(untried) <= count:
            return untried
        self._fit()
        ranks = [space.ranks[option] for option in untried]
        predicted = _prior(ranks)
        if self.booster is not None:
            predicted += self.booster.inplace_predict(self.tables[space][ranks])
        predicted += [self.random.gauss(0, _JITTER) for _ in untried]
        tried = sorted(set(range(len(space.options))).difference(ranks))
        batch: list[Settings] = []
        for _ in range(count):
            known = [*tried, *(space.ranks[option] for option in batch)]
            best = int(np.argmin(predicted - _NOVELTY_BONUS * space.novelty(known)[ranks]))
            batch.append(untried[best])
            predicted[best] = math.inf
        return batch

    def _table(self, space: Space) -> np.ndarray:
        return np.array(
            [[row.get(n, 0) for n in self.columns] for row in space.features], "float32"
        )

    def _fit(self) -> None:
        rows, errors, weights = [], [], []
        for space in self.spaces:
            timed = [s for s in space.results.ratios if s in space.ranks]
            ratios = {space.options[0]: 1.0} if timed else {}
            ratios |= {s: min(space.results.ratio(s), _WORST_RATIO) for s in timed}
            for option, ratio in ratios.items():
                rank = space.ranks[option]
                rows.append(self.tables[space][rank])
                errors.append(math.log(ratio) - _prior([rank])[0])
                weights.append(len(space.results.ratios.get(option, [1.0])) ** 0.5)
        if len(rows) > 1.03 * self.fitted_on:
            options = _BOOSTING | {"base_score": 0, "seed": self.random.randrange(2**31)}
            data = self.xgboost.DMatrix(np.array(rows), errors, weight=weights, nthread=1)
            self.booster, self.fitted_on = self.xgboost.train(options, data, _TREES), len(rows)


def _prior(ranks: Sequence[int]) -> np.ndarray:
    return _RANK_SLOPE * np.log1p(ranks)


def _features(
    workload: dict[str, Any], schedule: dict[str, int], untuned: dict[str, int], rank: int
) -> dict[str, float]:
    """The schedule, how it differs from the untuned one, and how it fits the shapes."""
    row: dict[str, float] = {"rank": rank, workload["kind"]: 1, **schedule}
    for name in schedule.keys() | untuned.keys():
        row[f"{name} change"] = math.log((schedule.get(name, 0) + 1) / (untuned.get(name, 0) + 1))
    height, width = workload.get("outputs") or (1, workload["queries"])
    channels, taps = workload["channels"], math.prod(workload.get("taps", ()))
    row |= {"positions": height * width, "channels": channels, "taps": taps}
    row["epilogue"] = len(workload["epilogue"])
    stages = (("", workload.get("before", workload)), ("_after", workload.get("after")))
    for suffix, stage in stages:
        pixels, vectors = schedule.get(f"pixels{suffix}"), schedule.get(f"vectors{suffix}")
        if stage and pixels and vectors and "units" in stage:
            row[f"sums{suffix}"] = pixels * vectors
            row[f"loads{suffix}"] = (pixels + vectors) / (pixels * vectors)
            row[f"spare pixels{suffix}"] = -width % pixels / width
            row[f"spare vectors{suffix}"] = -(stage["units"] // workload["block"]) % vectors
            row[f"panel{suffix}"] = stage["channels"] * math.prod(stage.get("taps", ())) * vectors
    if band := schedule.get("band"):
        # A band counts Winograd tiles, rows of a direct convolution, or positions.
        covered = band * (schedule.get("winograd", 0) ** 2 or (width if height > 1 else 1))
        row |= {"band elements": covered * channels, "bands": height * width / covered}
        row["weights"] = channels * taps * workload.get("units", 1)
    return row
