"""Matrix products: dense layers, batch_matmul, and pointwise convolutions on packed data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_ext.kernels.emit.code import Array, Index, ceil_div, least, resized
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.view import Place, View
from tvm_ext.kernels.kernel import Arguments, Kernel, Schedule, imbalance
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.tile import Sums, tiles
from tvm_ext.kernels.loops.traffic import band_sizes, memory_cycles

_L1_SET_BYTES, _L1_WAYS = 4096, 8


@dataclass(frozen=True)
class Matmul(Kernel):
    """The contraction's window is one row, with a column for each row of the product."""

    batch: int
    contraction: Contraction
    data: Formula
    epilogue: Formula
    units: int | None = None  # the result is (batch, rows, units); None if it is packed
    right: Formula | None = None  # the other factor as (batch, depth, units), unless constant

    @property
    def kind(self) -> str:
        return "pointwise" if self.units is None else "matmul" if self.right else "dense"

    @property
    def rows(self) -> int:
        return self.contraction.window.pixels

    @property
    def cycles(self) -> float:
        return self.batch * max(self.contraction.cycles, self.contraction.weight_bytes / 16)

    def schedules(self) -> list[Schedule]:
        c, cpu = self.contraction, self.cpu
        staged = not c.reads_in_place(self.data, self.batch)
        row_stride = 0 if staged else self.data.loads[0][1].stride(c.input_shape(self.batch), 3)
        rows_collide = bool(row_stride) and 4 * (row_stride or 0) % _L1_SET_BYTES == 0
        elements = self.batch * self.rows * (self.units or c.vectors * c.lanes)
        has_residual = any(view == View.whole(elements) for _, view in self.epilogue.loads)
        found = []
        for tile in tiles(cpu, c.product, self.rows, c.vectors, c.steps, overlap=True):
            count, panels = ceil_div(self.rows, tile.pixels), ceil_div(c.vectors, tile.vectors)
            panel_bytes = c.weight_bytes * tile.vectors // c.vectors
            for band in band_sizes(count):
                rows = min(band * tile.pixels, self.rows)
                band_bytes, bands = rows * c.pixel_bytes, ceil_div(count, band)
                if staged * band_bytes + bool(self.right) * panel_bytes > cpu.stack_bytes:
                    continue
                cycles = tile.cycles * bands * band / count
                cycles *= 1.5 if rows_collide and tile.pixels >= _L1_WAYS else 1
                cycles += memory_cycles(cpu, band_bytes, bands, c.weight_bytes, panels, cycles)
                cycles += bands * c.weight_bytes / 4 if self.right else 0
                cycles *= imbalance(self.batch * bands * panels) if self.is_parallel else 1
                schedule = Schedule(tile.pixels, tile.vectors, rows)
                # Overwriting a residual spares a tensor's worth of cache and of the arena.
                cycles *= 1.05 if has_residual and not self.overwritable(schedule) else 1
                found.append((cycles, schedule))
        return [schedule for _, schedule in sorted(found)]

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        return [] if self.right else self.contraction.pack(weights[0], schedule.vectors)

    def overwritable(self, schedule: Schedule) -> Formula | None:
        repeats_rows = self.rows % schedule.band or schedule.band % schedule.pixels
        return None if repeats_rows else self.epilogue

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, c, band, pixels = arguments.code, self.contraction, schedule.band, schedule.pixels
        staged = not c.reads_in_place(self.data, self.batch)
        bands, panels = ceil_div(self.rows, band), ceil_div(c.vectors, schedule.vectors)
        with code.threads(self.is_parallel) as tasks:
            if staged:
                source, held = c.staging(code, 1, band), code.variable(-1)
            else:
                source = c.in_place(arguments, self.data, self.batch)
            if self.right:
                weights = code.scratch("float32", c.panel_start(schedule.vectors))
            else:
                weights = arguments.packed[0]
            for image, number, panel in tasks.over(self.batch, bands, panels):
                # The last band and the last tile step back, so that one size of each serves.
                top = code.hold(least(number * band, self.rows - band))
                if staged:
                    with code.when_new(held, image * bands + number):
                        for chunk in code.loop(c.chunks):
                            start, offset = (image, chunk, 0, top), source.locate(0, chunk, 0, 0, 0)
                            c.stage_pixels(
                                arguments, self.data, self.batch, start, band, source.array, offset
                            )
                for first, vectors, last_lanes in self._panel(arguments, panel, schedule.vectors):
                    count, offset, ahead = ceil_div(band, pixels), 0, None
                    if self.right:
                        self._pack_right(
                            arguments, self.right, weights, image, (first, vectors, last_lanes)
                        )
                    else:
                        offset = c.panel_start(first)
                        end = c.panel_start(first + vectors)
                        ahead = (
                            c.lookahead(code, weights, end, vectors, count) if panels > 1 else None
                        )
                    for tile in code.loop(count):
                        row = code.hold(least(tile * pixels, band - pixels))
                        start = (0, 0, 0, row) if staged else (image, 0, 0, top + row)
                        sums = c.start(code, arguments.packed, first, pixels, vectors)
                        c.add_channels(sums, source, start, weights, offset, lookahead=ahead)
                        self._finish(arguments, sums, (image, top + row, first), last_lanes)

    def _panel(
        self, arguments: Arguments, number: Index, vectors: int
    ) -> Iterator[tuple[Index, int, int]]:
        """(first vector, vectors, lanes of the last one that exist) in a branch for each shape."""
        lanes = self.contraction.lanes
        units = self.units or self.contraction.vectors * lanes
        for _, count in arguments.code.piece(number, units, vectors * lanes):
            yield number * vectors, ceil_div(count, lanes), (count - 1) % lanes + 1

    def _pack_right(
        self,
        arguments: Arguments,
        right: Formula,
        weights: Array,
        image: Index,
        panel: tuple[Index, int, int],
    ) -> None:
        code, c, (first, vectors, last_lanes) = arguments.code, self.contraction, panel
        shape = (self.batch, c.channels, self.units or 0)
        for channel in code.loop(c.channels):
            for unit, lanes in code.pieces((vectors - 1) * c.lanes + last_lanes, c.lanes):
                place = Place(shape, (image, channel, first * c.lanes + unit), lanes)
                value = resized(arguments.value(right, place), c.lanes)
                code.store(weights, channel * vectors * c.lanes + unit, value)

    def _finish(
        self, arguments: Arguments, sums: Sums, start: tuple[Index, Index, Index], last_lanes: int
    ) -> None:
        c, (image, row, first) = self.contraction, start
        whole = sums.vectors - (last_lanes < c.lanes)
        for vectors, lanes in ((range(whole), c.lanes), (range(whole, sums.vectors), last_lanes)):
            for pixel, vector, total in sums.drain(self.epilogue.cost, vectors) if vectors else ():
                if self.units is None:
                    shape = (self.batch, c.vectors, self.rows, c.lanes)
                    place = Place(shape, (image, first + vector, row + pixel, 0), lanes)
                else:
                    position = (image, row + pixel, (first + vector) * c.lanes)
                    place = Place((self.batch, self.rows, self.units), position, lanes)
                arguments.finish(self.epilogue, place, resized(total, lanes))
