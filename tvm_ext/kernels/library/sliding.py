"""Depthwise convolution and pooling, fused with the convolutions before and after them.

A task is one output row. The convolution before writes its rows into a ring on the stack just
before they are needed, and the pointwise one after reads each row while it is in cache, so the
wide tensors between them never exist.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.code import (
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
from tvm_ext.kernels.kernel import Arguments, Kernel, Schedule
from tvm_ext.kernels.loops.contraction import Source
from tvm_ext.kernels.loops.ring import Neighbour, Ring
from tvm_ext.kernels.loops.tile import MOST_PIXELS, Sums, Tile, even_sizes, tiles
from tvm_ext.kernels.loops.window import Axis, Window

Reader = Callable[[Index, Index], Value]  # the input vector at (row, column)
_TILES_TRIED = 4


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

    def _shape(self, *, result: bool) -> Shape:
        sizes = [a.outputs if result else a.size for a in (self.window.rows, self.window.columns)]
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
            ring = self.before and Ring(
                arguments,
                schedule,
                self.before,
                self.data,
                batch=self.batch,
                reader=self.window.rows,
                slab=slab,
            )
            line = self.after.contraction.staging(code, 1, columns.outputs) if self.after else None
            for image, number, y in tasks.over(self.batch, slabs, self.window.rows.outputs):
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
                            value = arguments.value(
                                self.epilogue, place, total, dtype=product.total
                            )
                            code.store(line.array, line.locate(*at), product.encode(value))
                        else:
                            arguments.finish(self.epilogue, place, total)
                if line and self.after:
                    self._project(arguments, self.after, line, (image, y), schedule)

    def _read(self, arguments: Arguments, image: Index, chunk: Index, y: Index, x: Index) -> Value:
        place = Place(self._shape(result=False), (image, chunk, y, x, 0), self.cpu.lanes)
        return arguments.value(self.data, place, dtype="float32")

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


def _row_cost(columns: Axis, width: int) -> float:
    """Narrow tiles wait for their sums; a short last one is a second copy of the code."""
    count = ceil_div(columns.outputs, width)
    return (count * 1.5 + max(columns.outputs, 6 * count)) * (
        1.08 if columns.outputs % width else 1
    )
