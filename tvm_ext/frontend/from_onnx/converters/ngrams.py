"""Counting n-grams of integer tokens."""

import functools
import itertools

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit
from tvm_ext.support.errors import Unsupported


@converts("TfIdfVectorizer")
def count_ngrams(node: Node, x: Tensor) -> Tensor:
    if node.get("pool_strings"):
        raise Unsupported("n-grams of strings are not supported")
    pool, places = np.array(node["pool_int64s"]), np.array(node["ngram_indexes"])
    rows = x.reshape(-1, x.shape[-1]).astype("int64")
    bounds = itertools.pairwise([*node["ngram_counts"], len(pool)])
    counts = [
        _counts(node, rows, pool[start:end].reshape(-1, length))
        for length, (start, end) in enumerate(bounds, 1)
    ]
    weights, found = np.array(node.get("weights") or 1), arrays.concatenate(counts, 1)
    modes = {"TF": found, "IDF": found.clip(0, 1) * weights, "TFIDF": found * weights}
    scores = node.choice("mode", modes)
    zeros = arrays.broadcast(scores.like(0), (places.max() + 1, rows.shape[0]))
    y = emit(relay.scatter_nd, zeros, Tensor.of(places[None]), scores.transpose(1, 0), "add")
    return y.transpose(1, 0).reshape(*x.shape[:-1], -1)


def _counts(node: Node, rows: Tensor, grams: np.ndarray) -> Tensor:
    """How often each row holds each of these n-grams, which have one length."""
    length, tokens = grams.shape[1], rows.shape[1]
    total = arrays.broadcast(Tensor.of(0, "float32"), (rows.shape[0], len(grams)))
    if not (len(grams) and node["min_gram_length"] <= length <= node["max_gram_length"]):
        return total
    for skip in limits.steps(min(node["max_skip_count"] + 1, tokens) if length > 1 else 1):
        if (starts := tokens - (length - 1) * (skip + 1)) > 0:
            shifted = (
                rows.sliced({1: slice(n * (skip + 1), n * (skip + 1) + starts)})
                for n in range(length)
            )
            same = (
                arrays.unsqueeze(y, [2]).equals(gram)
                for y, gram in zip(shifted, grams.T, strict=True)
            )
            found = functools.reduce(functools.partial(elementwise, "logical_and"), same)
            total += emit(relay.sum, found.astype("float32"), 1)
    return total
