"""Reading a chain of concatenates, slices, pads and transposes as one move of packed channels.

The chain is run on the elements' own addresses, so any mix of them is understood.
"""

import itertools
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_ext.ir.graph import Kind, Node, TensorType, Type
from tvm_ext.ir.operators import Family, evaluate_call, family_of, read_moves

Origin = tuple[int, int] | None  # (source, channel), or None for a zero
_MOVING = (Family.RESHAPE, Family.TRANSFORM, Family.SLICE)
_BARRIER = "annotation.stop_fusion"
_MOST_ELEMENTS = 2**24
_MOST_MOVERS = 256


@dataclass(frozen=True)
class ChannelMove:
    """Each pixel of the result is made of channels of the same pixel of the sources."""

    chain: list[Node]  # in order; the last is the result
    sources: list[Node]
    origins: tuple[Origin, ...]  # of each channel of the result
    is_view: bool  # the result is one unbroken run of a source


def ends_chain(node: Node, lanes: int) -> bool:
    """Whether this is a packed tensor of moved elements, on which something computes."""
    moves = family_of(node) is not Family.JOIN and moved_inputs(node) is not None
    return moves and not all(map(moved_inputs, node.users)) and _is_packed(node, lanes)


def read_channel_move(
    root: Node, order: Mapping[Node, int], stored: Container[Node] = ()
) -> ChannelMove | None:
    """`order` has each node's position in the graph. The chain stops at tensors in `stored`."""
    batch, chunks, rows, columns, lanes = root.shape
    if not root.tensor.elements:
        return None
    chain, sources = _chain(root, lanes, order, stored)
    if {(s.shape[0], *s.shape[2:4]) for s in sources} != {(batch, rows, columns)}:
        return None
    starts = np.cumsum([1, *(source.tensor.elements for source in sources)])  # 0 is a zero
    addresses = _run(chain, sources, starts) if starts[-1] <= _MOST_ELEMENTS else None
    if addresses is None:
        return None
    addresses = addresses.reshape(batch, chunks, rows * columns, lanes)
    first = addresses[0, :, 0, :]
    operand = np.searchsorted(starts, first, side="right") - 1
    chunk, within = np.divmod(first - starts[operand], rows * columns * lanes)
    image_sizes = np.array([source.tensor.elements // batch for source in sources])[operand]
    images = np.arange(batch)[:, None, None, None]
    pixels = np.arange(rows * columns)[:, None] * lanes
    expected = (first[:, None] + images * image_sizes[:, None] + pixels) * (first[:, None] > 0)
    if not np.array_equal(addresses, expected) or (within[first > 0] >= lanes).any():
        return None
    channels = zip(operand.ravel().tolist(), (chunk * lanes + within).ravel().tolist(), strict=True)
    origins = tuple((number, channel) if number >= 0 else None for number, channel in channels)
    is_view = len(sources) == 1 and batch == 1 and bool((np.diff(addresses.ravel()) == 1).all())
    return ChannelMove(chain, sources, origins, is_view)


def _is_packed(node: Node, lanes: int) -> bool:
    return (
        isinstance(node.type, TensorType) and node.type.shape[4:] == (lanes,) and not node.is_free
    )


def moved_inputs(node: Node) -> tuple[Node, ...] | None:
    """The inputs whose elements a node passes on; None if it computes."""
    if node.kind is Kind.TUPLE or (node.kind is Kind.ITEM and node.inputs[0].op == "split"):
        return node.inputs
    if node.op in ("nn.pad", "take") and node.inputs[1].kind is Kind.CONSTANT:
        zeros = node.op == "take" or not any(node.inputs[1].value.tobytes())
        return node.inputs[:1] if zeros else None
    if family_of(node) is Family.JOIN:
        return node.inputs if node.inputs[0].kind is Kind.TUPLE else None
    if node.op == _BARRIER:
        return node.inputs
    moves = len(node.inputs) == 1 and (family_of(node) in _MOVING or read_moves(node) == ())
    return node.inputs if moves else None


def _chain(
    root: Node, lanes: int, order: Mapping[Node, int], stored: Container[Node]
) -> tuple[list[Node], list[Node]]:
    """The movers back to the nearest packed tensors that exist anyway, and those tensors."""
    chain, sources, waiting = {root}, set(), list(moved_inputs(root) or ())
    while waiting:
        node = waiting.pop()
        if node in chain or node in sources:
            continue
        inputs = moved_inputs(node)
        is_shared = not chain.issuperset(node.users) and family_of(node) is not Family.SLICE
        stands = inputs is None or node in stored or is_shared
        if _is_packed(node, lanes) and stands:
            sources.add(node)
        elif inputs is None or len(chain) > _MOST_MOVERS:
            return [], []
        else:
            chain.add(node)
            waiting += inputs
    position = order.__getitem__
    return sorted(chain, key=position), sorted(sources, key=position)


def _as_addresses(value_type: Type) -> Type:
    if isinstance(value_type, TensorType):
        return TensorType(value_type.shape, "int32")
    return tuple(_as_addresses(member) for member in value_type or ())


def _run(chain: list[Node], sources: list[Node], starts: np.ndarray) -> np.ndarray | None:
    values: dict[Node, Any] = {
        source: np.arange(start, stop, dtype="int32").reshape(source.tensor.shape)
        for source, (start, stop) in zip(sources, itertools.pairwise(starts), strict=True)
    }
    for node in chain:
        inputs = [values[source] for source in moved_inputs(node) or ()]
        if node.op == _BARRIER:
            values[node] = inputs[0]
        elif node.kind is Kind.CALL:
            inputs += [extra.value.astype("int32") for extra in node.inputs[len(inputs) :]]
            values[node] = evaluate_call(
                node.op or "", node.attrs, inputs, _as_addresses(node.type)
            )
        else:
            values[node] = tuple(inputs) if node.kind is Kind.TUPLE else inputs[0][node.index]
        if values[node] is None:
            return None
    return values[chain[-1]]
