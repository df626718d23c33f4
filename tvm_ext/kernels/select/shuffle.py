"""Recognising a chain of data movement that only rearranges the channels of packed tensors.

The chain is run on the elements' own addresses, so any mix of operators is understood.
"""

import contextlib
from typing import Any

import numpy as np

from tvm_ext.ir.graph import Kind, Node, TensorType, Type
from tvm_ext.ir.numpy_ops import evaluate_call
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.library.shuffle import ChannelShuffle
from tvm_ext.kernels.select.formulas import Declined, Operands
from tvm_ext.kernels.select.groups import Fused, Groups
from tvm_ext.kernels.select.moves import RESHAPES
from tvm_ext.kernels.select.operators import DTYPES

_MOVERS = RESHAPES - {"reshape_like"} | {
    "transpose",
    "layout_transform",
    "strided_slice",
    "split",
    "concatenate",
}
_MOST_ELEMENTS = 2**24
_MOST_CHUNKS = 128  # each has code of its own
_MOST_MOVERS = 256
_MOST_SOURCES = 8  # vectors that one vector draws on, on average


def _is_packed(node: Node, lanes: int) -> bool:
    return (
        isinstance(node.type, TensorType)
        and len(node.type.shape) == 5
        and node.type.shape[4] == lanes
    )


def _moved_inputs(node: Node) -> tuple[Node, ...] | None:
    """The inputs whose elements a node passes on; None if it computes."""
    if node.kind is Kind.TUPLE or (node.kind is Kind.ITEM and node.inputs[0].op == "split"):
        return node.inputs
    if node.op in ("nn.pad", "take") and node.inputs[1].kind is Kind.CONSTANT:
        zeros = node.op == "take" or not any(node.inputs[1].value.tobytes())
        return node.inputs[:1] if zeros else None
    if node.op == "concatenate" and node.inputs[0].kind is not Kind.TUPLE:
        return None
    return node.inputs if node.op in _MOVERS else None


def find_shuffles(groups: Groups, cpu: Cpu) -> None:
    """Give a kernel to each packed tensor at which such a chain ends."""
    for node in groups.nodes:
        moves = node.op != "concatenate" and _moved_inputs(node) is not None
        if moves and _is_packed(node, cpu.lanes) and not all(map(_moved_inputs, node.users)):
            with contextlib.suppress(Declined):
                groups.shuffles[node] = _shuffle_kernel(groups, node, cpu)
                groups.claimed.add(node)


def _shuffle_kernel(groups: Groups, root: Node, cpu: Cpu) -> Fused:
    batch, chunks, rows, columns, lanes = root.tensor.shape
    if root.tensor.dtype not in DTYPES or chunks > _MOST_CHUNKS or not root.tensor.elements:
        raise Declined
    chain, sources = _chain(groups, root, lanes)
    if not sources or any(
        (s.tensor.shape[0], *s.tensor.shape[2:4]) != (batch, rows, columns) for s in sources
    ):
        raise Declined
    starts = np.cumsum([1, *(source.tensor.elements for source in sources)])  # 0 is a zero
    if starts[-1] > _MOST_ELEMENTS:
        raise Declined
    addresses = _run(chain, sources, starts).reshape(batch, chunks, rows * columns, lanes)
    first = addresses[0, :, 0, :]
    operand = np.searchsorted(starts, first, side="right") - 1
    chunk, within = np.divmod(first - starts[operand], rows * columns * lanes)
    image_sizes = np.array([source.tensor.elements // batch for source in sources])[operand]
    images, pixels = (
        np.arange(batch)[:, None, None, None],
        np.arange(rows * columns)[:, None] * lanes,
    )
    expected = (first[:, None] + images * image_sizes[:, None] + pixels) * (first[:, None] > 0)
    if not np.array_equal(addresses, expected) or (within[first > 0] >= lanes).any():
        raise Declined
    channels = zip(operand.ravel().tolist(), (chunk * lanes + within).ravel().tolist(), strict=True)
    origins = tuple((number, channel) if number >= 0 else None for number, channel in channels)
    drawn = {(i // lanes, o[0], o[1] // lanes) for i, o in enumerate(origins) if o}
    unmoved = len(sources) == 1 and batch == 1 and (np.diff(addresses.ravel()) == 1).all()
    if len(drawn) > _MOST_SOURCES * chunks or unmoved:
        raise Declined
    sizes = tuple(source.tensor.shape[1] for source in sources)
    kernel = ChannelShuffle(cpu, batch, rows * columns, root.tensor.dtype, sizes, origins)
    return Fused(kernel, Operands(nodes=sources, computed=dict.fromkeys(chain)))


def _chain(groups: Groups, root: Node, lanes: int) -> tuple[list[Node], list[Node]]:
    """The movers back to the nearest packed tensors that exist anyway, and those tensors."""
    chain, sources, waiting = {root}, set(), list(_moved_inputs(root) or ())
    while waiting:
        node = waiting.pop()
        if node in chain or node in sources:
            continue
        inputs = _moved_inputs(node)
        stands = inputs is None or node in groups.shuffles or not chain.issuperset(node.users)
        if _is_packed(node, lanes) and stands:
            sources.add(node)
        elif inputs is None or len(chain) > _MOST_MOVERS:
            raise Declined
        else:
            chain.add(node)
            waiting += inputs
    return sorted(chain, key=groups.order.__getitem__), sorted(
        sources, key=groups.order.__getitem__
    )


def _as_addresses(value_type: Type) -> Type:
    if isinstance(value_type, TensorType):
        return TensorType(value_type.shape, "int32")
    return tuple(_as_addresses(member) for member in value_type or ())


def _run(chain: list[Node], sources: list[Node], starts: np.ndarray) -> np.ndarray:
    values: dict[Node, Any] = {
        source: np.arange(start, start + source.tensor.elements, dtype="int32").reshape(
            source.tensor.shape
        )
        for source, start in zip(sources, starts, strict=False)
    }
    for node in chain:
        inputs = [values[source] for source in _moved_inputs(node) or ()]
        if node.kind is Kind.CALL:
            inputs += [extra.value.astype("int32") for extra in node.inputs[len(inputs) :]]
            values[node] = evaluate_call(
                node.op or "", node.attrs, inputs, _as_addresses(node.type)
            )
        else:
            values[node] = tuple(inputs) if node.kind is Kind.TUPLE else inputs[0][node.index]
        if values[node] is None:
            raise Declined
    return values[chain[-1]]
