"""Moving channels between packed tensors: concatenate, split, slice, pad and shuffle at once."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_ext.ir.graph import Kind, Node, TensorType, Type
from tvm_ext.ir.operators import Family, evaluate_call, family_of
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, least
from tvm_ext.kernels.emit.vectors import Value, literal, pick
from tvm_ext.kernels.kernel import Kernel, Schedule
from tvm_ext.kernels.select.formulas import Operands
from tvm_ext.kernels.select.fusible import DTYPES, is_reshape
from tvm_ext.kernels.select.groups import Groups
from tvm_ext.kernels.select.matcher import Fused, Matcher, Proposal

Origin = tuple[int, int] | None  # (operand, channel), or None for a zero
_SPAN = 64  # pixels in a task
_MOVING = (Family.RESHAPE, Family.TRANSFORM, Family.SLICE)
_MOST_ELEMENTS = 2**24
_MOST_CHUNKS = 128  # each has code of its own
_MOST_MOVERS = 256
_MOST_SOURCES = 8  # vectors that one vector draws on, on average


@dataclass(frozen=True)
class ChannelShuffle(Kernel):
    batch: int
    pixels: int
    dtype: str
    source_chunks: tuple[int, ...]
    origins: tuple[Origin, ...]  # of each channel of the result

    @property
    def kind(self) -> str:
        return "channel_shuffle"

    @property
    def cycles(self) -> float:
        return 3 * self.batch * self.pixels * len(self.origins) / self.cpu.lanes

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, lanes = arguments.code, self.cpu.lanes
        chunks = len(self.origins) // lanes
        for image, span in code.tasks(self.batch, ceil_div(self.pixels, _SPAN)):
            stop = as_expr(code.hold(least(span * _SPAN + _SPAN, self.pixels)))
            for chunk in range(chunks):
                for pixel in code.loop(stop, span * _SPAN):
                    index = ((image * chunks + chunk) * self.pixels + pixel) * lanes
                    value = self._gather(arguments, image, chunk, pixel)
                    code.store(arguments.result, index, value)

    def _gather(self, arguments: Arguments, image: Index, chunk: int, pixel: Index) -> Value:
        lanes = self.cpu.lanes
        blends: dict[tuple[int, int], list[int]] = {}  # by the operand and its chunk
        for lane, origin in enumerate(self.origins[chunk * lanes :][:lanes]):
            if origin:
                source, within = divmod(origin[1], lanes)
                blends.setdefault((origin[0], source), list(range(lanes)))[lane] = lanes + within
        value = literal(0, self.dtype, lanes)
        for (operand, source), chosen in sorted(blends.items()):
            index = (image * self.source_chunks[operand] + source) * self.pixels + pixel
            value = pick([value, arguments.operands[operand].load(index * lanes, lanes)], chosen)
        return value


class ShuffleMatcher(Matcher):
    """Runs a chain of moves on the elements' own addresses, so any mix of them is understood."""

    def __init__(self, groups: Groups) -> None:
        """Reserves each packed tensor at which a chain ends, before other kernels look through."""
        super().__init__(groups)
        self.found: dict[Node, Fused] = {}
        for node in groups.nodes:
            moves = family_of(node) is not Family.JOIN and _moved_inputs(node) is not None
            ends = moves and not all(map(_moved_inputs, node.users))
            if ends and _is_packed(node, self.cpu.lanes) and (fused := _shuffle(groups, node)):
                self.found[node] = fused
                groups.stored.add(node)
                groups.claimed.add(node)

    def proposals(self, node: Node) -> Iterator[Proposal]:
        if node in self.found:
            yield lambda: self.found[node]


def _is_packed(node: Node, lanes: int) -> bool:
    return (
        isinstance(node.type, TensorType) and node.type.shape[4:] == (lanes,) and not node.is_free
    )


def _moved_inputs(node: Node) -> tuple[Node, ...] | None:
    """The inputs whose elements a node passes on; None if it computes."""
    if node.kind is Kind.TUPLE or (node.kind is Kind.ITEM and node.inputs[0].op == "split"):
        return node.inputs
    if node.op in ("nn.pad", "take") and node.inputs[1].kind is Kind.CONSTANT:
        zeros = node.op == "take" or not any(node.inputs[1].value.tobytes())
        return node.inputs[:1] if zeros else None
    if family_of(node) is Family.JOIN:
        return node.inputs if node.inputs[0].kind is Kind.TUPLE else None
    moves = len(node.inputs) == 1 and (family_of(node) in _MOVING or is_reshape(node))
    return node.inputs if moves else None


def _shuffle(groups: Groups, root: Node) -> Fused | None:
    batch, chunks, rows, columns, lanes = root.tensor.shape
    if root.tensor.dtype not in DTYPES or chunks > _MOST_CHUNKS or not root.tensor.elements:
        return None
    chain, sources = _chain(groups, root, lanes)
    if {(s.tensor.shape[0], *s.tensor.shape[2:4]) for s in sources} != {(batch, rows, columns)}:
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
    drawn = {(i // lanes, o[0], o[1] // lanes) for i, o in enumerate(origins) if o}
    unmoved = len(sources) == 1 and batch == 1 and (np.diff(addresses.ravel()) == 1).all()
    if len(drawn) > _MOST_SOURCES * chunks or unmoved:
        return None
    sizes = tuple(source.tensor.shape[1] for source in sources)
    kernel = ChannelShuffle(groups.cpu, batch, rows * columns, root.tensor.dtype, sizes, origins)
    return Fused(kernel, Operands(nodes=sources, computed=dict.fromkeys(chain)))


def _chain(groups: Groups, root: Node, lanes: int) -> tuple[list[Node], list[Node]]:
    """The movers back to the nearest packed tensors that exist anyway, and those tensors."""
    chain, sources, waiting = {root}, set(), list(_moved_inputs(root) or ())
    while waiting:
        node = waiting.pop()
        if node in chain or node in sources:
            continue
        inputs = _moved_inputs(node)
        stands = inputs is None or node in groups.stored or not chain.issuperset(node.users)
        if _is_packed(node, lanes) and stands:
            sources.add(node)
        elif inputs is None or len(chain) > _MOST_MOVERS:
            return [], []
        else:
            chain.add(node)
            waiting += inputs
    position = groups.order.__getitem__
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
        inputs = [values[source] for source in _moved_inputs(node) or ()]
        if node.kind is Kind.CALL:
            inputs += [extra.value.astype("int32") for extra in node.inputs[len(inputs) :]]
            values[node] = evaluate_call(
                node.op or "", node.attrs, inputs, _as_addresses(node.type)
            )
        else:
            values[node] = tuple(inputs) if node.kind is Kind.TUPLE else inputs[0][node.index]
        if values[node] is None:
            return None
    return values[chain[-1]]
