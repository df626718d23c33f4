"""A contraction's input: read where it is, or from a copy of a band that is staged on the stack."""

from collections.abc import Sequence

from tvm import tir

from tvm_ext.ir.windows import Window
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.vectors import joined, literal, parts, resized
from tvm_ext.kernels.loops.contraction import Contraction, Source


class Feed:
    """The copy holds the input, padded and encoded, under `rows` x `columns` outputs."""

    def __init__(
        self, arguments: Arguments, c: Contraction, data: Formula, rows: int, columns: int
    ) -> None:
        self.arguments, self.contraction, self.data = arguments, c, data
        self.is_staged = not c.reads_in_place(data)
        if self.is_staged:
            self.window = Window((c.window.rows.staged(rows), c.window.columns.staged(columns)))
            self.source = c.staging(arguments.code, self.window.rows.size, self.window.columns.size)
        else:
            operand, view = data.loads[0]
            self.window = c.window
            self.source = Source(arguments.operands[operand], view, c.input_shape)

    def stage_pixels(self, start: Sequence[Index], count: int, offset: Index) -> None:
        """Evaluate `count` pixels of the input from (image, chunk, row, column) on."""
        code, c = self.arguments.code, self.contraction
        together = self.arguments.cpu.byte_pixels if self.data.has_bytes else 1
        for pixel, pixels in code.pieces(count, together if c.padded_inner <= c.lanes else 1):
            for channel, lanes in code.pieces(c.inner, c.lanes):
                position = (*start[:3], start[3] + pixel, channel)
                place = Place(c.input_shape, position, lanes, pixels=pixels)
                value = c.product.encode(self.arguments.value(self.data, place))
                if lanes % c.product.depth:
                    padded = ceil_div(lanes, c.product.depth) * c.product.depth
                    each = parts(value if pixels == 1 else code.hold(value), lanes)
                    value = joined([resized(part, padded) for part in each])
                code.store(self.source.array, offset + pixel * c.padded_inner + channel, value)

    def stage_rows(self, image: Index, first: Index) -> None:
        """Fill the copy for the output rows from `first` on."""
        code, c = self.arguments.code, self.contraction
        rows, columns = c.window
        _, _, height, width, inner = self.source.shape
        left = min(columns.before, width)
        count = min(columns.size, width - left)

        def pad(offset: Index, pixels: int) -> None:
            for start, lanes in code.pieces(pixels * inner, c.lanes):
                zero = literal(c.product.shift, c.product.data, lanes)
                code.store(self.source.array, offset + start, zero)

        for chunk in code.loop(c.chunks):
            for row in code.loop(height):
                y = as_expr(code.hold(rows.source(first) + row))
                offset = code.hold(self.source.locate(0, chunk, row, 0, 0))
                exists = tir.all(y >= 0, y < rows.size)
                with code.when(exists):
                    pad(offset, left)
                    inside = offset + left * inner
                    self.stage_pixels((image, chunk, y, 0), count, inside)
                    pad(inside + count * inner, width - left - count)
                with code.when(tir.Not(exists)):
                    pad(offset, width)
