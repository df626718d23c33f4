"""Winograd's algorithm along the height alone, for any window, stride and number of channels.

The rows under a few output rows are staged and transformed where they lie. Each point is then a
convolution along the width. A stride splits the taps into phases, which share the points.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from tvm_ext.ir.passes import is_disabled
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div
from tvm_ext.kernels.emit.vectors import Value, literal, vector_type
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.feed import FEW_CHANNELS, Feed
from tvm_ext.kernels.loops.form import Form, RowMaker
from tvm_ext.kernels.loops.panel import Panel
from tvm_ext.kernels.loops.tile import Tile, tiles
from tvm_ext.kernels.loops.toom_cook import POINTS, collapse, expand, matrices, spreading_gains
from tvm_ext.kernels.loops.window import row_tiles
from tvm_ext.kernels.loops.winograd.plan import SWITCH, applies

_POINT_CYCLES = 2.5  # for a vector of sums at a point: to store it, and to transform it back
_STAGING_CYCLES = 4, 10  # for a vector of input, and for one that is copied in pieces
_MARGIN = 1.05  # a small gain is not worth the larger weights
_HEIGHTS_TRIED = 3


@dataclass(frozen=True)
class Rowwise(Form):
    @cached_property
    def phases(self) -> list[range]:
        """The taps of each. The later ones may have one less, and so no point at infinity."""
        rows = self.contraction.window.rows
        return [range(first, rows.taps, rows.stride) for first in range(rows.stride)]

    @property
    def points(self) -> int:
        return self.height + len(self.phases[0]) - 1

    @property
    def terms(self) -> int:
        """The rows of input, and the rows of products that they become."""
        return self.contraction.window.rows.span(self.height)

    @property
    def has_lone_tap(self) -> bool:
        """Whether the second of two phases has one tap, which all the points can share."""
        return [len(phase) for phase in self.phases[1:]] == [1]

    @cached_property
    def window(self) -> Window:
        """On the transformed rows, with an output row for each point."""
        c, phases = self.contraction, len(self.phases)
        columns, step = c.window.columns, c.lanes // math.gcd(c.lanes, c.inner)
        staged = columns.staged(columns.outputs)
        in_vectors = replace(staged, size=ceil_div(staged.size, step) * step)
        return Window((Axis(self.terms, self.points, phases, phases), in_vectors))

    @cached_property
    def stored(self) -> Contraction:
        """With a row of taps for each row of transformed weights."""
        taps = self.points + 1 if self.has_lone_tap else self.terms
        return replace(self.contraction, window=Window((Axis(1, 1, taps), self.window.columns)))

    def weight_row(self, point: Index, phase: Index) -> Index:
        if self.has_lone_tap:
            return point + phase * (self.points - point)
        return point * len(self.phases) + phase

    @property
    def groups(self) -> int:
        return ceil_div(self.contraction.window.rows.outputs, self.height)

    @property
    def group_bytes(self) -> int:
        return self.terms * self.window.columns.size * self.contraction.pixel_bytes

    def size_bytes(self, schedule: Schedule, groups: int = 1) -> int:
        sums = self.points * schedule.pixels * schedule.vectors * self.contraction.lanes
        return groups * self.group_bytes + 4 * sums

    @property
    def staging_cycles(self) -> float:
        """For the whole image."""
        c = self.contraction
        each = _STAGING_CYCLES[FEW_CHANNELS < c.inner < c.lanes]
        return self.groups * self.group_bytes / (4 * c.lanes) * each

    def tiles(self, cpu: Cpu) -> list[Tile]:
        """With the cycles for the whole image, but for its staging."""
        c, columns = self.contraction, self.window.columns
        steps = self.terms * columns.taps * c.depth
        ends = self.points * columns.outputs * c.vectors * _POINT_CYCLES
        return [
            replace(tile, cycles=(tile.cycles + ends) * self.groups * _MARGIN)
            for tile in tiles(cpu, c.product, columns.outputs, c.vectors, steps, overlap=False)
        ]

    def pack(self, weights: np.ndarray, schedule: Schedule) -> list[np.ndarray]:
        longest = len(self.phases[0])
        by_point = matrices(self.height, False, longest)[1]
        transform = np.zeros((self.stored.window.rows.taps, weights.shape[2]), "float32")
        for number, taps in enumerate(self.phases):
            for point in range(self.points - (len(taps) < longest)):
                row = 1 if number and self.has_lone_tap else by_point[point, : len(taps)]
                transform[self.weight_row(point, number), taps] = row
        return self.stored.pack(transform @ weights, schedule.vectors)

    def maker(
        self, arguments: Arguments, data: Formula, schedule: Schedule, groups: int = 1
    ) -> RowMaker:
        return _Loops(arguments, self, data, schedule, groups)


def form_of(c: Contraction, schedule: Schedule) -> Form:
    return Rowwise(c, schedule.rows) if schedule.rows else Form(c)


def heights_for(c: Contraction) -> tuple[int, ...]:
    """Those that take the fewest products. There are none where the weights may not grow."""
    rows = c.window.rows
    if (
        c.stored != "float32"
        or rows.dilation > 1
        or rows.taps <= rows.stride
        or is_disabled(SWITCH)
    ):
        return ()
    if applies(c):  # both axes gain more
        return ()
    heights = [points + 1 - ceil_div(rows.taps, rows.stride) for points in POINTS]
    counts = {m: ceil_div(rows.outputs, m) * rows.span(m) for m in heights if m > 1}
    fewer = [m for m in counts if counts[m] < rows.outputs * rows.taps]
    return tuple(sorted(fewer, key=counts.__getitem__)[:_HEIGHTS_TRIED])


class _Loops:
    """The staged copy has an image for each group of output rows."""

    def __init__(
        self, arguments: Arguments, form: Rowwise, data: Formula, schedule: Schedule, groups: int
    ) -> None:
        c = self.contraction = form.contraction
        self.arguments, self.form = arguments, form
        shape = (groups, c.chunks, form.terms, form.window.columns.size, c.inner)
        self.feed = Feed(arguments, c, data, form.height, c.window.columns.outputs, copy=shape)
        self.source, self.plane = self.feed.source, schedule.pixels * schedule.vectors * c.lanes
        self.sums = arguments.code.scratch("float32", form.points * self.plane)

    def stage_rows(self, image: Index, first: Index) -> None:
        code, c, (groups, _, _, width, _) = self.arguments.code, self.contraction, self.source.shape
        for slot in code.loop(groups):
            self.feed.stage_rows(image, first + slot * self.form.height, slot)
            for chunk in code.loop(c.chunks):
                start = code.hold(self.source.locate(slot, chunk, 0, 0, 0))
                for vector in code.loop(width * c.inner // c.lanes):
                    self._transform(code.hold(start + vector * c.lanes), width * c.inner)

    def _transform(self, start: Index, row_size: int) -> None:
        code, form, lanes = self.arguments.code, self.form, self.contraction.lanes
        for phase in range(len(form.phases)):
            places = [start + row * row_size for row in range(phase, form.terms, len(form.phases))]
            values = [code.hold(self.source.array.load(place, lanes)) for place in places]
            unread = values[: form.points - len(values)]
            results = expand(code, values + unread)
            if phase and form.has_lone_tap:
                gains = spreading_gains(form.points)
                results = [
                    x * literal(n, "float32", lanes) for x, n in zip(results, gains, strict=True)
                ]
            for place, value in zip(places, results, strict=False):
                code.store(self.source.array, place, value)

    def rows(
        self, image: Index, first: Index, top: Index, row: Index, tile: tuple[int, int],
        ending: Ending, panel: Panel | None = None,
    ) -> Iterator[tuple[Index, Index, Index, Value]]:  # fmt: skip
        code, form, c, (width, vectors) = self.arguments.code, self.form, self.contraction, tile
        panel = panel or form.stored.panel(self.arguments.packed, first)
        top, outputs = code.hold(top + row * form.height), c.window.rows.outputs
        is_cheap = ending.formula.cost <= self.arguments.cpu.unrolled_cost
        for x, pixels, taps in row_tiles(code, form.window.columns, width):
            for point in code.loop(form.points):
                sums = c.start(code, (), first, pixels, vectors)
                start, weight_row = (row, first, point, x), partial(form.weight_row, point)
                c.add_window(sums, self.source, form.window, start, taps, panel, weight_row)
                for pixel, vector, total in sums.drain(0):
                    at = point * self.plane + (vector * pixels + pixel) * c.lanes
                    code.store(self.sums, at, total)
            for vector in code.loop(vectors):
                for pixel in code.loop(pixels):
                    column = self._transform_back(
                        vector * pixels + pixel, ending.start(first + vector)
                    )
                    for y in code.loop(form.height, unroll=is_cheap):
                        with code.when(outputs % form.height == 0 or as_expr(top + y) < outputs):
                            yield first + vector, top + y, x + pixel, column.load(y)

    def _transform_back(self, slot: Index, bias: Value | None) -> Array:
        code, form, lanes = self.arguments.code, self.form, self.contraction.lanes
        start, column = (
            code.hold(slot * lanes),
            code.registers(vector_type("float32", lanes), form.height),
        )
        values = [
            code.hold(self.sums.load(start + n * self.plane, lanes)) for n in range(form.points)
        ]
        for y, total in enumerate(collapse(code, form.height, values)):
            code.store(column, y, total if bias is None else total + bias)
        return column
