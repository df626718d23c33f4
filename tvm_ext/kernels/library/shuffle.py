"""Moving channels between packed tensors: concatenate, split, slice, pad and shuffle at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm_ext.ir.channel_moves import Origin, ends_chain, read_channel_move
from tvm_ext.ir.graph import Node
from tvm_ext.ir.index_map import Shape, View
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.indices import Index, ceil_div, least
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.vectors import Value, literal, pick
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.library.chain import Chainable, Footing, MakeRows, Read
from tvm_ext.kernels.loops.form import Span
from tvm_ext.kernels.select.formulas import Operands
from tvm_ext.kernels.select.fusible import DTYPES
from tvm_ext.kernels.select.groups import Groups
from tvm_ext.kernels.select.matcher import Fused, Matcher, Proposal

_SPAN = 64  # pixels in a task
_MOST_CHUNKS = 128  # each has code of its own
_MOST_SOURCES = 8  # vectors that one vector draws on, on average


@dataclass(frozen=True)
class ChannelShuffle(Chainable):
    batch: int
    rows: int
    columns: int
    dtype: str
    source_chunks: tuple[int, ...]
    origins: tuple[Origin, ...]  # of each channel of the result

    @property
    def kind(self) -> str:
        return "channel_shuffle"

    @property
    def cycles(self) -> float:
        return 3 * self.batch * self.rows * self.columns * len(self.origins) / self.cpu.lanes

    def _shape(self, chunks: int) -> Shape:
        return self.batch, chunks, self.rows, self.columns, self.cpu.lanes

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        # Outside a chain the rows lie end to end, so an image is one long row.
        flat = replace(self, rows=1, columns=self.rows * self.columns)
        for image, span in arguments.code.tasks(self.batch, ceil_div(flat.columns, _SPAN)):
            stop = arguments.code.hold(least(span * _SPAN + _SPAN, flat.columns))
            flat._move(arguments, image, 0, (span * _SPAN, stop))

    def footing(self, schedule: Schedule) -> Footing:
        shape = self._shape(len(self.origins) // self.cpu.lanes)
        return Footing(shape, height=1, arrays=0, stack_bytes=0, weight_bytes=0)

    def reads(self, schedule: Schedule, rows: Span) -> list[Read]:
        shapes = enumerate(map(self._shape, self.source_chunks))
        return [(operand, View.whole(math.prod(shape)), shape, rows) for operand, shape in shapes]

    def by_rows(self, arguments: Arguments, schedule: Schedule) -> MakeRows:
        return lambda image, y: self._move(arguments, image, y, (0, self.columns))

    def _move(self, arguments: Arguments, image: Index, y: Index, columns: Span) -> None:
        shape = self._shape(len(self.origins) // self.cpu.lanes)
        for chunk in range(shape[1]):
            for x in arguments.code.loop(columns[1], columns[0]):
                place = Place(shape, (image, chunk, y, x, 0), self.cpu.lanes)
                arguments.store(place, self._gather(arguments, image, chunk, y, x))

    def _gather(self, arguments: Arguments, image: Index, chunk: int, y: Index, x: Index) -> Value:
        lanes = self.cpu.lanes
        blends: dict[tuple[int, int], list[int]] = {}  # by the operand and its chunk
        for lane, origin in enumerate(self.origins[chunk * lanes :][:lanes]):
            if origin:
                source, within = divmod(origin[1], lanes)
                blends.setdefault((origin[0], source), list(range(lanes)))[lane] = lanes + within
        value = literal(0, self.dtype, lanes)
        for (operand, source), chosen in sorted(blends.items()):
            shape = self._shape(self.source_chunks[operand])
            found = arguments.find(operand, View.whole(math.prod(shape)))
            value = pick(
                [value, Place(shape, (image, source, y, x, 0), lanes).load(*found)], chosen
            )
        return value


class ShuffleMatcher(Matcher):
    def __init__(self, groups: Groups) -> None:
        """Reserves each packed tensor at which a chain ends, before other kernels look through."""
        super().__init__(groups)
        self.found: dict[Node, Fused] = {}
        for node in groups.nodes:
            if ends_chain(node, self.cpu.lanes) and (fused := _shuffle(groups, node)):
                self.found[node] = fused
                groups.stored.add(node)
                groups.claimed.add(node)

    def proposals(self, node: Node) -> Iterator[Proposal]:
        if node in self.found:
            yield lambda: self.found[node]


def _shuffle(groups: Groups, root: Node) -> Fused | None:
    (batch, chunks, rows, columns, lanes), dtype = root.shape, root.tensor.dtype
    if dtype not in DTYPES or chunks > _MOST_CHUNKS:
        return None
    move = read_channel_move(root, groups.order, groups.stored)
    if move is None or move.is_view:
        return None
    drawn = {(i // lanes, o[0], o[1] // lanes) for i, o in enumerate(move.origins) if o}
    if len(drawn) > _MOST_SOURCES * chunks:
        return None
    sizes = tuple(source.shape[1] for source in move.sources)
    kernel = ChannelShuffle(groups.cpu, batch, rows, columns, dtype, sizes, move.origins)
    return Fused(kernel, Operands(nodes=move.sources, computed=dict.fromkeys(move.chain)))
