"""A convolution that is computed row by row, just before a sliding window needs its rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tir

from tvm_ext.ir.windows import Axis
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import LINE_BYTES
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, greatest, least, quotient, scaled
from tvm_ext.kernels.emit.vectors import Value
from tvm_ext.kernels.isa.depthwise import Depthwise
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.loops.contraction import Contraction, Source
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.feed import Feed
from tvm_ext.kernels.loops.winograd import Rowwise, RowwiseFeed


@dataclass(frozen=True)
class Neighbour:
    """A convolution next to a sliding window, with the formula on its far side."""

    contraction: Contraction
    formula: Formula
    heights: tuple[int, ...] = ()  # that `winograd.Rowwise` may have

    def workload(self) -> dict[str, Any]:
        return {**self.contraction.workload(), "fused": self.formula.operators}


def _length(reader: Axis, schedule: Schedule) -> int:
    return reader.span() + max(schedule.rows - 1, 0)


class Ring:
    """The last rows that the convolution has made, for one slab of its output vectors."""

    def __init__(
        self, arguments: Arguments, schedule: Schedule, before: Neighbour, epilogue: Formula,
        *, reader: Axis, step: Depthwise, slab: int,
    ) -> None:  # fmt: skip
        code, c = arguments.code, before.contraction
        self.arguments, self.schedule, self.contraction = arguments, schedule, c
        self.reader, self.step, self.slab = reader, step, slab
        self.ending = Ending(arguments, epilogue, c.output_shape, c.product.total)
        columns = c.window.columns.outputs
        self.length = _length(reader, schedule)
        self.rows = Source.scratch(code, step.data, (slab, self.length, columns, c.lanes))
        self.held, self.next_row = code.variable(-1), code.variable(0)
        self.feed: Feed
        if schedule.rows:
            form, tile = Rowwise(c, schedule.rows), (schedule.pixels, schedule.vectors)
            self.feed, self.stored = (
                RowwiseFeed(arguments, form, before.formula, 1, tile),
                form.stored,
            )
        else:
            self.feed, self.stored = Feed(arguments, c, before.formula, 1, columns), c

    @staticmethod
    def size_bytes(
        c: Contraction, reader: Axis, step: Depthwise, slab: int, schedule: Schedule
    ) -> int:
        rows, columns = c.window
        staged = rows.span() * columns.span(columns.outputs) * c.pixel_bytes
        if schedule.rows:
            staged = Rowwise(c, schedule.rows).size_bytes(1, schedule.pixels, schedule.vectors)
        elements = slab * _length(reader, schedule) * columns.outputs * c.lanes
        return staged + elements * np.dtype(step.data).itemsize

    def load(self, vector: Index, y: Index, x: Index, pixels: int) -> Value:
        """Encoded for the reader's step. `vector` counts from the start of the slab."""
        return self.rows.array.load(self._locate(vector, y, x), pixels * self.contraction.lanes)

    def _locate(self, vector: Index, y: Index, x: Index) -> Index:
        return self.rows.locate(vector, tir.truncmod(as_expr(y), self.length), x, 0)

    def fill(self, image: Index, number: Index, y: Index) -> None:
        """Compute those rows of slab `number` under the reader's row `y` that are not here yet."""
        code, c, vectors = self.arguments.code, self.contraction, self.schedule.vectors
        with code.when_new(self.held, image * c.vectors + number):
            code.store(self.next_row, 0, 0)
        top, height = self.reader.source(y), self.feed.height
        # Groups of rows start at fixed places, so that the thread count changes no bit.
        start = code.hold(greatest(quotient(top, height), self.next_row.load(0)))
        end = greatest(least(top + self.reader.span(), self.reader.size), 0)
        stop = code.hold(quotient(end + (height - 1), height))
        code.store(self.next_row, 0, stop)
        for group in code.loop(stop, start):
            row = code.hold(scaled(group, height))
            if self.feed.is_staged:
                self.feed.stage_rows(image, row)
            if self.slab == c.vectors:
                for first, count in code.pieces(c.vectors, vectors):
                    self._compute(image, row, first, count, base=0)
            else:
                for first, count in code.piece(number, c.vectors, vectors):
                    self._prefetch(first + count, count, group)
                    self._compute(image, row, first, count, base=first)

    def _compute(self, image: Index, row: Index, first: Index, vectors: int, base: Index) -> None:
        code, tile = self.arguments.code, (self.schedule.pixels, vectors)
        for vector, y, x, total in self.feed.rows(image, first, row, 0, tile, self.ending):
            value = self.ending.value((image, vector, y, x, 0), total, self.step.total)
            code.store(self.rows.array, self._locate(vector - base, y, x), self.step.encode(value))

    def _prefetch(self, following: Index, vectors: int, row: Index) -> None:
        """With each row, fetch a share of the next slab's weights."""
        code, c = self.arguments.code, self.stored
        line = LINE_BYTES // np.dtype(c.stored).itemsize
        share = ceil_div(
            c.panel_start(vectors), line * ceil_div(self.reader.size, self.feed.height)
        )
        for number in code.loop(share):
            offset = c.panel_start(following) + (row * share + number) * line
            code.prefetch(self.arguments.packed[0], offset)
