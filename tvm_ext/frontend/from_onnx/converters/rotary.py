"""ONNX Runtime's rotary position embedding."""

import numpy as np

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.converters.attention import split_heads, token_numbers
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor
from tvm_ext.support.errors import Error


def rotated(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    """`x` is (batch, head, token, depth), and the angles are (batch, token, pair).

    The values past the last pair stay as they are.
    """
    pairs = cos.shape[2]
    cos, sin = (arrays.unsqueeze(part, [1]) for part in (cos, sin))
    if interleaved:
        halves = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        halves = slice(pairs), slice(pairs, 2 * pairs)
    real, imaginary = (x.sliced({3: half}) for half in halves)
    turned = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    if interleaved:
        turned = [arrays.stack(turned, 4).reshape(*x.shape[:3], 2 * pairs)]
    return arrays.concatenate([*turned, x.sliced({3: slice(2 * pairs, None)})], 3)


def positions_from(first: Tensor, tokens: int) -> Tensor:
    return first.astype("int32").reshape(-1, 1) + token_numbers(tokens)


@converts("com.microsoft.RotaryEmbedding", "com.microsoft.MRotaryEmbedding")
def rotary_embedding(node: Node, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    node.require(is_packed_batching=0, scale=1)
    heads, turning = node.get("num_heads"), node.get("rotary_embedding_dim")
    if turning:
        cos, sin = (table.sliced({1: slice(turning // 2)}) for table in (cos, sin))
    split = x if x.rank == 4 else split_heads(x, heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.rank < 2:
        positions = positions_from(positions, split.shape[2])
    cos, sin = (arrays.take(table, positions, 0) for table in (cos, sin))
    if node.op == "MRotaryEmbedding":
        cos, sin = (_from_own_stream(node, streams) for streams in (cos, sin))
    y = rotated(split, cos, sin, interleaved=bool(node.get("interleaved")))
    return y if x.rank == 4 else y.transpose(0, 2, 1, 3).reshape(*x.shape)


def _from_own_stream(node: Node, streams: Tensor) -> Tensor:
    """A token has a time, a row and a column, and each pair turns by one of the three."""
    sections, pair = np.array(node["mrope_section"]), arrays.arange(streams.shape[3])
    if sections.sum() != len(pair):
        raise Error(f"the sections {sections.tolist()} do not add up to {len(pair)} pairs")
    in_turns = np.where(pair < 3 * sections[pair % 3], pair % 3, 0)
    stream = node.choice("mrope_layout", {0: np.repeat([0, 1, 2], sections), 1: in_turns}, 0)
    time, row, column = arrays.unstack(streams, 0)
    return time.masked(stream == 0, 0) + row.masked(stream == 1, 0) + column.masked(stream == 2, 0)
