"""Calls of `ai.onnx.ml`'s estimators and encoders, as `write_lines` takes them."""

import json

import numpy as np

_RANDOM = np.random.default_rng(0)
_MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
INPUTS = {"x": _RANDOM.integers(-2, 3, (40, 3)).astype("float32") / 2}
INPUTS["holes"] = np.where(_RANDOM.random((40, 3)) < 0.2, np.float32("nan"), INPUTS["x"])
INPUTS["counts"] = _RANDOM.integers(-2, 3, (40, 3))


def _numbers(count, low=-1, high=1):
    return _RANDOM.uniform(low, high, count).round(3).tolist()


def _call(op, operands, others="", **attributes):
    listed = [f"{name}={json.dumps(value)}" for name, value in attributes.items()]
    outputs = "2:" * op.endswith("Classifier")
    return f"{outputs}ai.onnx.ml.{op}<{', '.join(filter(None, [*listed, others]))}>({operands})"


def forest(kind, targets, others, *, low=-1, high=1):
    """Three uneven trees and a lone leaf, whose nodes' ids are not their positions."""
    branches = {0: (2, 4), 4: (6, 8), 8: (12, 10)}
    nodes = [(tree, n) for tree in range(3) for n in range(0, 14, 2)] + [(3, 0)]
    leaves = [(tree, n) for tree, n in nodes if n not in branches or tree == 3]
    votes = [(*leaf, target) for leaf in leaves for target in range(targets)]
    fields = {
        "nodes_treeids": [tree for tree, _ in nodes],
        "nodes_nodeids": [n for _, n in nodes],
        "nodes_modes": ["LEAF" if at in leaves else _MODES[sum(at) % 6] for at in nodes],
        "nodes_featureids": _RANDOM.integers(0, 3, len(nodes)).tolist(),
        "nodes_values": (_RANDOM.integers(-1, 2, len(nodes)) / 2).tolist(),
        "nodes_missing_value_tracks_true": _RANDOM.integers(0, 2, len(nodes)).tolist(),
    }
    for side, name in enumerate(("nodes_truenodeids", "nodes_falsenodeids")):
        fields[name] = [0 if at in leaves else branches[at[1]][side] for at in nodes]
    prefix = "class" if kind == "Classifier" else "target"
    for name, column in zip(("treeids", "nodeids", "ids"), zip(*votes, strict=True), strict=True):
        fields[f"{prefix}_{name}"] = column
    fields[f"{prefix}_weights"] = _numbers(len(votes), low, high)
    return _call(f"TreeEnsemble{kind}", "holes", others, **fields)


def _linear(kind, count, others):
    fields = {"coefficients": _numbers(3 * count), "intercepts": _numbers(count)}
    return _call(f"Linear{kind}", "x", others, **fields)


def _machine(kind, kernel, machines, others):
    fields = {"kernel_type": kernel, "kernel_params": [0.7, 0.2, 3.0], "rho": _numbers(machines)}
    fields |= {"support_vectors": _numbers(18), "coefficients": _numbers(6 * min(machines, 2))}
    return _call(f"SVM{kind}", "x", others, **fields)


_TWO, _THREE = "classlabels_int64s=[5, 7]", "classlabels_int64s=[5, 7, 9]"
ESTIMATORS = [
    *(
        forest("Regressor", 2, f'n_targets=2, base_values=[1.0, 2.0], aggregate_function="{name}"')
        for name in ("SUM", "AVERAGE", "MIN", "MAX")
    ),
    forest("Regressor", 1, 'n_targets=1, post_transform="PROBIT"', low=0, high=0.1),
    forest("Classifier", 3, f'{_THREE}, base_values=[0.1, 0.2, 0.3], post_transform="SOFTMAX"'),
    forest("Classifier", 3, f'{_THREE}, post_transform="SOFTMAX_ZERO"'),
    forest("Classifier", 1, _TWO, low=0, high=0.25),
    forest("Classifier", 1, _TWO),
    forest("Classifier", 1, f'{_TWO}, base_values=[0.3], post_transform="LOGISTIC"'),
    forest("Classifier", 1, f'{_TWO}, post_transform="LOGISTIC"', low=0, high=0.25),
    _linear("Regressor", 2, "targets=2"),
    _linear("Classifier", 2, 'classlabels_ints=[5, 7], post_transform="LOGISTIC"'),
    _linear("Classifier", 3, 'classlabels_ints=[5, 7, 9], multi_class=1, post_transform="SOFTMAX"'),
    *(_machine("Regressor", kernel, 1, "n_supports=6") for kernel in ("POLY", "RBF", "SIGMOID")),
    _machine("Regressor", "LINEAR", 1, "n_supports=6, one_class=1"),
    _machine("Classifier", "RBF", 1, "classlabels_ints=[5, 7], vectors_per_class=[2, 4]"),
    _machine("Classifier", "POLY", 3, "classlabels_ints=[5, 7, 9], vectors_per_class=[1, 3, 2]"),
]
FEATURES = [
    _call("FeatureVectorizer", "x, holes", inputdimensions=[2, 4]),
    _call("OneHotEncoder", "counts", cats_int64s=[2, -1, 0]),
    _call(
        "LabelEncoder", "counts", keys_int64s=[2, 0], values_floats=[0.5, 1.5], default_float=7.0
    ),
    _call("LabelEncoder", "holes", "keys_floats=[0.5, nan]", values_int64s=[3, 4]),
]
