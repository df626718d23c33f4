"""Depthwise convolution and pooling, fused with the convolutions before and after them.

A task is one output row. The convolution before writes its rows into a ring on the stack just
before they are needed, and the pointwise one after reads each row while it is in cache, so the
wide tensors between them never exist.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from tvm import tir

from tvm_ext.ir.graph import Node
from tvm_ext.ir.index_map import Shape
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, greatest, least
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, convert, literal, splat
from tvm_ext.kernels.isa.cpu import KIB
from tvm_ext.kernels.kernel import Kernel, Schedule, result_workload
from tvm_ext.kernels.loops import winograd
from tvm_ext.kernels.loops.contraction import Contraction, Source
from tvm_ext.kernels.loops.ring import Neighbour, Ring
from tvm_ext.kernels.loops.tile import MOST_PIXELS, Tile, even_sizes, tiles
from tvm_ext.kernels.loops.window import live_taps, row_tiles, unit_window, window_workload
from tvm_ext.kernels.select.anchors import Contracting, Windowed
from tvm_ext.kernels.select.formulas import Declined
from tvm_ext.kernels.select.matcher import CHEAP_STEPS, Draft, Fused, Matcher, Proposal

Reader = Callable[[Index, Index], Value]  # the input vector at (row, column)
_TILES_TRIED = 4
_EXACT_FLOAT = 2**24
_WORTH_KEEPING_BYTES = 96 * KIB  # a smaller tensor stays in cache between kernels anyway


@dataclass(frozen=True)
class Sliding(Kernel):
    """Sums are float32. For 8-bit data that is exact, which the matcher checks."""

    operation: str  # "depthwise", "max_pool" or "avg_pool"
    batch: int
    chunks: int
    window: Window
    counted: tuple[range, range] | None  # the rows and columns that an average counts
    data: Formula  # of the result of `before`, if there is one
    epilogue: Formula
    before: Neighbour | None = None
    after: Neighbour | None = None

    @property
    def kind(self) -> str:
        return "conv2d_" * bool(self.before) + self.operation + "_pointwise" * bool(self.after)

    @property
    def cycles(self) -> float:
        own = self.window.pixels * self.chunks * (self.window.taps / 2 + 2)
        fused = sum(n.contraction.cycles for n in (self.before, self.after) if n)
        return self.batch * (own + fused)

    def workload(self) -> dict[str, Any]:
        own = {"batch": self.batch, "channels": self.chunks * self.cpu.lanes}
        stages = {"before": self.before, "after": self.after}
        fused = {name: stage.workload() for name, stage in stages.items() if stage}
        formulas = {"input": self.data.operators, **result_workload(self.epilogue)}
        return {**own, **window_workload(self.window), **fused, **formulas}

    def _shape(self, *, result: bool) -> Shape:
        sizes = [a.outputs if result else a.size for a in self.window]
        return (self.batch, self.chunks, *sizes, self.cpu.lanes)

    def _tiles(self, neighbour: Neighbour | None) -> list[Tile]:
        if neighbour is None:
            return [Tile(0, 0, 0)]
        c = neighbour.contraction
        pixels = c.window.columns.outputs
        return tiles(self.cpu, c.product, pixels, c.vectors, c.steps, overlap=False)

    def _scratch_bytes(self, vectors: int) -> int:
        total = 0
        if self.before:
            slab = self.chunks if self.after else vectors
            total += Ring.size_bytes(self.before.contraction, self.window.rows, slab)
        if self.after:
            total += self.window.columns.outputs * self.after.contraction.pixel_bytes
        return total

    def schedules(self) -> list[Schedule]:
        columns = self.window.columns
        room = min(self.cpu.registers - min(columns.taps, 7) - 2, MOST_PIXELS)
        widths = sorted(even_sizes(columns.outputs, room), key=partial(_row_cost, columns))
        stack = self.cpu.stack_bytes
        before = [t for t in self._tiles(self.before) if self._scratch_bytes(t.vectors) <= stack]
        found = []
        for first in before[: 2 * _TILES_TRIED]:
            for last in self._tiles(self.after)[:_TILES_TRIED]:
                both = Schedule(first.pixels, first.vectors).then(last.pixels, last.vectors)
                for rank, width in enumerate(widths[:_TILES_TRIED]):
                    found.append((first.cycles + last.cycles, rank, replace(both, width=width)))
        return [schedule for *_, schedule in sorted(found)]

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        """Weights come, and go, in the order of the stages. Depthwise ones are packed already."""
        left, packed = list(weights), []
        if self.before:
            packed += self.before.contraction.pack(left.pop(0), schedule.vectors)
        if self.operation == "depthwise":
            packed.append(left.pop(0).astype("float32").reshape(-1))
        if self.after:
            packed += self.after.contraction.pack(left.pop(0), schedule.vectors_after)
        return packed

    def overwritable(self, schedule: Schedule) -> Formula | None:
        return self.after.formula if self.after else self.epilogue

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, lanes, columns = arguments.code, self.cpu.lanes, self.window.columns
        # A slab is the chunks that pass through the stages together.
        slab = self.chunks if self.after else schedule.vectors or 1
        slabs, shape = ceil_div(self.chunks, slab), self._shape(result=True)
        ring = self.before and Ring(
            arguments, schedule, self.before, self.data, reader=self.window.rows, slab=slab
        )
        line = self.after.contraction.staging(code, 1, columns.outputs) if self.after else None
        for image, number, y in code.tasks(self.batch, slabs, self.window.rows.outputs):
            if ring:
                ring.fill(image, number, y)
            for local in code.loop(least(slab, self.chunks - number * slab)):
                chunk = code.hold(number * slab + local)
                read: Reader = partial(self._read, arguments, image, chunk)
                read = partial(ring.load, local) if ring else read
                for x, total in self._row(arguments, read, chunk, y, schedule.width):
                    place = Place(shape, (image, chunk, y, x, 0), lanes)
                    if line and self.after:
                        product, at = self.after.contraction.product, (0, chunk, 0, x, 0)
                        kept = arguments.value(self.epilogue, place, total, dtype=product.total)
                        code.store(line.array, line.locate(*at), product.encode(kept))
                    else:
                        arguments.finish(self.epilogue, place, total)
            if line:
                self._project(arguments, schedule, line, image, y)

    def _read(self, arguments: Arguments, image: Index, chunk: Index, y: Index, x: Index) -> Value:
        place = Place(self._shape(result=False), (image, chunk, y, x, 0), self.cpu.lanes)
        return arguments.value(self.data, place, dtype="float32")

    def _row(
        self, arguments: Arguments, read: Reader, chunk: Index, y: Index, width: int
    ) -> Iterator[tuple[Index, Value]]:
        code, lanes, (rows, columns) = arguments.code, self.cpu.lanes, self.window
        lowest = literal(-np.inf, "float32", lanes)
        for x, pixels, taps in row_tiles(code, columns, width):
            sums = Sums(code, "float32", lanes, pixels, 1)
            sums.start((lambda _: lowest) if self.operation == "max_pool" else None)
            # Each input is loaded once, and serves every tap that falls on it.
            served: dict[int, list[tuple[int, int]]] = {}
            for j, live in enumerate(taps):
                for pixel in live:
                    served.setdefault(columns.source(pixel, j), []).append((pixel, j))
            for i in live_taps(code, rows, y):
                source_row = code.hold(rows.source(y, i))
                weights = self._weights(arguments, chunk * rows.taps + i)
                for offset in sorted(served):
                    value = code.hold(read(source_row, x * columns.stride + offset))
                    for pixel, j in served[offset]:
                        total = sums.registers.load(pixel)
                        if self.operation == "max_pool":
                            total = arguments.combine("maximum", total, value)
                        else:
                            total = tir.Add(tir.Mul(value, weights[j]) if weights else value, total)
                        code.store(sums.registers, pixel, total)
            for pixel, _, total in sums.drain(self.epilogue.cost):
                if self.counted:
                    count = _counted(rows, self.counted[0], y)
                    count *= _counted(columns, self.counted[1], x + pixel)
                    total *= splat(1 / convert(as_expr(greatest(count, 1)), "float32"), lanes)
                yield x + pixel, total

    def _weights(self, arguments: Arguments, row: Index) -> list[Value]:
        if self.operation != "depthwise":
            return []
        array = arguments.packed[self.before.contraction.arrays if self.before else 0]
        code, taps, lanes = arguments.code, self.window.columns.taps, self.cpu.lanes
        return [code.hold(array.load((row * taps + j) * lanes, lanes)) for j in range(taps)]

    def _project(
        self, arguments: Arguments, schedule: Schedule, line: Source, image: Index, y: Index
    ) -> None:
        assert self.after
        code, c, formula = arguments.code, self.after.contraction, self.after.formula
        packed = arguments.packed[-c.arrays :]
        for first, vectors in code.pieces(c.vectors, schedule.vectors_after):
            start, tile = (0, first, 0), (schedule.pixels_after, vectors)
            for vector, x, total in c.row(code, line, c.window, packed, start, tile, formula.cost):
                place = Place(c.output_shape, (image, vector, y, x, 0), c.lanes)
                arguments.finish(formula, place, total)


def _counted(axis: Axis, counted: range, output: Index) -> Index:
    if not axis.is_padded:
        return axis.taps
    start = axis.source(output)
    return least(start + axis.taps, counted.stop) - greatest(start, counted.start)


def _row_cost(columns: Axis, width: int) -> float:
    """Narrow tiles wait for their sums; a short last one is a second copy of the code."""
    count = ceil_div(columns.outputs, width)
    cycles = count * 1.5 + max(columns.outputs, 6 * count)
    return cycles * 1.08 if columns.outputs % width else cycles


class SlidingMatcher(Matcher):
    def proposals(self, node: Node) -> Iterator[Proposal]:
        group = self.groups.by_exit.get(node)
        after: Contracting | None = None
        if isinstance(group, Contracting) and self._may_follow(group):
            after = group
            group = self.groups.producer(after)
        if not isinstance(group, Windowed):
            return
        before = self.groups.producer(group)
        if isinstance(before, Contracting) and self._may_lead(before):
            yield partial(self._fuse, before, group, after)
        yield partial(self._fuse, None, group, after)
        if after is None:
            yield partial(self._fuse, None, group, None, plain=True)

    def _may_lead(self, group: Contracting) -> bool:
        """Row by row, a convolution rereads its weights or its input, so one must be small."""
        c = group.contraction
        if group.matrices or c.groups > 1 or winograd.applies(c):
            return False
        reread = min(c.weight_bytes, group.node.inputs[0].tensor.size_bytes)
        return group.node.tensor.shape[3] >= 6 and reread <= self.cpu.l2_bytes // 4

    def _may_follow(self, group: Contracting) -> bool:
        c, data = group.contraction, group.node.inputs[0].tensor
        if group.matrices or not group.is_plain_product or group.moves:
            return False
        large = data.size_bytes >= _WORTH_KEEPING_BYTES and data.shape[3] >= 16
        return large and c.inner == c.lanes and c.weight_bytes <= self.cpu.l2_bytes // 8

    def _fuse(
        self, before: Contracting | None, group: Windowed, after: Contracting | None, *,
        plain: bool = False,
    ) -> Fused:  # fmt: skip
        for earlier, later in ((before, group), (group, after)):
            if earlier and later and earlier.node.tensor.shape != later.node.inputs[0].tensor.shape:
                raise Declined("the tensor between its layers is reshaped")
        draft, first, last = Draft(self.groups), None, None
        source = data = draft.input(before or group, plain=plain)
        if source.cost > CHEAP_STEPS:
            raise Declined("its input takes too long to compute for each tap")
        if before:
            first = Neighbour(_by_rows(draft.contraction(before, source), before), source)
            data = draft.between(before, group)
        if data.dtype != "float32":
            weights = np.abs(group.node.inputs[1].value.astype("int64"))
            if max(map(abs, data.bounds())) * int(weights.sum(axis=(2, 3)).max()) >= _EXACT_FLOAT:
                raise Declined("its integer sums may reach 2^24, beyond which float32 rounds")
        epilogue = draft.between(group, after) if after else draft.epilogue(group)
        if after:
            c = _by_rows(draft.contraction(after, epilogue), after)
            last = Neighbour(c, draft.epilogue(after))
        batch, chunks = group.node.tensor.shape[:2]
        geometry = (group.operation, batch, chunks, group.window, group.counted)
        kernel = Sliding(self.cpu, *geometry, data, epilogue, first, last)
        return draft.finish(kernel, before, group, after)


def _by_rows(c: Contraction, group: Contracting) -> Contraction:
    """A pointwise convolution is one long row, which this cuts into the image's again."""
    window = unit_window(*group.node.tensor.shape[2:4])
    return replace(c, window=window) if c.window.is_pointwise else c
