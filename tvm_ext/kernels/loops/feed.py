"""A contraction's input: read where it is, or from a copy of a band that is staged on the stack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import tir

from tvm_ext.ir.index_map import Shape
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.ir.sizes import most
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.vectors import Value, element_type, lanes_of, literal, pick, resized
from tvm_ext.kernels.loops.contraction import Contraction, Source
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.panel import Panel

FEW_CHANNELS = 3  # of an image, whose pixels are copied a vector of them at a time


class Feed:
    """The copy holds the encoded input under `rows` x `columns` outputs.

    It also holds the padding, unless the contraction skips that. A caller that changes the copy
    gives its shape, which may be wider and have several images.
    """

    def __init__(
        self, arguments: Arguments, c: Contraction, data: Formula, rows: int, columns: int,
        *, copy: Shape | None = None,
    ) -> None:  # fmt: skip
        self.arguments, self.contraction, self.data = arguments, c, data
        self.is_staged = bool(copy) or not c.reads_in_place(data)
        self.skips = c.skips_padding and any(axis.is_padded for axis in c.window)
        if self.is_staged and self.skips:
            self.window, width = c.window, _used(c.window.columns)
            self.source = c.staging(arguments.code, c.window.rows.span(rows), width)
        elif self.is_staged:
            self.window = Window((c.window.rows.staged(rows), c.window.columns.staged(columns)))
            shape = (1, c.chunks, self.window.rows.size, self.window.columns.size, c.padded_inner)
            self.source = Source.scratch(arguments.code, c.product.data, copy or shape)
        else:
            self.window = c.window
            source = Source(*arguments.find(*data.loads[0]), c.input_shape)
            image_bytes = most(c.window.rows.size * c.window.columns.size) * c.pixel_bytes
            is_far = data.loads[0][0] not in arguments.rings and arguments.cpu.is_far(image_bytes)
            self.source = replace(source, is_far=is_far and c.is_scattered(source))

    def rows(
        self, image: Index, first: Index, top: Index, row: Index, tile: tuple[int, int],
        ending: Ending, panel: Panel | None = None,
    ) -> Iterator[tuple[Index, Index, Index, Value]]:  # fmt: skip
        """(vector, row, column, sum) for the output row this far below the one that was staged."""
        code, c, source = self.arguments.code, self.contraction, self.source
        if not self.is_staged:
            start = image, first, top + row
        elif self.skips:
            start, source = (0, first, top + row), replace(source, top=c.window.rows.source(top))
        else:
            start = 0, first, row
        packed = self.arguments.packed
        for vector, x, total in c.row(
            code, source, self.window, packed, start, tile, ending, panel
        ):
            yield vector, top + row, x, total

    def stage_pixels(self, start: Sequence[Index], count: int, offset: Index) -> None:
        """Evaluate `count` pixels of the input from (image, chunk, row, column) on."""
        code, c = self.arguments.code, self.contraction
        together = self.arguments.cpu.byte_pixels if self.data.has_bytes else 1
        if together > 1 and c.product.data in BYTE_DTYPES:  # as many as fill a register
            together *= c.lanes // c.padded_inner or 1
        elif (
            c.product.data == "float32" and c.inner <= FEW_CHANNELS < c.lanes and c.window.taps > 1
        ):
            together = c.lanes
        for pixel, pixels in code.pieces(count, together if c.padded_inner <= c.lanes else 1):
            for channel, lanes in code.pieces(c.inner, c.lanes):
                position = (*start[:3], start[3] + pixel, channel)
                place = Place(c.input_shape, position, lanes, pixels=pixels)
                value = c.product.encode(self.arguments.value(self.data, place))
                if lanes % c.product.depth:
                    padded = ceil_div(lanes, c.product.depth) * c.product.depth
                    value = _spread(value, lanes, padded)
                code.store(self.source.array, offset + pixel * c.padded_inner + channel, value)

    def stage_rows(self, image: Index, first: Index, slot: Index = 0) -> None:
        """Fill the copy, if there is one, for the output rows from `first` on."""
        if not self.is_staged:
            return
        code, c = self.arguments.code, self.contraction
        rows, columns = c.window
        _, _, height, width, inner = self.source.shape
        left = 0 if self.skips else min(columns.before, width)
        count = min(columns.size, width - left)

        def pad(offset: Index, pixels: int) -> None:
            for start, lanes in code.pieces(pixels * inner, c.lanes):
                zero = literal(c.product.shift, c.product.data, lanes)
                code.store(self.source.array, offset + start, zero)

        for chunk in code.loop(c.chunks):
            for row in code.loop(height):
                y = as_expr(code.hold(rows.source(first) + row))
                offset = code.hold(self.source.locate(slot, chunk, row, 0, 0))
                exists = tir.all(y >= 0, y < rows.size)
                with code.when(exists):
                    pad(offset, left)
                    inside = offset + left * inner
                    self.stage_pixels((image, chunk, y, 0), count, inside)
                    pad(inside + count * inner, width - left - count)
                if not self.skips:
                    with code.when(tir.Not(exists)):
                        pad(offset, width)


def _used(axis: Axis) -> int:
    """How many inputs there are up to the last that a tap meets."""
    return max(min(axis.size, axis.span(axis.outputs) - axis.before), 1)


def _spread(value: Value, lanes: int, padded: int) -> Value:
    """Each pixel of this many lanes, with zeros after it."""
    count = lanes_of(value)
    if count == lanes:
        return resized(value, padded)
    pixels = range(0, count, lanes)
    order = [start + lane if lane < lanes else count for start in pixels for lane in range(padded)]
    return pick([value, literal(0, element_type(value), count)], order)
