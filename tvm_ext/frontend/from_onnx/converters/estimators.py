"""The linear models and support vector machines of `ai.onnx.ml`, and what ends any estimator."""

import functools
import itertools
import math
import operator

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, where
from tvm_ext.support.errors import Unsupported

_WINITZKI = 0.147  # of the inverse error function's approximation, which ONNX Runtime takes


def feature_rows(x: Tensor) -> Tensor:
    x = x if x.is_float else x.astype("float32")
    return x if x.rank > 1 else x.reshape(1, -1)


def class_labels(node: Node, attribute: str) -> Tensor:
    if node.get("classlabels_strings"):
        raise Unsupported("labels that are strings are not supported")
    return Tensor.of(node[attribute], "int64")


def best_label(labels: Tensor, scores: Tensor) -> Tensor:
    return arrays.take(labels, emit(relay.argmax, scores, 1), 0)


def transformed(node: Node, scores: Tensor) -> Tensor:
    """The scores after the node's `post_transform`."""
    transforms = {
        "NONE": lambda x: x,
        "LOGISTIC": functools.partial(elementwise, "sigmoid"),
        "SOFTMAX": lambda x: emit(relay.nn.softmax, x, 1),
        "SOFTMAX_ZERO": _softmax_of_nonzero,
        "PROBIT": _probit,
    }
    if scores.shape[1] == 1:  # ONNX Runtime would skip these
        transforms = {name: transforms[name] for name in ("NONE", "PROBIT")}
    return node.choice("post_transform", transforms)(scores)


def both_classes(node: Node, score: Tensor, *, is_share: bool) -> Tensor:
    """From the second class's score. The first has the rest of a share, or else the opposite."""
    if node.choice("post_transform", {"NONE": is_share, "LOGISTIC": False}):
        return arrays.concatenate([1 - score, score], 1)
    return transformed(node, arrays.concatenate([-score, score], 1))


def _softmax_of_nonzero(x: Tensor) -> Tensor:
    powers = where(abs(x) > 1e-7, elementwise("exp", x - emit(relay.max, x, 1, keepdims=True)), 0)
    return powers / emit(relay.sum, powers, 1, keepdims=True)


def _probit(share: Tensor) -> Tensor:
    x = share * 2 - 1
    log = elementwise("log", (1 - x) * (x + 1))
    middle = log * 0.5 + 2 / (math.pi * _WINITZKI)
    size = elementwise("sqrt", elementwise("sqrt", middle * middle - log / _WINITZKI) - middle)
    return where(x < 0, -size, size) * math.sqrt(2)


def _linear(node: Node, x: Tensor) -> Tensor:
    rows, intercepts = feature_rows(x).astype("float32"), node.get("intercepts")
    weights = rows.like(node["coefficients"]).reshape(-1, rows.shape[1])
    return arrays.dense(rows, weights, rows.like(intercepts) if intercepts else None)


@converts("ai.onnx.ml.LinearRegressor")
def linear_regressor(node: Node, x: Tensor) -> Tensor:
    return transformed(node, _linear(node, x))


@converts("ai.onnx.ml.LinearClassifier")
def linear_classifier(node: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    labels, scores = class_labels(node, "classlabels_ints"), _linear(node, x)
    if scores.shape[1] != labels.size:
        raise Unsupported("a classifier without a score for each class is not supported")
    return best_label(labels, scores), transformed(node, scores)


def _kernel_values(node: Node, x: Tensor) -> Tensor:
    """As (row, support vector)."""
    rows = feature_rows(x).astype("float32")
    vectors = rows.like(node["support_vectors"]).reshape(-1, rows.shape[1])
    gamma, offset, degree = node.get("kernel_params") or (0, 0, 0)

    def radial() -> Tensor:
        gaps = arrays.unsqueeze(rows, [1]) - vectors
        return elementwise("exp", emit(relay.sum, gaps * gaps, 2) * -gamma)

    def polynomial() -> Tensor:
        base = arrays.dense(rows, vectors) * gamma + offset
        if degree in (1, 2, 3):
            return functools.reduce(operator.mul, [base] * int(degree))
        return elementwise("power", base, degree)

    kernels = {
        "LINEAR": lambda: arrays.dense(rows, vectors),
        "POLY": polynomial,
        "RBF": radial,
        "SIGMOID": lambda: elementwise("tanh", arrays.dense(rows, vectors) * gamma + offset),
    }
    return node.choice("kernel_type", kernels)()


@converts("ai.onnx.ml.SVMRegressor")
def svm_regressor(node: Node, x: Tensor) -> Tensor:
    node.require(post_transform="NONE")
    terms = _kernel_values(node, x) if node["n_supports"] else feature_rows(x).astype("float32")
    y = arrays.dense(terms, terms.like([node["coefficients"]])) + node["rho"][0]
    return where(y > 0, y.like(1), -1) if node["one_class"] else y


@converts("ai.onnx.ml.SVMClassifier")
def svm_classifier(node: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a machine, which votes for one of the two."""
    labels, counts = class_labels(node, "classlabels_ints"), node.get("vectors_per_class")
    if any([node.get("prob_a"), node.get("prob_b")]) or not counts:
        raise Unsupported("probabilities, and machines without support vectors, are not supported")
    owners = np.repeat(np.arange(labels.size), counts)
    coefficients = np.reshape(node["coefficients"], (labels.size - 1, len(owners)))
    first, second = np.array(list(itertools.combinations(range(labels.size), 2))).T
    weights = coefficients[second - 1] * (owners == first[:, None])
    weights += coefficients[first] * (owners == second[:, None])
    terms = _kernel_values(node, x)
    scores = arrays.dense(terms, terms.like(weights), terms.like(node["rho"]))
    winners = arrays.unsqueeze(where(scores > 0, Tensor.of(first), second), [2])
    votes = emit(relay.sum, winners.equals(np.arange(labels.size)).astype("int32"), 1)
    if labels.size == 2:
        return best_label(labels, votes), both_classes(node, scores, is_share=False)
    return best_label(labels, votes), transformed(node, scores)
