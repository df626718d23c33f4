"""Ensembles of decision trees. All rows walk down all trees together, a level at each step."""

from collections.abc import Callable

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, where

_COMPARISONS = ("less_equal", "less", "greater_equal", "greater", "equal")  # by mode
_UNEQUAL, _MEMBER = 5, 6


@converts("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(node: Node, x: Tensor) -> Tensor:
    node.require(post_transform=0)  # ONNX Runtime and the standard number the others differently
    roots = np.array(node["tree_roots"])
    # A place is the number of a branching node, or the complement of a leaf's.
    children = np.stack(
        [
            np.where(
                node[f"nodes_{side}leafs"], ~(ids := np.array(node[f"nodes_{side}nodeids"])), ids
            )
            for side in ("false", "true")
        ],
        axis=1,
    )
    places = arrays.broadcast(Tensor.of(roots, "int32"), (x.shape[0], len(roots)))
    for _ in range(_depth(roots, children)):
        at = elementwise("maximum", places, 0)
        sides = _goes_true(node, x, at).astype("int32")
        places = where(places < 0, places, _column(children.reshape(-1), at * 2 + sides))
    return _aggregated(node, -1 - places, x)


def _depth(roots: np.ndarray, children: np.ndarray) -> int:
    depth, level = 0, roots
    while level.size:
        depth = len(limits.steps(depth + 1))
        level = np.unique(children[level])
        level = level[level >= 0]
    return depth


def _column(values: np.ndarray | list[int], at: Tensor, dtype: str = "int32") -> Tensor:
    return emit(relay.take, Tensor.of(values, dtype), at, axis=0)


def _goes_true(node: Node, x: Tensor, at: Tensor) -> Tensor:
    features = np.arange(x.shape[1])[node["nodes_featureids"]]
    value, modes = emit(relay.gather, x, 1, _column(features, at)), node["nodes_modes"].value
    split, members = _column(node["nodes_splits"].value, at, x.dtype), node.get("membership_values")
    result = Tensor.of(False)
    for mode in np.unique(modes):
        if mode == _MEMBER:
            sets = _column(_sets(modes, members.value), at, x.dtype)
            holds = emit(relay.any, sets.equals(arrays.unsqueeze(value, [2])), 2)
        elif mode == _UNEQUAL:
            holds = elementwise("logical_not", value.equals(split))
        else:
            holds = elementwise(_COMPARISONS[mode], value, split)
        result = where(_column(modes == mode, at, "bool"), holds, result)
    if any(tracks_true := node.get("nodes_missing_value_tracks_true", [])):
        is_missing = elementwise(
            "logical_and", elementwise("isnan", value), _column(tracks_true, at, "bool")
        )
        result = elementwise("logical_or", result, is_missing)
    return result


def _sets(modes: np.ndarray, members: np.ndarray) -> np.ndarray:
    """A row for each node, filled up with NaN, which also ends each set in `members`."""
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    shape = len(modes), max(map(len, sets))
    limits.check_shape(shape, elements=limits.MADE_ELEMENTS)
    table = np.full(shape, np.nan)
    for row, values in zip(np.flatnonzero(modes == _MEMBER), sets, strict=False):
        table[row, : len(values)] = values
    return table


def _aggregated(node: Node, leaves: Tensor, x: Tensor) -> Tensor:
    """From (row, tree) to (row, target). A target that no leaf scores is 0."""
    leaves = arrays.unsqueeze(leaves, [2])
    weights = _column(node["leaf_weights"].value, leaves, x.dtype)
    counts = _column(node["leaf_targetids"], leaves).equals(arrays.arange(node["n_targets"]))

    def extreme(reduce: Callable[..., relay.Expr], neutral: float) -> Tensor:
        best = emit(reduce, where(counts, weights, neutral), 1)
        return where(emit(relay.any, counts, 1), best, 0)

    total = emit(relay.sum, where(counts, weights, 0), 1)
    functions = {
        0: lambda: total / leaves.shape[1],
        1: lambda: total,
        2: lambda: extreme(relay.min, np.inf),
        3: lambda: extreme(relay.max, -np.inf),
    }
    return node.choice("aggregate_function", functions)()
