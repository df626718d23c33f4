"""Moving channels between packed tensors: concatenate, split, slice, pad and shuffle at once."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm_ext.ir.channel_moves import Origin, ends_chain, read_channel_move
from tvm_ext.ir.graph import Node
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, least
from tvm_ext.kernels.emit.vectors import Value, literal, pick
from tvm_ext.kernels.kernel import Kernel, Schedule
from tvm_ext.kernels.select.formulas import Operands
from tvm_ext.kernels.select.fusible import DTYPES
from tvm_ext.kernels.select.groups import Groups
from tvm_ext.kernels.select.matcher import Fused, Matcher, Proposal

_SPAN = 64  # pixels in a task
_MOST_CHUNKS = 128  # each has code of its own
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
    kernel = ChannelShuffle(groups.cpu, batch, rows * columns, dtype, sizes, move.origins)
    return Fused(kernel, Operands(nodes=move.sources, computed=dict.fromkeys(move.chain)))
