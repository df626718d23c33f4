"""The tasks, and the transforms of each tile's inputs and outputs."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from tvm import tir

from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, greatest, least
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.sums import UNROLLED_EPILOGUE_COST
from tvm_ext.kernels.emit.vectors import Value, convert, literal, splat, vector_type
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.loops.contraction import ContractionKernel
from tvm_ext.kernels.loops.toom_cook import (
    collapse,
    expand,
    gain,
)
from tvm_ext.kernels.loops.winograd.plan import (
    Plan,
    doublings_of,
    tile_corner,
    tile_grid,
)
from tvm_ext.kernels.loops.winograd.prefetching import Prefetcher
from tvm_ext.kernels.loops.winograd.products import Products


class Loops:
    def __init__(
        self, kernel: ContractionKernel, plan: Plan, arguments: Arguments, schedule: Schedule
    ) -> None:
        self.arguments, self.code, self.schedule = arguments, arguments.code, schedule
        self.contraction, self.data, self.epilogue = plan.contraction, kernel.data, kernel.epilogue
        self.m, self.band = schedule.winograd, schedule.band
        self.products = Products(plan, arguments, schedule)
        is_whole = plan.contraction.product.total == "int32"
        self.shift = self.code.opaque(doublings_of(self.m)) if is_whole else 0

    def emit(self) -> None:
        code, c, band, width = self.code, self.contraction, self.band, self.schedule.vectors
        count = math.prod(tile_grid(c, self.m))
        bands, held = ceil_div(count, band), code.variable(-1)
        ahead = Prefetcher(self.arguments, c, self.data, self.schedule)
        for image, number, panel in code.tasks(c.batch, bands, ceil_div(c.vectors, width)):
            top = code.hold(least(number * band, count - band))
            with code.when_new(held, image * bands + number):
                for chunk, corner, offset in self._tiles(self.products.chunks, top):
                    self._transform_input((image, chunk, *corner), offset)
            for first, vectors in code.piece(panel, c.vectors, width):
                self.products.multiply(first, vectors, partial(ahead.fetch, image, top, panel))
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
                corner = tile_corner(code, c, self.m, top + tile)
                yield vector, corner, code.hold((vector * self.band + tile) * c.lanes)

    def _divided(self, total: Value) -> Value:
        """By the gain: times the inverse of its odd part, modulo 2^32, and then shifted."""
        if self.products.sums.array.dtype == "float32":
            return total
        lanes, doublings = self.contraction.lanes, doublings_of(self.m)
        inverse = np.uint32(pow(gain(self.m) ** 2 >> doublings, -1, 2**32)).view("int32")
        # TVM tells LLVM that nothing overflows. A shift that it cannot see merges with nothing.
        amount = splat(convert(self.shift, "int32"), lanes)
        return total * literal(int(inverse), "int32", lanes) >> amount

    def _transform_input(self, start: Sequence[Index], offset: Index) -> None:
        code, c, m, planes = self.code, self.contraction, self.m, self.products.inputs
        (image, chunk, top, left), rows, side = start, c.window.rows, m + 2
        patch = code.registers(vector_type(c.product.data, c.lanes), side * side)
        for i in code.loop(side, unroll=True):
            y = as_expr(code.hold(rows.source(top + i)))
            for j in code.loop(side, unroll=True):
                code.store(patch, i * side + j, literal(0, c.product.data, c.lanes))
            with code.when(tir.all(y >= 0, y < rows.size)):
                row = [code.hold(self._read((image, chunk, y), left, j)) for j in range(side)]
                for j, value in enumerate(expand(code, row)):
                    code.store(patch, i * side + j, value)
        for j in code.loop(side, unroll=True):
            column = [patch.load(i * side + j) for i in range(side)]
            for i, value in enumerate(expand(code, column)):
                code.store(planes.array, offset + (i * side + j) * planes.stride, value)

    def _read(self, row: tuple[Index, Index, Index], left: Index, j: int) -> Value:
        """Input `j` of a tile's row, which is zero beyond the image."""
        c, columns = self.contraction, self.contraction.window.columns
        x, last = as_expr(columns.source(left + j)), (tile_grid(c, self.m)[1] - 1) * self.m
        may_miss = j < columns.before or columns.source(last + j) >= columns.size
        inside = greatest(least(x, columns.size - 1), 0) if may_miss else x
        place = Place(c.input_shape, (*row, inside, 0), c.lanes)
        value = self.arguments.value(self.data, place, dtype=c.product.data)
        zero = literal(0, c.product.data, c.lanes)
        return tir.Select(tir.EQ(x, inside), value, zero) if may_miss else value

    def _transform_output(self, start: Sequence[Index], offset: Index) -> None:
        code, c, m, planes = self.code, self.contraction, self.m, self.products.sums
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
