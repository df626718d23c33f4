"""ONNX Runtime's GroupQueryAttention, whose rows may each have a past of another length."""

from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.converters.attention import (
    lowered_unless,
    scaled_scores,
    split_heads,
    token_numbers,
    weighted_values,
)
from tvm_ext.frontend.from_onnx.converters.rotary import positions_from, rotated
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir import assumptions
from tvm_ext.ir.builder import Tensor, elementwise, emit, where
from tvm_ext.support.errors import Unsupported


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    node.require(sliding_window_cache=0, k_quant_type="NONE", v_quant_type="NONE")
    node.require(kv_cache_bit_width=0)
    query, key, value = _in_heads(node, query, key, value)
    tokens = query.shape[2]
    # A first prompt starts at 0 in each row, and is padded at its end.
    is_prompt, lengths = total.reshape().equals(tokens), last_positions.reshape(-1) + 1
    starts = where(is_prompt, lengths.like(0), lengths - tokens)
    rotates, interleaved = node.get("do_rotary"), bool(node.get("rotary_interleaved"))
    if rotates and cos and sin:
        if positions:
            counted = positions_from(positions.sliced({0: slice(1), 1: slice(1)}), tokens)
            positions = where(is_prompt, counted, positions.astype("int32"))
        at = positions or positions_from(starts, tokens)
        angles = [arrays.take(table, at, 0) for table in (cos, sin)]
        query, key = (rotated(x, *angles, interleaved=interleaved) for x in (query, key))
    capacity = _capacity(node, total, past_key.shape[2] if past_key else 0, tokens)
    key = _appended(past_key, key, starts, capacity)
    value = _appended(past_value, value, starts, capacity)

    scores = scaled_scores(node, query, key)
    if cap := node.get("softcap"):
        scores = elementwise("tanh", scores / cap) * cap
    if score_bias:
        scores += _with_length(score_bias, 3, capacity)
    masked = lowered_unless(_visible(node, starts, lengths, tokens, capacity), scores)
    is_smooth = node.get("smooth_softmax") == 1
    weights = _softmax(masked, sinks or (masked.like(0) if is_smooth else None))
    # Before the softmax, ONNX Runtime leaves the hidden scores undefined.
    shown = node.choice("qk_output", {0: None, 2: weights}, 0)
    if shown is None or not node.wants(3):
        return weighted_values(weights, value), key, value
    return weighted_values(weights, value), key, value, shown.sliced({3: slice(*total.ints())})


def _in_heads(node: Node, query: Tensor, key: Tensor | None, value: Tensor | None) -> list[Tensor]:
    heads = [node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]]
    if key is None or value is None:
        depth = query.shape[2] // sum(heads)
        query, key, value = arrays.split(query, [count * depth for count in heads], 2)
    if key.shape[1] != query.shape[1]:
        raise Unsupported("queries and keys that differ in number are not supported")
    return [split_heads(*pair) for pair in zip((query, key, value), heads, strict=True)]


def _capacity(node: Node, total: Tensor, past: int, tokens: int) -> int:
    """The length of the present: a past may grow by the new tokens, or have room for them."""
    if total.known is not None:
        return assumptions.greatest(total.ints()[0], past)
    if past and any(node.outputs[1:]):
        raise Unsupported(
            "the shape of its present depends on the data, since total_sequence_length is "
            "neither constant nor computed from shapes"
        )
    return past + tokens


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, capacity: int) -> Tensor:
    """In each row: the past up to its start, the new tokens, and zeros."""
    batch, heads, tokens, depth = new.shape
    shape = batch, heads, capacity, depth
    if past is None or not past.size or tokens == capacity:
        return _with_length(new, 2, capacity)
    offsets = token_numbers(capacity).reshape(-1, 1) - starts.reshape(-1, 1, 1, 1)
    if tokens != 1:
        sources = arrays.broadcast(arrays.wrapped(offsets, tokens), shape)
        new = emit(relay.gather, new, 2, sources)
    return where(offsets < 0, _with_length(past, 2, capacity), where(offsets < tokens, new, 0))


def _with_length(x: Tensor, axis: int, length: int) -> Tensor:
    """Cut, or filled up with zeros."""
    x = x.sliced({axis: slice(length)})
    return arrays.pad(x, [(0, (a == axis) * (length - x.shape[axis])) for a in range(x.rank)])


def _visible(node: Node, starts: Tensor, lengths: Tensor, queries: int, keys: int) -> Tensor:
    """As (batch, 1, query, key)."""
    key, lengths = token_numbers(keys), lengths.reshape(-1, 1, 1, 1)
    ends = positions_from(starts, queries).reshape(-1, 1, queries, 1) + 1
    is_seen = key < (elementwise("minimum", ends, lengths) if node.get("causal", 1) else lengths)
    if (window := node.get("local_window_size", -1)) >= 0:
        is_seen = elementwise("logical_and", is_seen, key > ends - (window + 1))
    return is_seen


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A head's sink is one more score, whose weight goes to no value."""
    if sinks is None:
        return emit(relay.nn.softmax, scores, -1)
    column = arrays.broadcast(sinks.reshape(-1, 1, 1), (*scores.shape[:3], 1))
    weights = emit(relay.nn.softmax, arrays.concatenate([scores, column], 3), -1)
    return weights.sliced({3: slice(-1)})
