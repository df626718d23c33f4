"""A convolution that is computed row by row, just before a sliding window needs its rows."""

import numpy as np

from tvm_ext.ir.windows import Axis, Window
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import LINE_BYTES
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, ceil_div, quotient, remainder
from tvm_ext.kernels.emit.vectors import Value
from tvm_ext.kernels.isa.depthwise import Depthwise
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.loops.contraction import Source
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.form import Form, Progress, under


def _length(form: Form, reader: Axis) -> int:
    return min(reader.span() + form.height - 1, reader.size)


class Ring:
    """The last rows that the convolution has made, for one slab of its output vectors."""

    def __init__(
        self, arguments: Arguments, schedule: Schedule, form: Form, data: Formula,
        epilogue: Formula, *, reader: Window, step: Depthwise, slab: int,
    ) -> None:  # fmt: skip
        code, c = arguments.code, form.contraction
        self.arguments, self.schedule, self.form, self.contraction = arguments, schedule, form, c
        self.reader, self.step, self.slab = reader.rows, step, slab
        self.ending = Ending(arguments, epilogue, c.output_shape, c.product.total)
        self.length = _length(form, reader.rows)
        shape = (slab, self.length, reader.columns.size, c.lanes)
        self.rows = Source.scratch(code, step.data, shape)
        self.progress, self.maker = (
            Progress(code, form.height),
            form.maker(arguments, data, schedule),
        )

    @staticmethod
    def size_bytes(
        form: Form, schedule: Schedule, reader: Window, step: Depthwise, slab: int
    ) -> int:
        elements = slab * _length(form, reader.rows) * reader.columns.size * form.contraction.lanes
        return form.size_bytes(schedule) + elements * np.dtype(step.data).itemsize

    def load(self, vector: Index, y: Index, x: Index, pixels: int) -> Value:
        """Encoded for the reader's step. `vector` counts from the start of the slab."""
        return self.rows.array.load(self._locate(vector, y, x), pixels * self.contraction.lanes)

    def _locate(self, vector: Index, y: Index, x: Index) -> Index:
        row = remainder(y, self.length) if self.length < self.reader.size else y
        return self.rows.locate(vector, row, x, 0)

    def fill(self, image: Index, number: Index, y: Index) -> None:
        """Compute those rows of slab `number` under the reader's row `y` that are not here yet."""
        code, c, vectors = self.arguments.code, self.contraction, self.schedule.vectors
        for row in self.progress.missing(
            image * c.vectors + number, under(self.reader, (y, y + 1))
        ):
            self.maker.stage_rows(image, row)
            if self.slab == c.vectors:
                for first, count in code.pieces(c.vectors, vectors):
                    self._compute(image, row, first, count, base=0)
            else:
                for first, count in code.piece(number, c.vectors, vectors):
                    if self.form.height < self.reader.size:
                        self._prefetch(first + count, count, quotient(row, self.form.height))
                    self._compute(image, row, first, count, base=first)

    def _compute(self, image: Index, row: Index, first: Index, vectors: int, base: Index) -> None:
        code, tile = self.arguments.code, (self.schedule.pixels, vectors)
        for vector, y, x, total in self.maker.rows(image, first, row, 0, tile, self.ending):
            value = self.ending.value((image, vector, y, x, 0), total, self.step.total)
            code.store(self.rows.array, self._locate(vector - base, y, x), self.step.encode(value))

    def _prefetch(self, following: Index, vectors: int, group: Index) -> None:
        """With each group of rows, fetch a share of the next slab's weights."""
        code, c = self.arguments.code, self.form.stored
        line = LINE_BYTES // np.dtype(c.stored).itemsize
        share = ceil_div(
            c.panel_start(vectors), line * ceil_div(self.reader.size, self.form.height)
        )
        for number in code.loop(share):
            offset = c.panel_start(following) + (group * share + number) * line
            code.prefetch(self.arguments.packed[0], offset)
