"""Fetching a large image's lines during the products, so that the transforms do not wait."""

import math
from dataclasses import dataclass

from tvm import tir

from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.index_map import Shape, View
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, digits_of, least
from tvm_ext.kernels.emit.places import locate
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.winograd.plan import tile_corner

_COLUMN = 3


@dataclass(frozen=True)
class Prefetcher:
    """Point (i, j) fetches that pixel of its tiles' results, and of the next band's inputs.

    Each panel takes a share of the chunks.
    """

    arguments: Arguments
    contraction: Contraction
    data: Formula
    schedule: Schedule

    def fetch(self, image: Index, top: Index, panel: Index, point: Index, tile: Index) -> None:
        """For the register tile that starts at this tile of the band at `top`."""
        arguments, c, m = self.arguments, self.contraction, self.schedule.winograd
        i, j = map(as_expr, digits_of(point, (m + 2, m + 2)))
        if self._overflows(c.input_shape, self.data.dtype):
            y, x = tile_corner(arguments.code, c, m, top + self.schedule.band + tile)
            start = image, c.window.rows.source(y + i), c.window.columns.source(x + j + 2)
            with arguments.code.when(j < m):  # its first two columns are the last tile's
                for operand, view in self.data.loads:
                    self._lines(*arguments.find(operand, view), c.input_shape, panel, start)
        if self._overflows(c.output_shape, arguments.result.dtype):
            y, x = tile_corner(arguments.code, c, m, top + tile)
            whole = View.whole(math.prod(c.output_shape))
            with arguments.code.when(tir.all(i < m, j < m)):
                self._lines(arguments.result, whole, c.output_shape, panel, (image, y + i, x + j))

    def _overflows(self, shape: Shape, dtype: str) -> bool:
        return self.arguments.cpu.is_far(TensorType(shape[1:], dtype).size_bytes)

    def _lines(
        self, array: Array, view: View, shape: Shape, panel: Index, start: tuple[Index, ...]
    ) -> None:
        """One pixel of each tile, as if no row of tiles ended among them."""
        code, (image, y, x) = self.arguments.code, start
        if not (stride := view.stride(shape, _COLUMN)):
            return
        share = ceil_div(shape[1], ceil_div(self.contraction.vectors, self.schedule.vectors))
        for chunk in code.loop(least(panel * share + share, shape[1]), panel * share):
            at = code.hold(locate(view, shape, (image, chunk, y, x, 0)))
            for tile in code.loop(self.schedule.pixels, unroll=True):
                code.prefetch(array, at + tile * (self.schedule.winograd * stride))
