"""A convolution that is computed row by row, just before a sliding window needs its rows."""

from dataclasses import dataclass

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.code import Index, Value, as_expr, ceil_div, greatest, least
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.view import Place
from tvm_ext.kernels.isa.cpu import LINE_BYTES
from tvm_ext.kernels.kernel import Arguments, Schedule
from tvm_ext.kernels.loops.contraction import Contraction, Source
from tvm_ext.kernels.loops.window import Axis, Window


@dataclass(frozen=True)
class Neighbour:
    """A convolution next to a sliding window, with the formula on its far side."""

    contraction: Contraction
    formula: Formula


class Ring:
    """The last rows that the convolution has made, for one slab of its output vectors."""

    def __init__(
        self, arguments: Arguments, schedule: Schedule, before: Neighbour, epilogue: Formula,
        *, batch: int, reader: Axis, slab: int,
    ) -> None:  # fmt: skip
        code, c = arguments.code, before.contraction
        self.arguments, self.schedule, self.contraction = arguments, schedule, c
        self.data, self.epilogue = before.formula, epilogue
        self.batch, self.reader, self.slab = batch, reader, slab
        columns = c.window.columns
        self.rows = Source.scratch(code, "float32", (slab, reader.span(), columns.outputs, c.lanes))
        self.held, self.next_row = code.variable(-1), code.variable(0)
        self.staged = not c.reads_in_place(self.data, batch)
        if self.staged:
            self.window = Window(c.window.rows.staged(1), columns.staged(columns.outputs))
            self.source = c.staging(code, self.window.rows.size, self.window.columns.size)
        else:
            self.window, self.source = c.window, c.in_place(arguments, self.data, batch)

    @staticmethod
    def size_bytes(c: Contraction, reader: Axis, slab: int) -> int:
        rows, columns = c.window.rows, c.window.columns
        staged = rows.span() * columns.span(columns.outputs) * c.pixel_bytes
        return staged + 4 * slab * reader.span() * columns.outputs * c.lanes

    def load(self, vector: Index, y: Index, x: Index) -> Value:
        """`vector` counts from the start of the slab."""
        return self.rows.array.load(self._locate(vector, y, x), self.contraction.lanes)

    def _locate(self, vector: Index, y: Index, x: Index) -> Index:
        return self.rows.locate(vector, tir.truncmod(as_expr(y), self.reader.span()), x, 0)

    def fill(self, image: Index, number: Index, y: Index) -> None:
        """Compute those rows of slab `number` under the reader's row `y` that are not here yet."""
        code, c, vectors = self.arguments.code, self.contraction, self.schedule.vectors
        with code.when_new(self.held, image * c.vectors + number):
            code.store(self.next_row, 0, 0)
        top = self.reader.source(y)
        start = code.hold(greatest(top, self.next_row.load(0)))
        stop = code.hold(least(top + self.reader.span(), self.reader.size))
        code.store(self.next_row, 0, greatest(stop, 0))
        for row in code.loop(stop, start):
            if self.staged:
                c.stage_rows(self.arguments, self.data, self.batch, image, row, self.source)
            if self.slab == c.vectors:
                for first, count in code.pieces(c.vectors, vectors):
                    self._compute(image, row, first, count, base=0)
            else:
                for first, count in code.piece(number, c.vectors, vectors):
                    self._prefetch(first + count, count, row)
                    self._compute(image, row, first, count, base=first)

    def _compute(
        self, image: Index, row: Index, first: Index, vectors: int, *, base: Index
    ) -> None:
        arguments, code, c = self.arguments, self.arguments.code, self.contraction
        start = (0, first, 0) if self.staged else (image, first, row)
        tile, cost = (self.schedule.pixels, vectors), self.epilogue.cost
        for vector, x, total in c.row(
            code, self.source, self.window, arguments.packed, start, tile, cost
        ):
            place = Place(c.output_shape(self.batch), (image, vector, row, x, 0), c.lanes)
            value = arguments.value(self.epilogue, place, total, dtype="float32")
            code.store(self.rows.array, self._locate(vector - base, row, x), value)

    def _prefetch(self, following: Index, vectors: int, row: Index) -> None:
        """With each row, fetch a share of the next slab's weights."""
        code, c = self.arguments.code, self.contraction
        line = LINE_BYTES // np.dtype(c.product.weight).itemsize
        share = ceil_div(c.panel_start(vectors), line * c.window.rows.outputs)
        for number in code.loop(share):
            offset = c.panel_start(following) + (row * share + number) * line
            code.prefetch(self.arguments.packed[0], offset)
