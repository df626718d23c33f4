"""Ensembles of decision trees. All rows walk down all trees together, a level at each step."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.ir.builder import Tensor, elementwise, emit, where

_COMPARISONS = ("less_equal", "less", "greater_equal", "greater", "equal")  # by mode
UNEQUAL, MEMBER = 5, 6
AVERAGE, SUM, MIN, MAX = range(4)


@dataclass(frozen=True, kw_only=True)
class Forest:
    """A place is the number of a branching node, or the complement of a leaf's."""

    roots: np.ndarray  # places
    # For each branching node:
    children: np.ndarray  # the places for false and for true
    features: np.ndarray
    modes: np.ndarray
    splits: np.ndarray
    tracks_true: np.ndarray  # where a NaN goes
    sets: np.ndarray | None = None  # filled up with NaN
    # For each leaf and target, with NaN where the leaf does not score the target:
    weights: np.ndarray

    def scores(self, x: Tensor, aggregate: int) -> Tensor:
        """As (row, target). A target that no leaf scores is 0."""
        leaves = self._leaves(x)

        def reached(reduce: Callable[..., relay.Expr], neutral: float) -> Tensor:
            table = np.where(np.isnan(self.weights), neutral, self.weights)
            return emit(reduce, _column(table, leaves, x.dtype), 1)

        if aggregate in (AVERAGE, SUM):
            return reached(relay.sum, 0) / (len(self.roots) if aggregate == AVERAGE else 1)
        neutral = np.inf if aggregate == MIN else -np.inf
        best = reached(relay.min if aggregate == MIN else relay.max, neutral)
        return where(best.equals(neutral), x.like(0), best)

    def _leaves(self, x: Tensor) -> Tensor:
        """As (row, tree)."""
        places = arrays.broadcast(Tensor.of(self.roots, "int32"), (x.shape[0], len(self.roots)))
        for _ in range(self._depth()):
            at = elementwise("maximum", places, 0)
            sides = self._goes_true(x, at).astype("int32")
            places = where(places < 0, places, _column(self.children.reshape(-1), at * 2 + sides))
        return -1 - places

    def _depth(self) -> int:
        depth, level = 0, self.roots
        while (level := level[level >= 0]).size:
            depth = len(limits.steps(depth + 1))
            level = np.unique(self.children[level])
        return depth

    def _goes_true(self, x: Tensor, at: Tensor) -> Tensor:
        features = np.arange(x.shape[1])[self.features]
        value = emit(relay.gather, x, 1, _column(features, at))
        split, result = _column(self.splits, at, x.dtype), None
        for mode in np.unique(self.modes):
            if mode == MEMBER and self.sets is not None:
                members = _column(self.sets, at, x.dtype)
                holds = emit(relay.any, members.equals(arrays.unsqueeze(value, [2])), 2)
            elif mode == UNEQUAL:
                holds = elementwise("logical_not", value.equals(split))
            else:
                holds = elementwise(_COMPARISONS[mode], value, split)
            is_meant = _column(self.modes == mode, at, "bool") if result else None
            result = where(is_meant, holds, result) if is_meant else holds
        assert result is not None
        if not self.tracks_true.any():
            return result
        is_missing = elementwise("isnan", value)
        follows = elementwise("logical_and", is_missing, _column(self.tracks_true, at, "bool"))
        return elementwise("logical_or", result, follows)


def leaf_table(
    shape: tuple[int, int], leaves: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """`Forest.weights` from a list of votes."""
    limits.check_shape(shape, elements=limits.MADE_ELEMENTS)
    table = np.full(shape, np.nan)
    table[leaves, targets] = 0
    np.add.at(table, (leaves, targets), weights)
    return table


def _column(values: np.ndarray, at: Tensor, dtype: str = "int32") -> Tensor:
    return emit(relay.take, Tensor.of(values, dtype), at, axis=0)
