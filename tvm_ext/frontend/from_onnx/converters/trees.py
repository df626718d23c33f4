"""The three ways in which `ai.onnx.ml` writes an ensemble of decision trees."""

import numpy as np

from tvm_ext.frontend import limits
from tvm_ext.frontend.from_onnx import forest
from tvm_ext.frontend.from_onnx.converters.estimators import (
    best_label,
    both_classes,
    class_labels,
    feature_rows,
    transformed,
)
from tvm_ext.frontend.from_onnx.forest import Forest, leaf_table
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, where
from tvm_ext.support.errors import Unsupported

_MODES = {f"BRANCH_{name}": n for n, name in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))}
_AGGREGATES = {"AVERAGE": forest.AVERAGE, "SUM": forest.SUM, "MIN": forest.MIN, "MAX": forest.MAX}


@converts("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(node: Node, x: Tensor) -> Tensor:
    node.require(post_transform=0)  # ONNX Runtime and the standard number the others differently

    def places(side: str) -> np.ndarray:
        ids = np.array(node[f"nodes_{side}nodeids"])
        return np.where(node[f"nodes_{side}leafs"], ~ids, ids)

    modes, members = node["nodes_modes"].value, node.get("membership_values")
    targets, weights = np.array(node["leaf_targetids"]), node["leaf_weights"].value
    shape = len(targets), node["n_targets"]
    trees = Forest(
        roots=np.array(node["tree_roots"]),
        children=np.stack([places("false"), places("true")], axis=1),
        features=np.array(node["nodes_featureids"]),
        modes=modes,
        splits=node["nodes_splits"].value,
        tracks_true=np.array(node.get("nodes_missing_value_tracks_true", [])),
        sets=members and _sets(modes, members.value),
        weights=leaf_table(shape, np.arange(len(targets)), targets, weights),
    )
    return trees.scores(x, node.choice("aggregate_function", {n: n for n in _AGGREGATES.values()}))


def _sets(modes: np.ndarray, members: np.ndarray) -> np.ndarray:
    """A row for each node, filled up with NaN, which also ends each set in `members`."""
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    shape = len(modes), max(map(len, sets))
    limits.check_shape(shape, elements=limits.MADE_ELEMENTS)
    table = np.full(shape, np.nan)
    for row, values in zip(np.flatnonzero(modes == forest.MEMBER), sets, strict=False):
        table[row, : len(values)] = values
    return table


@converts("ai.onnx.ml.TreeEnsembleRegressor")
def tree_regressor(node: Node, x: Tensor) -> Tensor:
    trees = _listed_forest(node, "target", node["n_targets"])
    scores = trees.scores(feature_rows(x), node.choice("aggregate_function", _AGGREGATES))
    base = _numbers(node, "base_values")
    return transformed(node, scores + base if base.size else scores).astype("float32")


@converts("ai.onnx.ml.TreeEnsembleClassifier")
def tree_classifier(node: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    labels, base = class_labels(node, "classlabels_int64s"), _numbers(node, "base_values")
    trees = _listed_forest(node, "class", labels.size)
    scores, scored = trees.scores(feature_rows(x), forest.SUM), set(node["class_ids"])
    if labels.size > 2:
        scores = scores + base if base.size else scores
        return best_label(labels, scores), transformed(node, scores).astype("float32")
    # The standard says nothing of two classes. Exporters score the second, under the first's id.
    if scored != {0} or labels.size < 2 or base.size > 1:
        raise Unsupported("two classes are supported only with one score and one base value")
    score = scores.sliced({1: slice(1)}) + base.sum()
    is_share = not (trees.weights < 0).any()
    label = where(score.reshape(-1) > 0.5 * is_share, *map(labels.like, labels.value[::-1]))
    return label, both_classes(node, score, is_share=is_share).astype("float32")


def _numbers(node: Node, name: str) -> np.ndarray:
    precise, plain = node.get(f"{name}_as_tensor"), node.get(name, [])
    return precise.value if precise else np.array(plain)


def _listed_forest(node: Node, kind: str, targets: int) -> Forest:
    """From one list of all nodes, leaves too, that know each other by their tree and their id."""
    trees, is_leaf = node["nodes_treeids"], np.array(node["nodes_modes"]) == "LEAF"
    places = np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1)
    place_of = dict(zip(zip(trees, node["nodes_nodeids"], strict=True), places, strict=True))
    branches = np.flatnonzero(~is_leaf)

    def children(side: str) -> list[int]:
        ids = node[f"nodes_{side}nodeids"]
        return [place_of[trees[n], ids[n]] for n in branches]

    votes = zip(node[f"{kind}_treeids"], node[f"{kind}_nodeids"], strict=True)
    voters = np.array([place_of[vote] for vote in votes])
    is_cast = voters < 0  # a vote of a branching node counts for nothing
    ballots = ~voters, np.array(node[f"{kind}_ids"]), _numbers(node, f"{kind}_weights")
    tracks_true = node.get("nodes_missing_value_tracks_true") or [0] * len(trees)
    modes = np.array(node["nodes_modes"])[branches]
    if unknown := set(modes) - set(_MODES):
        raise Unsupported(f"the mode {min(unknown)} is not supported")
    return Forest(
        roots=places[np.unique(trees, return_index=True)[1]],
        children=np.array([children("false"), children("true")], "int64").T,
        features=np.array(node["nodes_featureids"])[branches],
        modes=np.array([_MODES[mode] for mode in modes]),
        splits=_numbers(node, "nodes_values")[branches],
        tracks_true=np.array(tracks_true)[branches],
        weights=leaf_table((int(is_leaf.sum()), targets), *(field[is_cast] for field in ballots)),
    )
