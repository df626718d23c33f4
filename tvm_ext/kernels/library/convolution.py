"""Dense and grouped convolution on packed data, directly or by Winograd's algorithm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_ext.kernels.emit.code import ceil_div, least
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.view import Place
from tvm_ext.kernels.kernel import Arguments, Kernel, Schedule, imbalance
from tvm_ext.kernels.loops import winograd
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.tile import tiles
from tvm_ext.kernels.loops.traffic import band_sizes, memory_cycles
from tvm_ext.kernels.loops.window import Window


@dataclass(frozen=True)
class Convolution(Kernel):
    batch: int
    contraction: Contraction
    data: Formula
    epilogue: Formula

    @property
    def kind(self) -> str:
        return "conv2d"

    @property
    def cycles(self) -> float:
        return self.batch * self.contraction.cycles

    def schedules(self) -> list[Schedule]:
        options = self._direct() + winograd.options(self.cpu, self.contraction)
        return [schedule for _, schedule in sorted(options)]

    def _direct(self) -> list[tuple[float, Schedule]]:
        c, cpu = self.contraction, self.cpu
        rows, columns = c.window.rows, c.window.columns
        staged = not c.reads_in_place(self.data, self.batch)
        found = []
        for tile in tiles(cpu, c.product, columns.outputs, c.vectors, c.steps, overlap=False):
            if c.groups > 1 and c.vectors // c.groups % tile.vectors:
                continue
            for band in band_sizes(rows.outputs):
                band_bytes = rows.span(band) * columns.span(columns.outputs) * c.pixel_bytes
                if staged and band_bytes > cpu.stack_bytes:
                    continue
                bands, panels = ceil_div(rows.outputs, band), ceil_div(c.vectors, tile.vectors)
                cycles = tile.cycles * rows.outputs
                cycles += memory_cycles(cpu, band_bytes, bands, c.weight_bytes, panels, cycles)
                cycles *= imbalance(self.batch * bands * panels) if self.is_parallel else 1
                found.append((cycles, Schedule(tile.pixels, tile.vectors, band)))
        return found

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        if schedule.winograd:
            return winograd.pack(self.contraction, weights[0], schedule)
        return self.contraction.pack(weights[0], schedule.vectors)

    def overwritable(self, schedule: Schedule) -> Formula | None:
        return None if schedule.winograd else self.epilogue

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, c, band = arguments.code, self.contraction, schedule.band
        if schedule.winograd:
            with code.threads(self.is_parallel) as tasks:
                winograd.Loops(arguments, schedule, c, self.batch, self.data, self.epilogue).emit(
                    tasks
                )
            return
        rows, columns = c.window.rows, c.window.columns
        staged, shape = not c.reads_in_place(self.data, self.batch), c.output_shape(self.batch)
        bands, panels = ceil_div(rows.outputs, band), ceil_div(c.vectors, schedule.vectors)
        with code.threads(self.is_parallel) as tasks:
            if staged:
                window = Window(rows.staged(band), columns.staged(columns.outputs))
                source, held = (
                    c.staging(code, window.rows.size, window.columns.size),
                    code.variable(-1),
                )
            else:
                window, source = c.window, c.in_place(arguments, self.data, self.batch)
            for image, number, panel in tasks.over(self.batch, bands, panels):
                top = number * band
                if staged:
                    with code.when_new(held, image * bands + number):
                        c.stage_rows(arguments, self.data, self.batch, image, top, source)
                for first, vectors in code.piece(panel, c.vectors, schedule.vectors):
                    count = band * ceil_div(columns.outputs, schedule.pixels)
                    end = c.panel_start(first + vectors)
                    ahead = (
                        c.lookahead(code, arguments.packed[0], end, vectors, count)
                        if panels > 1
                        else None
                    )
                    for row in code.loop(least(band, rows.outputs - top)):
                        start = (0, first, row) if staged else (image, first, top + row)
                        tile, cost = (schedule.pixels, vectors), self.epilogue.cost
                        for vector, x, total in c.row(
                            code, source, window, arguments.packed, start, tile, cost, ahead
                        ):
                            place = Place(shape, (image, vector, top + row, x, 0), c.lanes)
                            arguments.finish(self.epilogue, place, total)
