"""Matrix products: dense layers, batch_matmul, and pointwise convolutions on packed data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from tvm_ext.ir.graph import Node
from tvm_ext.ir.index_map import View
from tvm_ext.ir.sizes import is_free, most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import resized
from tvm_ext.kernels.isa.product import Product
from tvm_ext.kernels.kernel import Schedule, imbalance
from tvm_ext.kernels.loops import pairs
from tvm_ext.kernels.loops.contraction import Contraction, ContractionKernel
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.feed import Feed
from tvm_ext.kernels.loops.panel import Panel
from tvm_ext.kernels.loops.rows import Rows
from tvm_ext.kernels.loops.tile import Tile, tiles
from tvm_ext.kernels.loops.traffic import band_sizes, memory_cycles
from tvm_ext.kernels.select.anchors import Contracting
from tvm_ext.kernels.select.formulas import Declined
from tvm_ext.kernels.select.matcher import Draft, Fused, Matcher, Proposal

_L1_SET_BYTES, _L1_WAYS = 4096, 8
_MANY_ROWS = 480
_LARGE_IMAGE = 256  # pixels, from which the kernels around give each thread a band of rows
_CROSSING_CYCLES = 1  # for a vector, if threads share an image by channels instead
Multiply = Callable[[Index, Index, int], Sums]  # from a band's top, a row within it, and a height


class Factors(Protocol):
    """Where a product's tiles get their two factors from."""

    def stage(self, image: Index, top: Index, rows: Index) -> None:
        """Copy a band of the left factor to the stack."""

    def panel(
        self, image: Index, first: Index, units: int, ending: Ending, tiles: Index
    ) -> Multiply:
        """Make this many units of the right factor ready, from vector `first` on, for `tiles`."""


@dataclass(frozen=True)
class Matmul(ContractionKernel):
    """The contraction's window is one row, with a column for each row of the product."""

    units: int | None = None  # the result is (batch, rows, units); None if it is packed
    right: Formula | None = None  # the other factor as (batch, depth, units), unless constant
    paired: Product | None = None  # the step of `loops/pairs.py`, if that may be used

    @property
    def kind(self) -> str:
        return "pointwise" if self.units is None else "matmul" if self.right else "dense"

    @cached_property
    def rows(self) -> int:
        return self.contraction.window.pixels

    @cached_property
    def modelled_rows(self) -> int:
        """Free rows get the tile of a long product, and so one packing whatever their bound."""
        return _MANY_ROWS if is_free(self.rows) else self.rows

    @property
    def columns(self) -> int:
        return self.units or self.contraction.vectors * self.contraction.lanes

    @property
    def cycles(self) -> float:
        c = self.contraction
        return most(c.batch) * max(c.cycles, self.weight_bytes / 16)

    @property
    def weight_bytes(self) -> int:
        return self.contraction.weight_bytes

    def band_room_bytes(self, schedule: Schedule) -> int:
        if schedule.paired:
            return self.cpu.stack_bytes - pairs.size_bytes(self.contraction, schedule.band)
        return self.room_bytes(schedule.band)

    def room_bytes(self, rows: int) -> int:
        """What a band of this many rows leaves of the stack."""
        return self.cpu.stack_bytes - self.is_staged * rows * self.contraction.pixel_bytes

    def tiles(self) -> list[Tile]:
        c = self.contraction
        return tiles(self.cpu, c.product, self.modelled_rows, c.vectors, c.steps, overlap=True)

    def factors(self, arguments: Arguments, schedule: Schedule) -> "Factors":
        return _Factors(self, arguments, schedule)

    @property
    def in_pairs(self) -> Contraction:
        assert self.paired
        return replace(self.contraction, product=self.paired)

    def schedules(self) -> list[Schedule]:
        return [schedule for _, schedule in self.options()]

    def options(self) -> list[tuple[float, Schedule]]:
        """With their modelled cycles, best first."""
        found = [option for tile in self.tiles() for option in self._banded(tile, paired=False)]
        if self.paired and self.modelled_rows >= pairs.staged_together(self.contraction):
            c = self.in_pairs
            for tile in tiles(
                self.cpu, c.product, self.modelled_rows, c.vectors, c.steps, overlap=True
            ):
                found += self._banded(tile, paired=True)
        return sorted(found)

    def _banded(self, tile: Tile, *, paired: bool) -> Iterator[tuple[float, Schedule]]:
        """The tile's schedules that fit, with their modelled cycles."""
        c, cpu = self.contraction, self.cpu
        count, panels = ceil_div(self.modelled_rows, tile.pixels), ceil_div(c.vectors, tile.vectors)
        for band in band_sizes(count):
            rows = band * tile.pixels
            rows = rows if is_free(self.rows) else min(rows, self.rows)
            band_bytes, bands = rows * c.pixel_bytes, ceil_div(count, band)
            schedule = Schedule(tile.pixels, tile.vectors, rows, paired=int(paired))
            room_bytes = self.band_room_bytes(schedule)
            if bool(self.right) * 4 * c.panel_start(tile.vectors) > room_bytes:
                continue
            cycles = tile.cycles * bands * band / count
            if paired:
                # Two threads that share a band both stage it.
                stagings = bands + 0.5 * self.is_parallel * (most(c.batch) * bands % 2)
                cycles += stagings * max(rows, pairs.staged_together(c)) * pairs.row_cycles(cpu, c)
                cycles += bands * pairs.band_cycles(c)
            else:
                cycles *= 1.5 if self._rows_collide and tile.pixels >= _L1_WAYS else 1
            cycles += bands * c.widening(tile.vectors, band, room_bytes)[0]
            cycles += memory_cycles(cpu, band_bytes, bands, self.weight_bytes, panels, cycles)
            cycles += bands * c.weight_bytes / 4 if self.right else 0
            cycles *= imbalance(c.batch * bands * panels) if self.is_parallel else 1
            if self.is_parallel and self.units is None and most(c.batch) * bands == 1:
                cycles += rows * (c.chunks + c.vectors) * _CROSSING_CYCLES * (rows >= _LARGE_IMAGE)
            # Overwriting a residual spares a tensor's worth of cache and of the arena.
            cycles *= 1.05 if self._has_residual and not self.overwritable(schedule) else 1
            yield cycles, schedule

    @cached_property
    def _rows_collide(self) -> bool:
        if self.is_staged:
            return False
        stride = self.data.loads[0][1].stride(self.contraction.input_shape, 3)
        return bool(stride and 4 * stride % _L1_SET_BYTES == 0)

    @cached_property
    def _has_residual(self) -> bool:
        whole = View.whole(self.contraction.batch * self.rows * self.columns)
        return any(view == whole for _, view in self.epilogue.loads)

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        if self.right:
            return []
        if schedule.paired:
            return pairs.pack(self.in_pairs, weights[0], schedule.vectors)
        return self.contraction.pack(weights[0], schedule.vectors)

    def overwritable(self, schedule: Schedule) -> Formula | None:
        return (
            None if Rows(self.rows, schedule.band, schedule.pixels).repeats_some else self.epilogue
        )

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, c = arguments.code, self.contraction
        rows, panels = (
            Rows(self.rows, schedule.band, schedule.pixels),
            ceil_div(c.vectors, schedule.vectors),
        )
        factors, ending = self.factors(arguments, schedule), self._ending(arguments)
        held = code.variable(-1) if self.is_staged or schedule.paired else None
        for image, number, panel in code.tasks(c.batch, rows.bands, panels):
            band = rows.locate(code, number)
            if held:
                with code.when_new(held, image * rows.bands + number):
                    factors.stage(image, band.top, band.height)
            for unit, units in code.piece(panel, self.columns, schedule.vectors * c.lanes):
                first = unit // c.lanes if isinstance(unit, int) else panel * schedule.vectors
                multiply = factors.panel(image, first, units, ending, rows.tile_count(band))
                for row, pixels in rows.tiles(code, band):
                    sums = multiply(band.top, row, pixels)
                    self._finish(ending, sums, (image, band.top + row, first), units)

    def _ending(self, arguments: Arguments) -> Ending:
        c = self.contraction
        if self.units is not None:
            return Ending(arguments, self.epilogue, (c.batch, self.rows, self.units))
        shape = (c.batch, c.vectors, self.rows, c.lanes)
        return Ending(arguments, self.epilogue, shape, c.product.total)

    def _finish(
        self, ending: Ending, sums: Sums, start: tuple[Index, Index, Index], units: int
    ) -> None:
        lanes, (image, row, first) = self.contraction.lanes, start
        whole, rest = divmod(units, lanes)
        for pixel, vector, total in ending.drain(sums, range(whole)) if whole else ():
            if self.units is None:
                ending.finish((image, first + vector, row + pixel, 0), total)
            else:
                ending.finish((image, row + pixel, (first + vector) * lanes), total)
        last = range(whole, sums.vectors)
        for pixel, vector, total in sums.drain(self.epilogue.cost, last) if rest else ():
            ending.finish((image, row + pixel, (first + vector) * lanes), resized(total, rest))


class _Factors:
    def __init__(self, kernel: Matmul, arguments: Arguments, schedule: Schedule) -> None:
        code, c = arguments.code, kernel.contraction
        self.kernel, self.arguments, self.schedule = kernel, arguments, schedule
        self.feed = (
            pairs.Pairs(arguments, kernel.in_pairs, kernel.data, schedule.band)
            if schedule.paired
            else Feed(arguments, c, kernel.data, 1, schedule.band)
        )
        tiles = ceil_div(schedule.band, schedule.pixels)
        self.room = c.room(code, schedule.vectors, tiles, kernel.band_room_bytes(schedule))
        if kernel.right:
            self.room = code.scratch("float32", c.panel_start(schedule.vectors))

    def stage(self, image: Index, top: Index, rows: Index) -> None:
        if isinstance(self.feed, pairs.Pairs):
            self.feed.stage(image, top, rows)
            return
        code, chunks = self.arguments.code, self.kernel.contraction.chunks
        # Finding a free row may take a division, which its chunks then share.
        runs = [(0, rows)] if isinstance(rows, int) else ((row, 1) for row in code.loop(rows))
        for row, count in runs:
            for chunk in code.loop(chunks):
                offset = self.feed.source.locate(0, chunk, 0, row, 0)
                self.feed.stage_pixels((image, chunk, 0, top + row), count, offset)

    def panel(
        self, image: Index, first: Index, units: int, ending: Ending, tiles: Index
    ) -> Multiply:
        code, c, packed = self.arguments.code, self.kernel.contraction, self.arguments.packed
        vectors = ceil_div(units, c.lanes)
        weights = (
            self._right(image, first, units)
            if self.kernel.right
            else self._own(first, vectors, tiles)
        )

        def multiply(top: Index, row: Index, pixels: int) -> Sums:
            panel = weights
            # Of free rows, there may be only those of a lower tile, which gains nothing from this.
            if self.room and not self.kernel.right and pixels == self.schedule.pixels:
                with code.when(as_expr(row).equal(0)):
                    panel = weights.widened(code, self.room, c.steps, vectors)
            if isinstance(self.feed, pairs.Pairs):
                is_lower = pixels < self.schedule.pixels
                return self.feed.multiply(
                    panel, first, row, (pixels, vectors), ending, plainly=is_lower
                )
            start = (0, 0, 0, row) if self.feed.is_staged else (image, 0, 0, top + row)
            sums = c.start(code, packed, first, pixels, vectors, ending)
            c.add_channels(sums, self.feed.source, start, panel)
            return sums

        return multiply

    def _own(self, first: Index, vectors: int, tiles: Index) -> Panel:
        code, c, packed = self.arguments.code, self.kernel.contraction, self.arguments.packed
        end, ahead = c.panel_start(first + vectors), None
        if c.vectors > self.schedule.vectors:
            ahead = c.lookahead(code, packed[0], end, vectors, tiles)
        return c.panel(packed, first, ahead)

    def _right(self, image: Index, first: Index, units: int) -> Panel:
        code, c, right = self.arguments.code, self.kernel.contraction, self.kernel.right
        assert right and self.room
        shape, vectors = (c.batch, c.channels, self.kernel.columns), ceil_div(units, c.lanes)
        for channel in code.loop(c.channels):
            for unit, lanes in code.pieces(units, c.lanes):
                place = Place(shape, (image, channel, first * c.lanes + unit), lanes)
                value = resized(self.arguments.value(right, place), c.lanes)
                code.store(self.room, channel * vectors * c.lanes + unit, value)
        return c.panel([self.room], 0)


class MatmulMatcher(Matcher):
    def proposals(self, node: Node) -> Iterator[Proposal]:
        group = self.groups.by_exit.get(node)
        if isinstance(group, Contracting) and group.is_plain_product:
            yield partial(self._fuse, group, plain=False)
            yield partial(self._fuse, group, plain=True)

    def _fuse(self, group: Contracting, *, plain: bool) -> Fused:
        if group.matrices and is_free(group.matrices.depth, group.matrices.units):
            raise Declined("its depth or its columns are free")
        draft, right = Draft(self.groups), None
        data, epilogue = draft.input(group, plain=plain), draft.epilogue(group)
        if group.weights is None:
            right = draft.factor(group, 1, self.groups.prologue(group), depth_last=False)
        c, units = draft.contraction(group, data), group.matrices.units if group.matrices else None
        # A lookup reads a tied embedding from these panels, so they must hold it unscaled.
        is_tied = any(user.op == "take" for user in group.node.inputs[1].users)
        paired = None if right or is_tied else pairs.product_for(self.cpu, c)
        return draft.finish(Matmul(self.cpu, c, data, epilogue, units, right, paired), group)
