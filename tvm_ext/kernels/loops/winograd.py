"""Winograd's F(m x m, 3 x 3): (m + 2)^2 products for m^2 outputs, instead of 9 m^2.

A band of tiles is transformed onto the stack. For each panel of weights, one small matrix product
per point of the transformed tile follows, and then the transform back, with the epilogue.

Weights that are stored narrow stay so, and are transformed a row of points at a time. So are
float32 ones if they would otherwise take too long to arrive from memory. Integers are
transformed in int16 by whole numbers. That gives a multiple of the result, modulo 2^32, which is
divided out exactly.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import tir

from tvm_ext.ir.index_map import View
from tvm_ext.ir.passes import is_disabled
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import LINE_BYTES, Array, Code
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, digits_of, greatest, least
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.steps import Bounds
from tvm_ext.kernels.emit.sums import UNROLLED_EPILOGUE_COST, Sums
from tvm_ext.kernels.emit.vectors import Value, convert, literal, splat, vector_type
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.kernel import Schedule, imbalance
from tvm_ext.kernels.loops.contraction import Contraction, ContractionKernel, Source
from tvm_ext.kernels.loops.panel import Lookahead, Panel
from tvm_ext.kernels.loops.tile import tiles
from tvm_ext.kernels.loops.toom_cook import (
    POINTS,
    collapse,
    evaluated,
    expand,
    gain,
    matrices,
    spread,
    spreading_gains,
)
from tvm_ext.kernels.loops.traffic import band_sizes, memory_cycles

SWITCH = "Winograd"  # in `disabled_pass`, this keeps every weight at its own size
_INT16 = (-(2**15) + 1, 2**15 - 1)
# For a vector of transformed weights, most of them to store it.
_SPREADING_CYCLES = {"int32": 3.5, "float32": 5}
_IN_REGISTERS = 2  # a schedule's `late`, if no transformed weight is stored at all
_SPREADING_REGISTERS = 7
_AVOIDABLY_LATE = 1.3  # the stack was slower than stored weights in each layer that was timed


def applies(c: Contraction) -> bool:
    """Whether a convolution of floats has this form."""
    return _has_form(c) and c.product.data == "float32"


def _has_form(c: Contraction) -> bool:
    plain = all((a.taps, a.stride, a.dilation) == (3, 1, 1) and a.outputs >= 4 for a in c.window)
    return plain and c.groups == 1 and c.inner == c.lanes <= c.channels


@dataclass(frozen=True)
class Plan:
    contraction: Contraction  # with the product for transformed values
    sides: tuple[int, ...]  # of the tiles that may be used
    may_grow: bool = False  # whether the library may hold transformed weights

    @staticmethod
    def of(cpu: Cpu, c: Contraction, data: Formula, weights: Callable[[], np.ndarray]) -> "Plan":
        if not _has_form(c):
            return Plan(c, ())
        if c.product.data == "float32":
            return Plan(c, tuple(POINTS), may_grow=not is_disabled(SWITCH))
        product, (low, high) = cpu.integer_product(_INT16, _INT16), data.bounds()
        wide = replace(c, product=product, narrow="" if c.stored == product.weight else c.stored)
        return Plan(wide, _exact_sides((min(low, 0), max(high, 0)), weights()))

    def is_late(self, schedule: Schedule) -> bool:
        """Whether the weights are transformed at run time, rather than stored so."""
        return self.contraction.stored != "float32" or bool(schedule.late)

    def forms(self) -> list[Schedule]:
        timings = (0,) if self.contraction.stored != "float32" else (0, 1)[not self.may_grow :]
        return [Schedule(winograd=side, late=late) for side in self.sides for late in timings]


def _exact_sides(inputs: Bounds, weights: np.ndarray) -> tuple[int, ...]:
    """Those whose transforms fit int16, and whose multiple of any result can be divided again."""
    rows, (low, high) = weights.reshape(len(weights), -1), inputs
    above, below = (part(rows, 0).sum(1, dtype="int64") for part in (np.maximum, np.minimum))
    reach = int(np.maximum(above * high + below * low, -(above * low + below * high)).max())
    sizes = max(-low, high), max(-int(rows.min()), int(rows.max()))

    def is_exact(m: int) -> bool:
        growths = (np.abs(matrix).sum(1).max() ** 2 for matrix in matrices(m, True))
        fits = all(size * growth <= _INT16[1] for size, growth in zip(sizes, growths, strict=False))
        return fits and reach < 2 ** (31 - _doublings(m))

    return tuple(filter(is_exact, POINTS))


def _doublings(m: int) -> int:
    """The factors of two in the gain of both axes."""
    return 2 * ((gain(m) & -gain(m)).bit_length() - 1)


def _grid(c: Contraction, m: int) -> tuple[int, int]:
    return ceil_div(c.window.rows.outputs, m), ceil_div(c.window.columns.outputs, m)


def _products(c: Contraction, m: int) -> Contraction:
    """The products at all points, as a contraction with a tap for each."""
    return replace(c, window=Window((Axis(1, 1, taps=(m + 2) ** 2), Axis(1, 1))), narrow="")


def options(cpu: Cpu, plan: Plan) -> list[tuple[float, Schedule]]:
    """The schedules that fit, with their modelled cycles."""
    c, core, found = plan.contraction, cpu.core, []
    transformed = c.chunks * np.dtype(c.product.data).itemsize / 4 + c.vectors  # whole registers
    for form in plan.forms():
        m, is_late = form.winograd, plan.is_late(form)
        points, count, steps = (m + 2) ** 2, math.prod(_grid(c, m)), c.steps // 9
        weight_bytes = (c if is_late else _products(c, m)).weight_bytes
        for tile in tiles(cpu, c.product, count, c.vectors, steps, overlap=True):
            sweeps, panels = ceil_div(count, tile.pixels), ceil_div(c.vectors, tile.vectors)
            row_bytes = _products(c, m).weight_bytes * tile.vectors // c.vectors // (m + 2)
            for band in band_sizes(sweeps):
                size, bands = min(band * tile.pixels, count), ceil_div(sweeps, band)
                band_bytes = points * size * (c.pixel_bytes + 4 * tile.vectors * c.lanes)
                band_bytes += is_late * row_bytes
                if band_bytes > cpu.stack_bytes:
                    continue
                cycles = tile.cycles * points * (1 + 6 / steps) * bands * band / sweeps
                cycles += memory_cycles(cpu, band_bytes, bands, weight_bytes, panels, cycles)
                cycles += bands * size * points * (4 + m) * core.transform_cycles * transformed
                cycles += (
                    is_late
                    * bands
                    * points
                    * steps
                    * c.vectors
                    * _SPREADING_CYCLES[c.product.total]
                )
                cycles *= imbalance(bands * panels)
                cycles *= _AVOIDABLY_LATE if form.late and plan.may_grow else 1
                found.append(
                    (cycles, replace(form, pixels=tile.pixels, vectors=tile.vectors, band=size))
                )
    for m in plan.sides if c.product.data == "float32" else ():
        points, count = (m + 2) ** 2, math.prod(_grid(c, m))
        band_bytes = points * count * (c.pixel_bytes + 4 * c.lanes)
        if (
            m + 2
        ) * count <= cpu.registers - _SPREADING_REGISTERS and band_bytes <= cpu.stack_bytes:
            cycles = points * c.steps // 9 * c.vectors * (count + 2) / 2
            cycles += memory_cycles(cpu, band_bytes, 1, c.weight_bytes, c.vectors, cycles)
            cycles += count * points * (4 + m) * core.transform_cycles * (c.chunks + c.vectors)
            found.append((cycles, Schedule(count, 1, count, winograd=m, late=_IN_REGISTERS)))
    return found


def pack(plan: Plan, weights: np.ndarray, schedule: Schedule) -> list[np.ndarray]:
    """Panel by panel, since the transformed weights are up to four times as large."""
    c = plan.contraction
    if plan.is_late(schedule):
        return c.pack(weights, schedule.vectors)
    transform, products = matrices(schedule.winograd)[1], _products(c, schedule.winograd)
    both = np.kron(transform, transform).astype("float32")
    packed = np.empty(products.stored_size, "float32")
    for first, count in c.stored_panels(schedule.vectors):
        panel = c.units(weights, first, count)[:, : c.depth]
        by_tap = panel.reshape(*panel.shape[:2], 9).T.reshape(9, -1)
        room = packed[products.panel_start(first) :][: len(both) * by_tap.shape[1]]
        np.matmul(both, by_tap, out=room.reshape(len(both), -1))
    return [packed]


class _Planes:
    """Scratch as (point, vector, tile, lane)."""

    def __init__(self, code: Code, dtype: str, points: int, elements: int) -> None:
        # Points are an odd number of cache lines apart, so that they fall in different sets.
        line = LINE_BYTES // np.dtype(dtype).itemsize
        self.stride = (ceil_div(elements, line) | 1) * line
        self.array = code.scratch(dtype, points * self.stride)


class Loops:
    def __init__(
        self, kernel: ContractionKernel, plan: Plan, arguments: Arguments, schedule: Schedule
    ) -> None:
        self.arguments, self.code, self.schedule = arguments, arguments.code, schedule
        c = self.contraction = plan.contraction
        self.data, self.epilogue = kernel.data, kernel.epilogue
        self.m, self.band = schedule.winograd, schedule.band
        self.chunks, points = ceil_div(c.channels, c.lanes), (self.m + 2) ** 2
        plane, product = self.band * c.lanes, c.product
        self.inputs = _Planes(self.code, product.data, points, self.chunks * plane)
        self.sums = _Planes(self.code, product.total, points, schedule.vectors * plane)
        row = (self.m + 2) * c.depth * schedule.vectors * c.lanes
        self.room = (
            self.code.scratch(product.weight, row)
            if plan.is_late(schedule) and schedule.late != _IN_REGISTERS
            else None
        )
        is_whole = product.total == "int32"
        self.shift = self.code.opaque(_doublings(self.m)) if is_whole else 0

    def emit(self) -> None:
        code, c, band, width = self.code, self.contraction, self.band, self.schedule.vectors
        count = math.prod(_grid(c, self.m))
        bands, held = ceil_div(count, band), code.variable(-1)
        for image, number, panel in code.tasks(c.batch, bands, ceil_div(c.vectors, width)):
            top = code.hold(least(number * band, count - band))
            with code.when_new(held, image * bands + number):
                for chunk, corner, offset in self._tiles(self.chunks, top):
                    self._transform_input((image, chunk, *corner), offset)
            for first, vectors in code.piece(panel, c.vectors, width):
                if self.schedule.late == _IN_REGISTERS:
                    self._multiply_in_registers(first)
                else:
                    self._multiply(first, vectors)
            # The last band steps back, and leaves what the one before has stored alone.
            first, repeated = panel * width, number * band - top if count % band else 0
            for vector, corner, offset in self._tiles(
                least(width, c.vectors - first), top, repeated
            ):
                self._transform_output((image, first + vector, *corner), offset)

    def _tiles(
        self, vectors: Index, top: Index, skipped: Index = 0
    ) -> Iterator[tuple[Index, list[Index], Index]]:
        """(vector, first output row and column, offset in a plane) for a band."""
        code, c = self.code, self.contraction
        for vector in code.loop(vectors):
            for tile in code.loop(self.band, skipped):
                corner = [code.hold(i * self.m) for i in digits_of(top + tile, _grid(c, self.m))]
                yield vector, corner, code.hold((vector * self.band + tile) * c.lanes)

    def _multiply(self, first: Index, vectors: int) -> None:
        code, side, packed = self.code, self.m + 2, self.arguments.packed
        stored, c = self.contraction, _products(self.contraction, self.m)
        sweeps, point_size = ceil_div(self.band, self.schedule.pixels), c.depth * vectors * c.lanes
        if self.room is None:
            point_size = c.depth * (c.strip or vectors) * c.lanes
            ahead = c.lookahead(code, packed[0], c.panel_start(first) + point_size, vectors, sweeps)
            for point in code.loop(side * side):
                self._multiply_point(
                    point, c.panel(packed, first, ahead), point * point_size, vectors
                )
            return
        end = stored.panel_start(first + vectors)
        ahead = stored.lookahead(code, packed[0], end, vectors, sweeps * side * side // 9)
        for row in code.loop(side):
            for i in range(side):
                with code.when(as_expr(row).equal(i)):
                    self._transform_weights(stored.panel(packed, first), self.room, i, vectors)
            for j in code.loop(side):
                panel = replace(c, strip=0).panel([self.room], 0, ahead)
                self._multiply_point(row * side + j, panel, j * point_size, vectors)

    def _multiply_in_registers(self, vector: Index) -> None:
        """For so few tiles that the sums of a whole row of points fit the registers."""
        code, c, side, stride = self.code, self.contraction, self.m + 2, self.inputs.stride
        packed = self.arguments.packed
        panel, gains = c.panel(packed, vector), spreading_gains(self.m)
        lines = ceil_div(c.weight_bytes // c.vectors, LINE_BYTES * side * c.depth)
        ahead = Lookahead(packed[0], code.variable(c.panel_start(vector + 1)), lines)
        for row in range(side):
            sums = Sums(code, "float32", c.lanes, side * self.band, 1).start()
            for first, count in code.pieces(c.depth, c.lanes):
                for lane in code.loop(count):
                    ahead.advance(code)
                    at, x = code.hold((first + lane) * panel.step_size(1)), first * self.band + lane
                    taps = [panel.load(at + n * c.depth * panel.step_size(1), 0) for n in range(9)]
                    columns = [
                        code.hold(evaluated(code, self.m, taps[j::3])[row]) for j in range(3)
                    ]
                    for j, weight in enumerate(map(code.hold, evaluated(code, self.m, columns))):
                        for tile in code.loop(self.band, unroll=True):
                            place = (row * side + j) * stride + x + tile * c.lanes
                            value, slot = (
                                self.inputs.array.load(place, c.lanes, 0),
                                j * self.band + tile,
                            )
                            code.store(
                                sums.registers, slot, value * weight + sums.registers.load(slot)
                            )
            for j in range(side):
                gain = literal(gains[row] * gains[j], "float32", c.lanes)
                for tile in code.loop(self.band, unroll=True):
                    total = sums.registers.load(j * self.band + tile) * gain
                    code.store(
                        self.sums.array, (row * side + j) * self.sums.stride + tile * c.lanes, total
                    )

    def _multiply_point(self, point: Index, panel: Panel, offset: Index, vectors: int) -> None:
        code, band, pixels = self.code, self.band, self.schedule.pixels
        c = _products(self.contraction, self.m)
        shape = (c.window.taps, self.chunks, 1, band, c.lanes)
        view = View.of([(shape[0], self.inputs.stride), (math.prod(shape[1:]), 1)])
        source = Source(self.inputs.array, view, shape)
        for sweep in code.loop(ceil_div(band, pixels)):
            tile = code.hold(least(sweep * pixels, band - pixels))
            sums = c.start(code, (), 0, pixels, vectors)
            c.add_channels(sums, source, (point, 0, 0, tile), panel, offset)
            for pixel, vector, total in sums.drain(0):
                at = (vector * band + tile + pixel) * c.lanes
                code.store(self.sums.array, point * self.sums.stride + at, total)

    def _transform_weights(self, panel: Panel, room: Array, row: int, vectors: int) -> None:
        """One row of points, as the taps of a panel."""
        code, c, m = self.code, self.contraction, self.m
        tap_size, stored_step = c.depth * vectors * c.lanes, panel.step_size(vectors)
        for step in code.loop(c.steps // 9):
            for vector in code.loop(vectors):
                offset = code.hold(step * (vectors * panel.width))
                start = code.hold(step * stored_step) if c.strip else offset
                stored_tap = c.steps // 9 * stored_step
                taps = [panel.load(start + tap * stored_tap, vector) for tap in range(9)]
                columns = [code.hold(spread(m, row, taps[j::3])) for j in range(3)]
                for j in range(m + 2):
                    at = j * tap_size + offset + vector * panel.width
                    code.store(room, at, spread(m, j, columns))

    def _divided(self, total: Value) -> Value:
        """By the gain: times the inverse of its odd part, modulo 2^32, and then shifted."""
        if self.sums.array.dtype == "float32":
            return total
        lanes, doublings = self.contraction.lanes, _doublings(self.m)
        inverse = np.uint32(pow(gain(self.m) ** 2 >> doublings, -1, 2**32)).view("int32")
        # TVM tells LLVM that nothing overflows. A shift that it cannot see merges with nothing.
        amount = splat(convert(self.shift, "int32"), lanes)
        return total * literal(int(inverse), "int32", lanes) >> amount

    def _transform_input(self, start: Sequence[Index], offset: Index) -> None:
        code, c, m, planes = self.code, self.contraction, self.m, self.inputs
        (image, chunk, top, left), rows, side = start, c.window.rows, m + 2
        patch = code.registers(vector_type(c.product.data, c.lanes), side * side)
        for i in code.loop(side, unroll=True):
            y = as_expr(code.hold(rows.source(top + i)))
            for j in code.loop(side, unroll=True):
                code.store(patch, i * side + j, literal(0, c.product.data, c.lanes))
            with code.when(tir.all(y >= 0, y < rows.size)):
                row = [code.hold(self._read((image, chunk, y), left, j)) for j in range(side)]
                for j, value in enumerate(expand(code, m, row)):
                    code.store(patch, i * side + j, value)
        for j in code.loop(side, unroll=True):
            column = [patch.load(i * side + j) for i in range(side)]
            for i, value in enumerate(expand(code, m, column)):
                code.store(planes.array, offset + (i * side + j) * planes.stride, value)

    def _read(self, row: tuple[Index, Index, Index], left: Index, j: int) -> Value:
        """Input `j` of a tile's row, which is zero beyond the image."""
        c, columns = self.contraction, self.contraction.window.columns
        x, last = as_expr(columns.source(left + j)), (_grid(c, self.m)[1] - 1) * self.m
        may_miss = j < columns.before or columns.source(last + j) >= columns.size
        inside = greatest(least(x, columns.size - 1), 0) if may_miss else x
        place = Place(c.input_shape, (*row, inside, 0), c.lanes)
        value = self.arguments.value(self.data, place, dtype=c.product.data)
        zero = literal(0, c.product.data, c.lanes)
        return tir.Select(tir.EQ(x, inside), value, zero) if may_miss else value

    def _transform_output(self, start: Sequence[Index], offset: Index) -> None:
        code, c, m, planes = self.code, self.contraction, self.m, self.sums
        (image, vector, top, left), shape, side = start, c.output_shape, m + 2
        patch = code.registers(vector_type(c.product.total, c.lanes), m * side)
        for j in code.loop(side, unroll=True):
            places = [offset + (i * side + j) * planes.stride for i in range(side)]
            column = [code.hold(planes.array.load(place, c.lanes)) for place in places]
            for i, value in enumerate(collapse(code, m, column)):
                code.store(patch, i * side + j, value)
        for i in code.loop(m, unroll=self.epilogue.cost <= UNROLLED_EPILOGUE_COST):
            with code.when(shape[2] % m == 0 or as_expr(top + i) < shape[2]):
                row = [patch.load(i * side + j) for j in range(side)]
                for j, value in enumerate(collapse(code, m, row)):
                    with code.when(j <= (shape[3] - 1) % m or as_expr(left + j) < shape[3]):
                        place = Place(shape, (image, vector, top + i, left + j, 0), c.lanes)
                        self.arguments.finish(self.epilogue, place, self._divided(value))
