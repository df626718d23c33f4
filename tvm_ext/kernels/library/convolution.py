"""Dense and grouped convolution on packed data, directly or by Winograd's algorithm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tvm_ext.ir.graph import Node
from tvm_ext.ir.sizes import most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, ceil_div, digits_of, least, quotient
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.kernel import Schedule, imbalance
from tvm_ext.kernels.library.chain import Chainable, Footing, MakeRows, Read, reads_of
from tvm_ext.kernels.loops import winograd
from tvm_ext.kernels.loops.contraction import ContractionKernel
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.form import Span, under
from tvm_ext.kernels.loops.panel import Panel
from tvm_ext.kernels.loops.tile import Tile, tiles
from tvm_ext.kernels.loops.traffic import band_sizes, memory_cycles
from tvm_ext.kernels.select.anchors import Contracting
from tvm_ext.kernels.select.matcher import Draft, Fused, Matcher, Proposal

_TILES_TRIED = 6


@dataclass(frozen=True)
class Convolution(ContractionKernel, Chainable):
    plan: winograd.Plan
    computed: Formula | None = None  # the packed weights, unless they are constant
    block: int = 0  # of their input channels
    heights: tuple[int, ...] = ()  # that `winograd.Rowwise` may have

    @property
    def kind(self) -> str:
        return "conv2d"

    @property
    def cycles(self) -> float:
        return most(self.contraction.batch) * self.contraction.cycles

    def schedules(self) -> list[Schedule]:
        options = self._direct() + winograd.options(self.cpu, self.plan)
        options += [option for height in self.heights for option in self._rowwise(height)]
        return [schedule for _, schedule in sorted(options)]

    def _rowwise(self, height: int) -> Iterator[tuple[float, Schedule]]:
        c, cpu, form = self.contraction, self.cpu, winograd.Rowwise(self.contraction, height)
        for tile in list(filter(self._keeps_groups, form.tiles(cpu)))[:_TILES_TRIED]:
            for band in band_sizes(form.groups):
                schedule = Schedule(tile.pixels, tile.vectors, band * height, rows=height)
                if form.size_bytes(schedule, band) > cpu.stack_bytes:
                    continue
                bands, panels = ceil_div(form.groups, band), ceil_div(c.vectors, tile.vectors)
                band_bytes, weight_bytes = band * form.group_bytes, form.stored.weight_bytes
                cycles = tile.cycles + form.staging_cycles * bands * band / form.groups
                cycles += memory_cycles(cpu, band_bytes, bands, weight_bytes, panels, cycles)
                cycles *= imbalance(c.batch * bands * panels) if self.is_parallel else 1
                yield cycles, schedule

    def _keeps_groups(self, tile: Tile) -> bool:
        c = self.contraction
        return c.groups == 1 or c.vectors // c.groups % tile.vectors == 0

    def _direct(self) -> list[tuple[float, Schedule]]:
        c, cpu = self.contraction, self.cpu
        rows, columns = c.window
        found = []
        for tile in tiles(cpu, c.product, columns.outputs, c.vectors, c.steps, overlap=False):
            if not self._keeps_groups(tile):
                continue
            for band in band_sizes(rows.outputs):
                band_bytes = rows.span(band) * columns.span(columns.outputs) * c.pixel_bytes
                panel_bytes = 4 * c.panel_start(tile.vectors) if self.computed else 0
                if (room_bytes := self._room_bytes(band)) < panel_bytes:
                    continue
                bands, panels = ceil_div(rows.outputs, band), ceil_div(c.vectors, tile.vectors)
                count = band * ceil_div(columns.outputs, tile.pixels)
                cycles = tile.cycles * rows.outputs
                cycles += bands * c.widening(tile.vectors, count, room_bytes)[0]
                cycles += bands * c.weight_bytes / 32 if self.computed else 0
                cycles += memory_cycles(cpu, band_bytes, bands, c.weight_bytes, panels, cycles)
                cycles *= imbalance(c.batch * bands * panels) if self.is_parallel else 1
                found.append((cycles, Schedule(tile.pixels, tile.vectors, band)))
        return found

    def _room_bytes(self, band: int) -> int:
        """What the staged input leaves of the stack."""
        c, (rows, columns) = self.contraction, self.contraction.window
        band_bytes = rows.span(band) * columns.span(columns.outputs) * c.pixel_bytes
        return self.cpu.stack_bytes - band_bytes * self.is_staged

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        if self.computed:
            return []
        if schedule.winograd:
            return winograd.pack(self.plan, weights[0], schedule)
        return winograd.form_of(self.contraction, schedule).pack(weights[0], schedule)

    def overwritable(self, schedule: Schedule) -> Formula | None:
        return self.epilogue

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        if schedule.winograd:
            winograd.Loops(self, self.plan, arguments, schedule).emit()
            return
        form = winograd.form_of(self.contraction, schedule)
        rows, columns = self.contraction.window
        code, c, band, packed = arguments.code, form.stored, schedule.band, arguments.packed
        bands, panels = ceil_div(rows.outputs, band), ceil_div(c.vectors, schedule.vectors)
        maker = form.maker(arguments, self.data, schedule, band // form.height)
        ending, held = self._ending(arguments), code.variable(-1)
        count = band // form.height * ceil_div(columns.outputs, schedule.pixels)
        room = c.room(code, schedule.vectors, count, self._room_bytes(band))
        if self.computed:
            room = code.scratch("float32", c.panel_start(schedule.vectors))
        for image, number, panel in code.tasks(c.batch, bands, panels):
            top = number * band
            if self.is_staged or schedule.rows:
                with code.when_new(held, image * bands + number):
                    maker.stage_rows(image, top)
            for first, vectors in code.piece(panel, c.vectors, schedule.vectors):
                tile, end = (schedule.pixels, vectors), c.panel_start(first + vectors)
                if self.computed and room:
                    weights = self._copy_panel(arguments, room, first, vectors)
                else:
                    ahead = (
                        c.lookahead(code, packed[0], end, vectors, count) if panels > 1 else None
                    )
                    weights = c.panel(packed, first, ahead)
                    weights = weights.widened(code, room, c.steps, vectors) if room else weights
                height = least(band, rows.outputs - top)
                for row in code.loop(quotient(height + (form.height - 1), form.height)):
                    for *at, total in maker.rows(image, first, top, row, tile, ending, weights):
                        ending.finish((image, *at, 0), total)

    def _ending(self, arguments: Arguments) -> Ending:
        c = self.contraction
        return Ending(arguments, self.epilogue, c.output_shape, c.product.total)

    def footing(self, schedule: Schedule) -> Footing | None:
        rows = self.contraction.window.rows
        copies_again = self.is_staged and not schedule.rows and rows.span() > rows.stride
        if schedule.winograd or self.computed or self.contraction.narrow or copies_again:
            return None
        form = winograd.form_of(self.contraction, schedule)
        sizes = form.size_bytes(schedule), form.stored.weight_bytes
        return Footing(self.contraction.output_shape, form.height, form.arrays, *sizes)

    def reads(self, schedule: Schedule, rows: Span) -> list[Read]:
        c = self.contraction
        inputs = reads_of(self.data, c.input_shape, under(c.window.rows, rows))
        return inputs + reads_of(self.epilogue, c.output_shape, rows)

    def by_rows(self, arguments: Arguments, schedule: Schedule) -> MakeRows:
        maker = winograd.form_of(self.contraction, schedule).maker(arguments, self.data, schedule)
        ending = self._ending(arguments)

        def make(image: Index, top: Index) -> None:
            maker.stage_rows(image, top)
            for first, vectors in arguments.code.pieces(self.contraction.vectors, schedule.vectors):
                for *at, total in maker.rows(
                    image, first, top, 0, (schedule.pixels, vectors), ending
                ):
                    ending.finish((image, *at, 0), total)

        return make

    def _copy_panel(self, arguments: Arguments, room: Array, first: Index, vectors: int) -> Panel:
        code, c = arguments.code, self.contraction
        assert self.computed
        shape = (c.vectors, c.depth // self.block, c.window.taps, self.block, c.lanes)
        for tap in code.loop(c.window.taps):
            for channel in code.loop(c.depth):
                chunk, inner = digits_of(channel, (shape[1], self.block))
                for vector in code.loop(vectors):
                    place = Place(shape, (first + vector, chunk, tap, inner, 0), c.lanes)
                    at = ((tap * c.depth + channel) * vectors + vector) * c.lanes
                    code.store(room, at, arguments.value(self.computed, place))
        return c.panel([room], 0)


class ConvolutionMatcher(Matcher):
    def proposals(self, node: Node) -> Iterator[Proposal]:
        group = self.groups.by_exit.get(node)
        if isinstance(group, Contracting) and not group.is_plain_product:
            yield partial(self._fuse, group, plain=False)
            yield partial(self._fuse, group, plain=True)

    def _fuse(self, group: Contracting, *, plain: bool) -> Fused:
        draft = Draft(self.groups)
        data, epilogue = draft.cheap_input(group, plain=plain), draft.epilogue(group)
        c = draft.contraction(group, data)
        if group.weights is None:
            weights = draft.computed_weights(group), group.node.inputs[1].shape[-2]
            return draft.finish(
                Convolution(self.cpu, c, data, epilogue, winograd.Plan(c, ()), *weights)
            )
        plan = winograd.Plan.of(self.cpu, c, data, group.weights)
        kernel = Convolution(self.cpu, c, data, epilogue, plan, heights=winograd.heights_for(c))
        return draft.finish(kernel, group)
