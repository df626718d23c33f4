"""Depthwise convolution and pooling, fused with the convolutions before and after them.

A task is one output row. The convolution before writes its rows into a ring on the stack just
before they are needed, and the pointwise one after reads each row while it is in cache, so the
wide tensors between them never exist.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.code import (
    Array,
    Code,
    Index,
    Value,
    as_expr,
    ceil_div,
    convert,
    greatest,
    least,
    literal,
    splat,
)
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.view import Place, Shape
from tvm_ext.kernels.loops.contraction import Contraction, Source
from tvm_ext.kernels.loops.kernel import Arguments, Kernel, Schedule
from tvm_ext.kernels.loops.tile import MOST_PIXELS, Sums, Tile, tiles
from tvm_ext.kernels.loops.window import Axis, Window

Reader = Callable[[Index, Index], Value]  # the input vector at (row, column)
_TILES_TRIED = 4


@dataclass(frozen=True)
class Neighbour:
    """A convolution, and the formula on its far side: its input's if it is before, else its result's."""

    contraction: Contraction
    formula: Formula


@dataclass(frozen=True)
class Sliding(Kernel):
    """Sums are float32. For 8-bit data that is exact, which whoever makes the kernel checks."""

    operation: str  # "depthwise", "max_pool" or "avg_pool"
    batch: int
    chunks: int
    window: Window
    data: Formula  # of the result of `before`, if there is one
    epilogue: Formula
    counted: tuple[range, range] | None = None  # the rows and columns that an average counts
    before: Neighbour | None = None
    after: Neighbour | None = None

    @property
    def kind(self) -> str:
        return "conv2d_" * bool(self.before) + self.operation + "_pointwise" * bool(self.after)

    @property
    def cycles(self) -> float:
        own = self.window.pixels * self.chunks * (self.window.taps / 2 + 2)
        return self.batch * (
            own + sum(n.contraction.cycles for n in (self.before, self.after) if n)
        )

    @property
    def _ring_rows(self) -> int:
        return self.window.rows.span()

    def _shape(self, *, result: bool) -> Shape:
        sizes = [a.outputs if result else a.size for a in (self.window.rows, self.window.columns)]
        return (self.batch, self.chunks, *sizes, self.cpu.lanes)

    def _tiles(self, neighbour: Neighbour | None) -> list[Tile]:
        if neighbour is None:
            return [Tile(0, 0, 0)]
        c = neighbour.contraction
        found = tiles(self.cpu, c.product, c.window.columns.outputs, c.vectors, overlap=False)
        return [Tile(t.cycles * c.steps, t.pixels, t.vectors) for t in found]

    def _scratch_bytes(self, vectors: int) -> int:
        total, columns = 0, self.window.columns
        if self.before:
            c, slab = self.before.contraction, self.chunks if self.after else vectors
            total += slab * self._ring_rows * columns.size * self.cpu.lanes * 4
            total += c.window.rows.span() * c.window.columns.span(columns.size) * c.pixel_bytes
        return total + (columns.outputs * self.after.contraction.pixel_bytes if self.after else 0)

    def schedules(self) -> list[Schedule]:
        columns = self.window.columns
        room = min(self.cpu.registers - min(columns.taps, 7) - 2, MOST_PIXELS)
        widths = sorted(
            {ceil_div(columns.outputs, ceil_div(columns.outputs, n)) for n in range(1, room + 1)}
        )
        widths.sort(key=lambda width: (ceil_div(columns.outputs, width), columns.outputs % width))
        before = [
            t
            for t in self._tiles(self.before)
            if self._scratch_bytes(t.vectors) <= self.cpu.stack_bytes
        ]
        found = [
            (
                first.cycles + last.cycles,
                rank,
                Schedule(first.pixels, first.vectors, 0, 0, width, last.pixels, last.vectors),
            )
            for first in before[: 2 * _TILES_TRIED]
            for last in self._tiles(self.after)[:_TILES_TRIED]
            for rank, width in enumerate(widths[:_TILES_TRIED])
        ]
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
        with code.threads(self.is_parallel) as tasks:
            ring = _Ring(self, self.before, arguments, schedule, slab) if self.before else None
            line = self.after.contraction.staging(code, 1, columns.outputs) if self.after else None
            for image, number, y in tasks.over(self.batch, slabs, self.window.rows.outputs):
                if ring:
                    ring.fill(image, number, y)
                for local in code.loop(least(slab, self.chunks - number * slab)):
                    chunk = code.hold(number * slab + local)
                    read = ring.reader(local) if ring else self._reader(arguments, image, chunk)
                    for x, total in self._row(arguments, read, chunk, y, schedule.width):
                        place = Place(shape, (image, chunk, y, x, 0), lanes)
                        if line and self.after:
                            value = arguments.value(self.epilogue, place, total)
                            encoded = self.after.contraction.product.encode(value)
                            code.store(line.array, line.locate(0, chunk, 0, x, 0), encoded)
                        else:
                            arguments.finish(self.epilogue, place, total)
                if line and self.after:
                    self._project(arguments, self.after, line, (image, y), schedule)

    def _reader(self, arguments: Arguments, image: Index, chunk: Index) -> Reader:
        def read(y: Index, x: Index) -> Value:
            place = Place(self._shape(result=False), (image, chunk, y, x, 0), self.cpu.lanes)
            return convert(arguments.value(self.data, place), "float32")

        return read

    def _row(
        self, arguments: Arguments, read: Reader, chunk: Index, y: Index, width: int
    ) -> Iterator[tuple[Index, Value]]:
        code, lanes, rows, columns = (
            arguments.code,
            self.cpu.lanes,
            self.window.rows,
            self.window.columns,
        )
        lowest = literal(float(np.finfo("float32").min), "float32", lanes)
        for x, pixels, taps in columns.tiles(code, width):
            sums = Sums(code, "float32", lanes, pixels, 1)
            sums.start((lambda _: lowest) if self.operation == "max_pool" else None)
            # Each input is loaded once, and serves every tap that falls on it.
            served: dict[int, list[tuple[int, int]]] = {}
            for j, live in enumerate(taps):
                for pixel in live:
                    served.setdefault(columns.source(pixel, j), []).append((pixel, j))
            for i in rows.live_taps(code, y):
                source_row = code.hold(rows.source(y, i))
                weights = self._weights(arguments, chunk * rows.taps + i)
                for offset in sorted(served):
                    value = code.hold(read(source_row, x * columns.stride + offset))
                    for pixel, j in served[offset]:
                        total = sums.registers.load(pixel)
                        if self.operation == "max_pool":
                            total = tir.Max(total, value)
                        else:
                            total = tir.Add(tir.Mul(value, weights[j]) if weights else value, total)
                        code.store(sums.registers, pixel, total)
            for pixel, _, total in sums.drain(self.epilogue.cost):
                if self.counted:
                    count = _counted(rows, self.counted[0], y) * _counted(
                        columns, self.counted[1], x + pixel
                    )
                    total = total * splat(
                        1 / convert(as_expr(greatest(count, 1)), "float32"), lanes
                    )
                yield x + pixel, total

    def _weights(self, arguments: Arguments, row: Index) -> list[Value]:
        if self.operation != "depthwise":
            return []
        array = arguments.packed[self.before.contraction.arrays if self.before else 0]
        taps, lanes = self.window.columns.taps, self.cpu.lanes
        return [
            arguments.code.hold(array.load((row * taps + j) * lanes, lanes)) for j in range(taps)
        ]

    def _project(
        self,
        arguments: Arguments,
        after: Neighbour,
        line: Source,
        row: tuple[Index, Index],
        schedule: Schedule,
    ) -> None:
        code, c, (image, y) = arguments.code, after.contraction, row
        packed, shape = arguments.packed[-c.arrays :], c.output_shape(self.batch)
        for first, vectors in code.pieces(c.vectors, schedule.vectors_after):
            tile = (schedule.pixels_after, vectors)
            for vector, x, total in c.row(
                code, line, c.window, packed, (0, first, 0), tile, after.formula.cost
            ):
                arguments.finish(
                    after.formula, Place(shape, (image, vector, y, x, 0), c.lanes), total
                )


def _counted(axis: Axis, counted: range, output: Index) -> Index:
    if not axis.is_padded:
        return axis.taps
    start = axis.source(output)
    return least(start + axis.taps, counted.stop) - greatest(start, counted.start)


class _Ring:
    """The last few rows of the convolution before, for one slab of channels."""

    def __init__(
        self,
        kernel: Sliding,
        before: Neighbour,
        arguments: Arguments,
        schedule: Schedule,
        slab: int,
    ) -> None:
        self.kernel, self.before, self.arguments, self.schedule, self.slab = (
            kernel,
            before,
            arguments,
            schedule,
            slab,
        )
        code, c = arguments.code, before.contraction
        shape = (slab, kernel._ring_rows, kernel.window.columns.size, c.lanes)
        self.rows = Source.scratch(code, "float32", shape)
        self.held, self.next_row = code.variable(-1), code.variable(0)
        self.staged = not c.reads_in_place(before.formula, kernel.batch)
        if self.staged:
            self.window = Window(
                c.window.rows.staged(1), c.window.columns.staged(c.window.columns.outputs)
            )
            self.source = c.staging(code, self.window.rows.size, self.window.columns.size)
        else:
            self.window, self.source = c.window, c.in_place(arguments, before.formula, kernel.batch)

    def _locate(self, local: Index, y: Index, x: Index) -> Index:
        return self.rows.locate(local, tir.truncmod(as_expr(y), self.rows.shape[1]), x, 0)

    def reader(self, local: Index) -> Reader:
        return lambda y, x: self.rows.array.load(self._locate(local, y, x), self.rows.shape[-1])

    def fill(self, image: Index, number: Index, y: Index) -> None:
        """Compute those rows under output row `y` that the ring does not hold yet."""
        arguments, kernel, c = self.arguments, self.kernel, self.before.contraction
        code, rows, vectors = arguments.code, kernel.window.rows, self.schedule.vectors
        with code.when(self.held.load(0) != as_expr(image * kernel.chunks + number)):
            code.store(self.held, 0, image * kernel.chunks + number)
            code.store(self.next_row, 0, 0)
        start = code.hold(greatest(rows.source(y), self.next_row.load(0)))
        stop = code.hold(least(rows.source(y) + rows.span(), rows.size))
        code.store(self.next_row, 0, greatest(stop, 0))
        for row in code.loop(stop, start):
            if self.staged:
                c.stage_rows(arguments, self.before.formula, kernel.batch, image, row, self.source)
            whole = self.slab == c.vectors
            for first, count in (
                code.pieces(c.vectors, vectors) if whole else code.piece(number, c.vectors, vectors)
            ):
                self._prefetch(code, arguments.packed[0], first + count, count, row)
                at = (0, first, 0) if self.staged else (image, first, row)
                tile = (self.schedule.pixels, count)
                for vector, x, total in c.row(
                    code, self.source, self.window, arguments.packed, at, tile, kernel.data.cost
                ):
                    place = Place(c.output_shape(kernel.batch), (image, vector, row, x, 0), c.lanes)
                    value = convert(arguments.value(kernel.data, place, total), "float32")
                    code.store(
                        self.rows.array, self._locate(vector - number * self.slab, row, x), value
                    )

    def _prefetch(
        self, code: Code, weights: Array, following: Index, vectors: int, row: Index
    ) -> None:
        """With each row, fetch a share of the next slab's weights."""
        c = self.before.contraction
        if self.slab == c.vectors:
            return
        line = 64 // np.dtype(c.product.weight).itemsize
        share = ceil_div(c.panel_start(vectors), line * c.window.rows.outputs)
        for number in code.loop(share):
            code.prefetch(weights, c.panel_start(following) + (row * share + number) * line)
