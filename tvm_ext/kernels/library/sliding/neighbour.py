"""A convolution that is fused with a sliding window, and the forms that one before it may take."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, ceil_div
from tvm_ext.kernels.emit.vectors import Value
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.library.matmul import Matmul
from tvm_ext.kernels.loops import winograd
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.form import Form, RowMaker
from tvm_ext.kernels.loops.panel import Panel
from tvm_ext.kernels.loops.rows import Rows
from tvm_ext.kernels.loops.tile import Tile, tiles


@dataclass(frozen=True)
class Neighbour:
    contraction: Contraction
    formula: Formula  # on its far side
    heights: tuple[int, ...] = ()  # that `winograd.Rowwise` may have
    product: Matmul | None = None  # if it is one that takes a whole image at once, in pairs

    def workload(self) -> dict[str, Any]:
        return {**self.contraction.workload(), "fused": self.formula.operators}

    def form(self, schedule: Schedule) -> Form:
        if self.product:
            rows = self.contraction.window.rows.outputs
            return _WholeImage(self.product.contraction, rows, product=self.product)
        return winograd.form_of(self.contraction, schedule)

    def tiles(self, cpu: Cpu) -> list[Tile]:
        """With the cycles of one row."""
        c = self.contraction
        return tiles(cpu, c.product, c.window.columns.outputs, c.vectors, c.steps, overlap=False)

    def options(self, cpu: Cpu, *, in_slabs: bool) -> Iterator[tuple[float, Schedule]]:
        """With the cycles of a whole image."""
        c = self.contraction
        if self.product:
            options = self.product.options()
            yield from (x for x in options if x[1].paired and x[1].band == self.product.rows)
            return
        for tile in self.tiles(cpu):
            yield tile.cycles * c.window.rows.outputs, Schedule(tile.pixels, tile.vectors)
        for form in (winograd.Rowwise(c, height) for height in self.heights):
            for tile in form.tiles(cpu):
                stagings = ceil_div(c.vectors, tile.vectors) if in_slabs else 1
                cycles = tile.cycles + stagings * form.staging_cycles
                yield cycles, Schedule(tile.pixels, tile.vectors, rows=form.height)


@dataclass(frozen=True)
class _WholeImage(Form):
    """It makes all rows as one, which a ring that holds them all may take."""

    product: Matmul = field(kw_only=True)

    @property
    def arrays(self) -> int:
        return self.contraction.arrays + 1

    def pack(self, weights: np.ndarray, schedule: Schedule) -> list[np.ndarray]:
        return self.product.pack([weights], schedule)

    def size_bytes(self, schedule: Schedule, groups: int = 1) -> int:
        panel_bytes = 4 * self.contraction.panel_start(schedule.vectors)
        return (
            self.product.cpu.stack_bytes - self.product.band_room_bytes(schedule) + 2 * panel_bytes
        )

    def maker(
        self, arguments: Arguments, data: Formula, schedule: Schedule, groups: int = 1
    ) -> RowMaker:
        own = replace(arguments, packed=arguments.packed[: self.arrays])
        return _ByTiles(own, self.product, schedule)


class _ByTiles:
    def __init__(self, arguments: Arguments, product: Matmul, schedule: Schedule) -> None:
        self.code, self.factors = arguments.code, product.factors(arguments, schedule)
        self.pixels, self.held = (
            Rows(product.rows, product.rows, schedule.pixels),
            self.code.variable(-1),
        )

    def stage_rows(self, image: Index, first: Index) -> None:
        with self.code.when_new(self.held, image):
            self.factors.stage(image, 0, self.pixels.count)

    def rows(
        self, image: Index, first: Index, top: Index, row: Index, tile: tuple[int, int],
        ending: Ending, panel: Panel | None = None,
    ) -> Iterator[tuple[Index, Index, Index, Value]]:  # fmt: skip
        band, lanes = self.pixels.locate(self.code, 0), ending.shape[-1]
        multiply = self.factors.panel(
            image, first, tile[1] * lanes, ending, self.pixels.tile_count(band)
        )
        for start, count in self.pixels.tiles(self.code, band):
            for pixel, vector, total in ending.drain(multiply(0, start, count)):
                yield first + vector, 0, start + pixel, total
