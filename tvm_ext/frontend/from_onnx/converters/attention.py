"""ONNX Runtime's attention operators, in the form that our attention kernel takes.

Within this file a query, key or value has the axes (batch, head, token, depth).
"""

import math

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import Node, converts, refuse_inputs
from tvm_ext.ir.builder import Tensor, elementwise, emit, where
from tvm_ext.support.errors import Error, Unsupported


def split_heads(x: Tensor, heads: int) -> Tensor:
    batch, tokens, width = x.shape
    if heads < 1 or width % heads:
        raise Error(f"rows of {width} values do not form {heads} heads")
    return x.reshape(batch, tokens, heads, width // heads).transpose(0, 2, 1, 3)


def scaled_scores(node: Node, query: Tensor, key: Tensor) -> Tensor:
    """As (batch, head, query, key). Neighbouring heads may share a key, which is not repeated."""
    scale = node.get("scale") or 1 / math.sqrt(query.shape[3])
    return _grouped_product(query, key.transpose(0, 1, 3, 2)) * scale


def weighted_values(weights: Tensor, value: Tensor) -> Tensor:
    """As (batch, query, width), with the heads side by side."""
    batch, heads, queries, _ = weights.shape
    mixed = _grouped_product(weights, value).transpose(0, 2, 1, 3)
    return mixed.reshape(batch, queries, heads * value.shape[3])


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    (batch, heads, rows, depth), groups = a.shape, b.shape[1]
    if heads % groups:
        raise Error(f"{heads} heads do not form {groups} groups")
    if heads == groups:
        return arrays.matmul(a, b)
    product = arrays.matmul(a.reshape(batch, groups, heads // groups * rows, depth), b)
    return product.reshape(batch, heads, rows, b.shape[3])


def token_numbers(count: int) -> Tensor:
    return arrays.positions(count).astype("int32")


def lowered_unless(is_seen: Tensor, scores: Tensor, penalty: float | None = None) -> Tensor:
    """The scores plus a mask, which is the lowest float unless a penalty is given."""
    lowest = np.finfo(scores.dtype).min if penalty is None else penalty
    return scores + where(is_seen, scores.like(0), lowest)


def _unpadded(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Which keys a mask lets through. It has a flag for each, or the ends of each row's span."""
    if mask.rank == 3:
        return arrays.unsqueeze(mask > 0, [1])
    if mask.rank == 2:
        return arrays.unsqueeze(mask > 0, [1, 2])
    if mask.shape not in ((batch,), (2 * batch,)):
        raise Unsupported(f"a mask of shape {mask.shape} is not supported")
    ends, *starts = arrays.unstack(mask.reshape(-1, batch, 1, 1, 1), 0)
    is_seen = token_numbers(keys) < ends
    for start in starts:
        is_seen = elementwise("logical_and", is_seen, token_numbers(keys) > start - 1)
    return is_seen


def _attend(
    node: Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    past: int,
) -> tuple[Tensor, Tensor]:
    """The result and the masked scores. The first query comes after `past` keys."""
    scores = scaled_scores(node, query, key)
    batch, _, queries, keys = scores.shape
    penalty = node.get("mask_filter_value", -10000.0)
    if bias:
        scores += bias
    if mask:
        scores = lowered_unless(_unpadded(mask, batch, keys), scores, penalty)
    if node.get("unidirectional") and queries != 1:
        if keys != past + queries:
            raise Unsupported("unidirectional attention to another sequence is not supported")
        is_earlier = token_numbers(keys) < token_numbers(queries).reshape(-1, 1) + (past + 1)
        scores = lowered_unless(is_earlier, scores)
    return weighted_values(emit(relay.nn.softmax, scores, -1), value), scores


def _widths(node: Node, total: int) -> list[int]:
    return node.get("qkv_hidden_sizes") or [total // 3] * 3


def attend_packed(
    node: Node, packed: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    """`Attention` from its projections on, which lie side by side: the result and the present."""
    parts = arrays.split(packed, _widths(node, packed.shape[2]), 2)
    return _self_attention(node, parts, mask, past, bias)


def _self_attention(
    node: Node, parts: list[Tensor], mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, ...]:
    # ONNX Runtime has these on GPUs alone, so nothing could check them.
    node.require(do_rotary=0, rotary_embedding_dim=0, past_present_share_buffer=0)
    query, key, value = (split_heads(part, node["num_heads"]) for part in parts)
    if past:
        pairs = zip(arrays.unstack(past, 0), (key, value), strict=True)
        key, value = (arrays.concatenate(pair, 2) for pair in pairs)
    y, _ = _attend(node, query, key, value, mask, bias, past=past.shape[3] if past else 0)
    return (y, arrays.stack([key, value], 0)) if node.wants(1) else (y,)


@converts("com.microsoft.Attention")
def attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    widths = _widths(node, weights.shape[1])
    matrices = arrays.split(weights.transpose(1, 0), widths, 0)
    biases = arrays.split(bias, widths, 0) if bias else [None] * 3
    parts = [arrays.dense(x, *pair) for pair in zip(matrices, biases, strict=True)]
    return _self_attention(node, parts, mask, past, score_bias)


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
) -> tuple[Tensor, ...]:
    refuse_inputs(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None or value is None:
        raise Unsupported("keys and values that are packed into one input are not supported")
    parts = [query, key, value]
    if bias:
        widths = [query.shape[2], query.shape[2], bias.size - 2 * query.shape[2]]
        pairs = zip(parts, arrays.split(bias, widths, 0), strict=True)
        # Keys and values that come in heads were projected earlier, with their bias.
        parts = [x + addend if x.rank == 3 else x for x, addend in pairs]
    query, key, value = (split_heads(x, node["num_heads"]) if x.rank == 3 else x for x in parts)
    if past_key and past_value:
        key, value = (arrays.concatenate(p, 2) for p in ((past_key, key), (past_value, value)))
    past = past_key.shape[2] if past_key else 0
    y, scores = _attend(node, query, key, value, mask, score_bias, past=past)
    return y, key, value, scores
