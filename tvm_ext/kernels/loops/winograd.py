"""Winograd's F(m x m, 3 x 3): (m + 2)^2 products for m^2 outputs, instead of 9 m^2.

A band of tiles is transformed onto the stack. For each panel of weights, one small matrix product
per point of the transformed tile follows, and then the transform back, with the epilogue.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from tvm import tir

from tvm_ext.ir.index_map import View
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import LINE_BYTES, Code
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, digits_of, greatest, least
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.sums import UNROLLED_EPILOGUE_COST
from tvm_ext.kernels.emit.vectors import Value, literal, vector_type
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.kernel import Schedule, imbalance
from tvm_ext.kernels.loops.contraction import Contraction, ContractionKernel, Source
from tvm_ext.kernels.loops.tile import tiles
from tvm_ext.kernels.loops.toom_cook import POINTS, collapse, expand, matrices
from tvm_ext.kernels.loops.traffic import band_sizes, memory_cycles


def applies(c: Contraction) -> bool:
    plain = all((a.taps, a.stride, a.dilation) == (3, 1, 1) and a.outputs >= 4 for a in c.window)
    is_float = c.product.data == "float32"
    return plain and is_float and c.groups == 1 and c.inner == c.lanes <= c.channels


def _grid(c: Contraction, m: int) -> tuple[int, int]:
    return ceil_div(c.window.rows.outputs, m), ceil_div(c.window.columns.outputs, m)


def _products(c: Contraction, m: int) -> Contraction:
    """The products at all points, as a contraction with a tap for each."""
    return replace(c, window=Window((Axis(1, 1, taps=(m + 2) ** 2), Axis(1, 1))), narrow="")


def options(cpu: Cpu, c: Contraction) -> list[tuple[float, Schedule]]:
    """The schedules that fit, with their modelled cycles."""
    found = []
    for m in POINTS if applies(c) else ():
        points, count = (m + 2) ** 2, math.prod(_grid(c, m))
        weight_bytes = _products(c, m).weight_bytes
        for tile in tiles(cpu, c.product, count, c.vectors, c.channels, overlap=True):
            sweeps, panels = ceil_div(count, tile.pixels), ceil_div(c.vectors, tile.vectors)
            for band in band_sizes(sweeps):
                size, bands = min(band * tile.pixels, count), ceil_div(sweeps, band)
                band_bytes = points * size * (c.pixel_bytes + 4 * tile.vectors * c.lanes)
                if band_bytes > cpu.stack_bytes:
                    continue
                cycles = tile.cycles * points * (1 + 6 / c.channels) * bands * band / sweeps
                cycles += memory_cycles(cpu, band_bytes, bands, weight_bytes, panels, cycles)
                cycles += bands * size * points * (2 + m / 2) * (c.chunks + c.vectors)
                cycles *= imbalance(bands * panels)
                found.append((cycles, Schedule(tile.pixels, tile.vectors, size, winograd=m)))
    return found


def pack(c: Contraction, weights: np.ndarray, schedule: Schedule) -> list[np.ndarray]:
    """Panel by panel, since the transformed weights are up to four times as large."""
    transform, products = matrices(schedule.winograd)[1], _products(c, schedule.winograd)
    both = np.kron(transform, transform).astype("float32")
    packed = np.empty(products.panel_start(c.vectors), "float32")
    for first in range(0, c.vectors, schedule.vectors):
        panel = weights[first * c.lanes :][: schedule.vectors * c.lanes, : c.depth]
        by_tap = panel.reshape(*panel.shape[:2], 9).T.reshape(9, -1)
        room = packed[products.panel_start(first) :][: len(both) * by_tap.shape[1]]
        np.matmul(both, by_tap, out=room.reshape(len(both), -1))
    return [packed]


class _Planes:
    """Scratch as (point, vector, tile, lane)."""

    def __init__(self, code: Code, points: int, elements: int) -> None:
        # Points are an odd number of cache lines apart, so that they fall in different sets.
        line = LINE_BYTES // 4
        self.stride = (ceil_div(elements, line) | 1) * line
        self.array = code.scratch("float32", points * self.stride)


class Loops:
    def __init__(self, kernel: ContractionKernel, arguments: Arguments, schedule: Schedule) -> None:
        self.arguments, self.code, self.schedule = arguments, arguments.code, schedule
        c = self.contraction = kernel.contraction
        self.data, self.epilogue = kernel.data, kernel.epilogue
        self.m, self.band = schedule.winograd, schedule.band
        self.chunks, points = ceil_div(c.channels, c.lanes), (self.m + 2) ** 2
        self.inputs = _Planes(self.code, points, self.chunks * self.band * c.lanes)
        self.sums = _Planes(self.code, points, schedule.vectors * self.band * c.lanes)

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
                self._multiply(first, vectors)
            first = panel * width
            for vector, corner, offset in self._tiles(least(width, c.vectors - first), top):
                self._transform_output((image, first + vector, *corner), offset)

    def _tiles(self, vectors: Index, top: Index) -> Iterator[tuple[Index, list[Index], Index]]:
        """(vector, first output row and column, offset in a plane) for a band."""
        code, c = self.code, self.contraction
        for vector in code.loop(vectors):
            for tile in code.loop(self.band):
                corner = [code.hold(i * self.m) for i in digits_of(top + tile, _grid(c, self.m))]
                yield vector, corner, code.hold((vector * self.band + tile) * c.lanes)

    def _multiply(self, first: Index, vectors: int) -> None:
        code, band, pixels = self.code, self.band, self.schedule.pixels
        c, packed = _products(self.contraction, self.m), self.arguments.packed
        shape = (c.window.taps, self.chunks, 1, band, c.lanes)
        view = View.of([(shape[0], self.inputs.stride), (math.prod(shape[1:]), 1)])
        source, sweeps = Source(self.inputs.array, view, shape), ceil_div(band, pixels)
        start, point_size = c.panel_start(first), c.depth * vectors * c.lanes
        ahead = c.lookahead(code, packed[0], start + point_size, vectors, sweeps)
        panel = c.panel(packed, first, ahead)
        for point in code.loop(c.window.taps):
            for sweep in code.loop(sweeps):
                tile = code.hold(least(sweep * pixels, band - pixels))
                sums = c.start(code, packed, first, pixels, vectors)
                c.add_channels(sums, source, (point, 0, 0, tile), panel, point * point_size)
                for pixel, vector, total in sums.drain(0):
                    offset = (vector * band + tile + pixel) * c.lanes
                    code.store(self.sums.array, point * self.sums.stride + offset, total)

    def _transform_input(self, start: Sequence[Index], offset: Index) -> None:
        code, c, m, planes = self.code, self.contraction, self.m, self.inputs
        (image, chunk, top, left), rows, side = start, c.window.rows, m + 2
        patch = code.registers(vector_type("float32", c.lanes), side * side)
        for i in code.loop(side, unroll=True):
            y = as_expr(code.hold(rows.source(top + i)))
            for j in code.loop(side, unroll=True):
                code.store(patch, i * side + j, literal(0, "float32", c.lanes))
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
        value = self.arguments.value(self.data, Place(c.input_shape, (*row, inside, 0), c.lanes))
        zero = literal(0, "float32", c.lanes)
        return tir.Select(tir.EQ(x, inside), value, zero) if may_miss else value

    def _transform_output(self, start: Sequence[Index], offset: Index) -> None:
        code, c, m, planes = self.code, self.contraction, self.m, self.sums
        (image, vector, top, left), shape, side = start, c.output_shape, m + 2
        patch = code.registers(vector_type("float32", c.lanes), m * side)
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
                        self.arguments.finish(self.epilogue, place, value)
