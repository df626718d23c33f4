"""ONNX Runtime's mixture of experts. Every expert runs, and the unchosen ones count for nothing."""

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, where
from tvm_ext.support.errors import Unsupported


@converts("com.microsoft.MoE")
def mixture_of_experts(
    node: Node,
    x: Tensor,
    logits: Tensor,
    first: Tensor,
    first_bias: Tensor | None,
    second: Tensor,
    second_bias: Tensor | None = None,
) -> Tensor:
    node.require(use_sparse_mixer=0, swiglu_limit_after_activation=0)
    rows, experts = x.reshape(-1, x.shape[-1]), logits.shape[1]
    is_chosen = _among_best(logits, node.get("k", 1))
    if node.get("normalize_routing_weights"):
        logits = where(is_chosen, logits, -np.inf)
    shares, total = emit(relay.nn.softmax, logits, -1), rows.like(0)
    parts = (
        arrays.unstack(part, 0) if part else [None] * experts
        for part in (first, first_bias, second, second_bias)
    )
    for number, (up, up_bias, down, down_bias) in enumerate(zip(*parts, strict=True)):
        assert up and down
        y = arrays.dense(_activated(node, arrays.dense(rows, up, up_bias)), down, down_bias)
        own = {1: slice(number, number + 1)}
        total += where(is_chosen.sliced(own), y * shares.sliced(own), 0)
    return total.reshape(*x.shape)


def _among_best(logits: Tensor, count: int) -> Tensor:
    """Of equals, the later expert wins, as in ONNX Runtime."""
    own, other = arrays.unsqueeze(logits, [2]), arrays.unsqueeze(logits, [1])
    is_later = Tensor.of(np.triu(np.ones((logits.shape[1],) * 2, bool), 1))
    wins = where(other.equals(own), is_later, other > own)
    return emit(relay.sum, wins.astype("int32"), 2) < count


def _activated(node: Node, x: Tensor) -> Tensor:
    alpha, beta = node.get("activation_alpha", 1), node.get("activation_beta", 0)
    limit, is_interleaved = node.get("swiglu_limit"), node.get("swiglu_fusion") == 1
    if node.get("activation_type") != "swiglu":
        functions = {
            "gelu": lambda: arrays.gelu(x, approximate=True),
            "identity": lambda: x,
            "relu": lambda: elementwise("nn.relu", x),
            "silu": lambda: x * elementwise("sigmoid", x),
        }
        return node.choice("activation_type", functions, "relu")()
    if not is_interleaved:  # ONNX Runtime has the others on GPUs alone
        raise Unsupported("only swiglu_fusion=1 is supported")
    gate, linear = (x.sliced({1: slice(start, None, 2)}) for start in (0, 1))
    if limit is not None:
        gate, linear = elementwise("minimum", gate, limit), linear.clip(-limit, limit)
    return gate * elementwise("sigmoid", gate * alpha) * (linear + beta)
