"""The kernel: its schedules and its loops."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from tvm import tir

from tvm_ext.ir.index_map import Shape
from tvm_ext.ir.sizes import most
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, greatest, least
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, convert, joined, lanes_of, literal, splat
from tvm_ext.kernels.isa.depthwise import Depthwise, Row
from tvm_ext.kernels.kernel import Schedule, result_workload
from tvm_ext.kernels.library.chain import Chainable, Footing, MakeRows, Read, reads_of
from tvm_ext.kernels.library.sliding.neighbour import Neighbour
from tvm_ext.kernels.loops.contraction import Source
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.form import Span, in_groups, under
from tvm_ext.kernels.loops.ring import Ring
from tvm_ext.kernels.loops.tile import MOST_PIXELS, Tile, even_sizes
from tvm_ext.kernels.loops.window import (
    live_range,
    live_taps,
    row_tiles,
    window_workload,
)

Reader = Callable[[Index, Index, int], Value]  # some encoded pixels, from (row, column) on
_TILES_TRIED = 4
_TALL_ROWS = 16, 48  # without a ring, and with one, which computes the rows at a cut twice


@dataclass(frozen=True)
class Sliding(Chainable):
    """Sums are float32 unless `step` has integers. The matcher checks that either is exact."""

    operation: str  # "depthwise", "max_pool" or "avg_pool"
    batch: int
    chunks: int
    window: Window
    counted: tuple[range, range] | None  # the rows and columns that an average counts
    data: Formula  # of the result of `before`, if there is one
    epilogue: Formula
    before: Neighbour | None = None
    after: Neighbour | None = None
    step: Depthwise = field(default_factory=Depthwise)
    computed: int | None = None  # the operand with the depthwise weights, unless they are constant

    @property
    def kind(self) -> str:
        return "conv2d_" * bool(self.before) + self.operation + "_pointwise" * bool(self.after)

    @property
    def cycles(self) -> float:
        own = self.window.pixels * self.chunks * (self.window.taps / 2 + 2)
        fused = sum(n.contraction.cycles for n in (self.before, self.after) if n)
        return most(self.batch) * (own + fused)

    def workload(self) -> dict[str, Any]:
        own = {"batch": self.batch, "channels": self.chunks * self.cpu.lanes}
        stages = {"before": self.before, "after": self.after}
        fused = {name: stage.workload() for name, stage in stages.items() if stage}
        formulas = {"input": self.data.operators, **result_workload(self.epilogue)}
        return {**own, **window_workload(self.window), **fused, **formulas}

    def _shape(self, *, result: bool) -> Shape:
        sizes = [a.outputs if result else a.size for a in self.window]
        return (self.batch, self.chunks, *sizes, self.cpu.lanes)

    def _slab(self, schedule: Schedule) -> int:
        """The chunks that pass through the stages together."""
        return self.chunks if self.after else schedule.vectors or 1

    @property
    def _leading_arrays(self) -> int:
        return self.before.form(Schedule()).arrays if self.before else 0

    def _scratch_bytes(self, schedule: Schedule, slab: int) -> int:
        total = 0
        if self.before:
            form = self.before.form(schedule)
            total += Ring.size_bytes(form, schedule, self.window, self.step, slab)
        if self.after:
            total += self.window.columns.outputs * self.after.contraction.pixel_bytes
        return total

    def _leads(self) -> Iterator[tuple[float, Schedule]]:
        """The schedules of the convolution before that fit the stack, with their cycles."""
        options: Iterable[tuple[float, Schedule]] = [(0, Schedule())]
        if self.before:
            options = self.before.options(self.cpu, in_slabs=not self.after)
        for cycles, schedule in options:
            if self._scratch_bytes(schedule, self._slab(schedule)) <= self.cpu.stack_bytes:
                yield cycles, schedule

    def schedules(self) -> list[Schedule]:
        cpu, (rows, columns) = self.cpu, self.window
        room = min(self.step.most_pixels(cpu.registers, columns), MOST_PIXELS)
        widths = sorted(even_sizes(columns.outputs, room), key=partial(_row_cost, columns))
        leads = sorted(self._leads())
        direct = [lead for lead in leads if not lead[1].rows]
        lasts, found = self.after.tiles(cpu) if self.after else [Tile(0, 0, 0)], []
        for cycles, first in {*leads[:_TILES_TRIED], *direct[: 2 * _TILES_TRIED]}:
            for last in lasts[:_TILES_TRIED]:
                both = first.then(last.pixels, last.vectors)
                total = cycles + rows.outputs * last.cycles
                for rank, width in enumerate(widths[:_TILES_TRIED]):
                    found.append((total, rank, replace(both, width=width)))
        return [schedule for *_, schedule in sorted(found)]

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        """Weights come, and go, in the order of the stages. Depthwise ones are packed already."""
        left, packed = list(weights), []
        if self.before:
            packed += self.before.form(schedule).pack(left.pop(0), schedule)
        if self.operation == "depthwise" and self.computed is None:
            columns = self.window.columns
            packed += self.step.pack(left.pop(0).reshape(-1, columns.taps, self.cpu.lanes), columns)
        if self.after:
            packed += self.after.contraction.pack(left.pop(0), schedule.vectors_after)
        return packed

    def overwritable(self, schedule: Schedule) -> Formula | None:
        return self.after.formula if self.after else self.epilogue

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, rows, slab = arguments.code, self.window.rows, self._slab(schedule)
        slabs, make = ceil_div(self.chunks, slab), self._maker(arguments, schedule, slab)
        # The kernels around share a large image out by rows, so each half stays on its core.
        has_halves = rows.outputs % 2 == 0 and rows.outputs >= _TALL_ROWS[bool(self.before)]
        halves = 2 if has_halves and slabs > 1 and not schedule.paired else 1
        height = rows.outputs // halves
        for image, half, number, row in code.tasks(self.batch, halves, slabs, height):
            make(image, code.hold(half * height + row), number)

    def footing(self, schedule: Schedule) -> Footing | None:
        if schedule.paired or self.computed is not None:  # each row reads all of such weights
            return None
        shape = self.after.contraction.output_shape if self.after else self._shape(result=True)
        own = self.step.arrays * (self.operation == "depthwise")
        arrays = self._leading_arrays + own + (self.after.contraction.arrays if self.after else 0)
        weight_bytes = 4 * self.chunks * self.cpu.lanes * self.window.taps
        weight_bytes += self.before.form(schedule).stored.weight_bytes if self.before else 0
        weight_bytes += self.after.contraction.weight_bytes if self.after else 0
        return Footing(shape, 1, arrays, self._scratch_bytes(schedule, self.chunks), weight_bytes)

    def reads(self, schedule: Schedule, rows: Span) -> list[Read]:
        inputs = under(self.window.rows, rows)
        found = reads_of(self.epilogue, self._shape(result=True), rows)
        if self.after:
            found += reads_of(self.after.formula, self.after.contraction.output_shape, rows)
        if self.before:
            c = self.before.contraction
            inputs = in_groups(inputs, self.before.form(schedule).height)
            found += reads_of(self.before.formula, c.input_shape, under(c.window.rows, inputs))
        return found + reads_of(self.data, self._shape(result=False), inputs)

    def by_rows(self, arguments: Arguments, schedule: Schedule) -> MakeRows:
        make = self._maker(arguments, schedule, self.chunks)
        return lambda image, y: make(image, y, 0)

    def _maker(
        self, arguments: Arguments, schedule: Schedule, slab: int
    ) -> Callable[[Index, Index, Index], None]:
        """What writes the loops for an image, a row and the number of a slab."""
        code, step, columns = arguments.code, self.step, self.window.columns
        total = step.total if self.operation == "depthwise" else None
        ending = Ending(arguments, self.epilogue, self._shape(result=True), total)
        ring = self.before and Ring(
            arguments, schedule, self.before.form(schedule), self.before.formula, self.data,
            reader=self.window, step=step, slab=slab,
        )  # fmt: skip
        line = self.after.contraction.staging(code, 1, columns.outputs) if self.after else None

        def make(image: Index, y: Index, number: Index) -> None:
            if ring:
                ring.fill(image, number, y)
            for local in code.loop(least(slab, self.chunks - number * slab)):
                chunk = code.hold(number * slab + local)
                read: Reader = partial(self._read, arguments, image, chunk)
                read = partial(ring.load, local) if ring else read
                for x, sums in self._row(ending, read, chunk, y, schedule.width):
                    position = (image, chunk, y, x, 0)
                    if line and self.after:
                        product, at = self.after.contraction.product, (0, chunk, 0, x, 0)
                        kept = ending.value(position, sums, product.total)
                        code.store(line.array, line.locate(*at), product.encode(kept))
                    else:
                        ending.finish(position, sums)
            if line:
                self._project(arguments, schedule, line, image, y)

        return make

    def _read(
        self, arguments: Arguments, image: Index, chunk: Index, y: Index, x: Index, pixels: int
    ) -> Value:
        shape, position = self._shape(result=False), (image, chunk, y, x, 0)
        place = Place(shape, position, self.cpu.lanes, pixels=pixels)
        return self.step.encode(arguments.value(self.data, place, dtype=self.step.total))

    def _row(
        self, ending: Ending, read: Reader, chunk: Index, y: Index, width: int
    ) -> Iterator[tuple[Index, Value]]:
        arguments, lanes, (rows, columns) = ending.arguments, self.cpu.lanes, self.window
        code, first = arguments.code, chunk * rows.taps
        packed = arguments.packed[self._leading_arrays :]
        packed = packed if self.computed is None else [arguments.operands[self.computed]]
        lowest = -np.inf if self.step.total == "float32" else np.iinfo(self.step.total).min
        initial: Value | None = literal(lowest, self.step.total, lanes)
        if self.operation != "max_pool":
            start, stop = live_range(rows, y)
            initial = ending.start(chunk, self.step.correction(packed, first + start, first + stop))
        for x, pixels, taps in row_tiles(code, columns, width):
            sums = Sums(code, self.step.total, lanes, pixels, 1).start(lambda _: initial)
            for i in live_taps(code, rows, y):
                at = code.hold(rows.source(y, i))
                row = Row(columns, taps, lambda offset, n: read(at, x * columns.stride + offset, n))
                if self.operation == "depthwise":
                    self.step.add_row(sums, row, packed, first + i)
                else:
                    self._pool(arguments, sums, row)
            for pixel, _, total in ending.drain(sums):
                if self.counted:
                    each = range(lanes_of(total) // lanes)
                    total *= joined([self._share(y, x + pixel + other) for other in each])
                yield x + pixel, total

    def _share(self, y: Index, x: Index) -> Value:
        """Of each input in an average."""
        assert self.counted
        rows, columns = map(_counted, self.window, self.counted, (y, x))
        count = convert(as_expr(greatest(rows * columns, 1)), "float32")
        return splat(1 / count, self.cpu.lanes)

    def _pool(self, arguments: Arguments, sums: Sums, row: Row) -> None:
        for offset, served in row.served().items():
            value = sums.code.hold(row.read(offset, 1))
            for pixel, _ in served:
                total = sums.registers.load(pixel)
                if self.operation == "max_pool":
                    total = arguments.combine("maximum", total, value)
                else:
                    total = tir.Add(value, total)
                sums.code.store(sums.registers, pixel, total)

    def _project(
        self, arguments: Arguments, schedule: Schedule, line: Source, image: Index, y: Index
    ) -> None:
        assert self.after
        code, c = arguments.code, self.after.contraction
        ending = Ending(arguments, self.after.formula, c.output_shape, c.product.total)
        packed = arguments.packed[-c.arrays :]
        for first, vectors in code.pieces(c.vectors, schedule.vectors_after):
            start, tile = (0, first, 0), (schedule.pixels_after, vectors)
            for vector, x, total in c.row(code, line, c.window, packed, start, tile, ending):
                ending.finish((image, vector, y, x, 0), total)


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
