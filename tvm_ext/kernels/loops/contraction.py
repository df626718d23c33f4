"""Summing over input channels: the part that convolutions and matrix products share.

Inputs are seen as (batch, chunk, row, column, inner channel), in any strides. Weights come as
(output channel, input channel, row tap, column tap) and are packed into panels, one for each
register tile's vectors, in the very order that they are read.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_ext.ir.index_map import Shape, View
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.ir.windows import Window
from tvm_ext.kernels.emit.code import LINE_BYTES, Array, Code
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, ceil_div, quotient
from tvm_ext.kernels.emit.places import locate
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value
from tvm_ext.kernels.isa.product import Product, Run
from tvm_ext.kernels.kernel import Kernel, result_workload
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.window import live_taps, row_tiles, window_workload

_CHUNK, _COLUMN, _INNER = 1, 3, 4
_MOST_PREFETCHES = 16  # between two runs; more would wait for each other


@dataclass(frozen=True)
class Source:
    array: Array
    view: View
    shape: Shape

    @staticmethod
    def scratch(code: Code, dtype: str, shape: Shape) -> "Source":
        return Source(code.scratch(dtype, math.prod(shape)), View.whole(math.prod(shape)), shape)

    def locate(self, *position: Index) -> Index:
        return locate(self.view, self.shape, position)

    def stride(self, axis: int) -> int:
        return self.view.stride(self.shape, axis) or 0


@dataclass(frozen=True)
class Lookahead:
    """Fetches the next panel of weights from memory, a little with each run of this one."""

    weights: Array
    cursor: Array
    lines: int

    def advance(self, code: Code) -> None:
        line = LINE_BYTES // np.dtype(self.weights.dtype).itemsize
        start = code.hold(self.cursor.load(0))
        for number in code.loop(self.lines, unroll=True):
            code.prefetch(self.weights, start + number * line)
        code.store(self.cursor, 0, start + self.lines * line)


@dataclass(frozen=True)
class Contraction:
    product: Product
    batch: int
    window: Window
    lanes: int
    chunks: int  # of the input, over all groups
    inner: int
    channels: int  # of one group's input that count; later ones have only zero weights
    vectors: int  # of the output, over all groups
    groups: int = 1

    @property
    def padded_inner(self) -> int:
        return ceil_div(self.inner, self.product.depth) * self.product.depth

    @property
    def depth(self) -> int:
        """The channels that are summed at each tap, with the padding that the instruction needs."""
        whole, rest = divmod(self.channels, self.inner)
        return whole * self.padded_inner + ceil_div(rest, self.product.depth) * self.product.depth

    @property
    def steps(self) -> int:
        return self.window.taps * self.depth // self.product.depth

    @property
    def run_chunks(self) -> int:
        """The chunks that the innermost loop takes at once."""
        return max(self.product.run_steps * self.product.depth // self.padded_inner, 1)

    @property
    def cycles(self) -> float:
        return self.window.pixels * self.vectors * (self.steps / 2 + 2)

    @property
    def weight_bytes(self) -> int:
        return self.panel_start(self.vectors) * np.dtype(self.product.weight).itemsize

    @property
    def pixel_bytes(self) -> int:
        return self.chunks * self.padded_inner * np.dtype(self.product.data).itemsize

    @property
    def arrays(self) -> int:
        """How many arrays `pack` returns."""
        return 2 if self.product.shift else 1

    def using(self, product: Product) -> "Contraction":
        c, columns = replace(self, product=product), self.window.columns
        shape = columns.outputs, c.depth // product.depth, c.padded_inner * columns.stride
        return replace(c, product=product.fitted(*shape))

    def panel_start(self, vector: Index) -> Index:
        return vector * (self.window.taps * self.depth * self.lanes)

    @property
    def input_shape(self) -> Shape:
        rows, columns = self.window
        return (self.batch, self.chunks, rows.size, columns.size, self.inner)

    @property
    def output_shape(self) -> Shape:
        rows, columns = self.window
        return (self.batch, self.vectors, rows.outputs, columns.outputs, self.lanes)

    def workload(self) -> dict[str, Any]:
        return {
            "channels": self.channels,
            "input_block": self.inner,
            "units": self.vectors * self.lanes,
            "groups": self.groups,
            "factors": self.product.weight,
            **window_workload(self.window),
        }

    def pack(self, weights: np.ndarray, vectors: int) -> list[np.ndarray]:
        product, outputs, taps = self.product, self.vectors * self.lanes, self.window.taps
        by_chunk = weights.reshape(len(weights), -1, self.inner, taps)
        if (outputs, self.padded_inner) != (len(weights), self.inner):
            extra = (outputs - len(weights), 0, self.padded_inner - self.inner, 0)
            by_chunk = np.pad(by_chunk, [(0, amount) for amount in extra])
        used = by_chunk.reshape(outputs, -1, taps)[:, : self.depth]
        packed = np.empty(self.panel_start(self.vectors), product.weight)
        for first in range(0, self.vectors, vectors):
            panel = used[first * self.lanes : (first + vectors) * self.lanes]
            steps = panel.reshape(len(panel), -1, product.depth, taps).transpose(3, 1, 0, 2)
            steps = product.arrange(steps)
            packed[self.panel_start(first) :][: panel.size].reshape(steps.shape)[...] = steps
        if not product.shift:
            return [packed]
        return [packed, (-product.shift * used.sum((1, 2), dtype="int64")).astype("int32")]

    def reads_in_place(self, data: Formula) -> bool:
        """Whether the loops can read the input where it is, rather than from a staged copy."""
        product, shape = self.product, self.input_shape
        if (load := data.shifted_load(product.data, product.shift)) is None:
            return False
        chunk, column, inner = (load[1].stride(shape, a) for a in (_CHUNK, _COLUMN, _INNER))
        if None in (column, inner) or (chunk is None and self.run_chunks > 1):
            return False
        if product.data == "float32":
            return True
        # Integers must lie as a staged copy's would, and no tap may be skipped as padding.
        whole = product.data in BYTE_DTYPES and self.inner == self.padded_inner and inner == 1
        return whole and column in (0, self.inner) and not any(a.is_padded for a in self.window)

    def staging(self, code: Code, rows: int, columns: int) -> Source:
        shape = (1, self.chunks, rows, columns, self.padded_inner)
        return Source.scratch(code, self.product.data, shape)

    def lookahead(
        self, code: Code, weights: Array, end: Index, vectors: int, tiles: int
    ) -> Lookahead | None:
        """Spread the panel that starts at element `end` over this many tiles."""
        lines = self.weight_bytes * vectors // self.vectors // LINE_BYTES
        runs = tiles * self.window.taps * (self.channels // self.inner // self.run_chunks)
        if not runs or lines > _MOST_PREFETCHES * runs:
            return None
        return Lookahead(weights, code.variable(end), ceil_div(lines, runs))

    def start(
        self, code: Code, packed: Sequence[Array], first: Index, pixels: int, vectors: int,
        ending: Ending | None = None,
    ) -> Sums:  # fmt: skip
        def initial(vector: Index) -> Value | None:
            at = (first + vector) * self.lanes
            correction = packed[1].load(at, self.lanes) if self.product.shift else None
            return ending.start(first + vector, correction) if ending else correction

        return self.product.sums(code, self.lanes, pixels, vectors).start(initial)

    def add_channels(
        self, sums: Sums, source: Source, start: Sequence[Index], weights: Array, offset: Index,
        *, pixels: range | None = None, lookahead: Lookahead | None = None,
    ) -> None:  # fmt: skip
        """Add one tap, whose first input is at (image, chunk, row, column)."""
        code, depth = sums.code, self.product.depth
        pixel_stride = source.stride(_COLUMN) * self.window.columns.stride
        inner_stride, vector = source.stride(_INNER), self.lanes * depth
        image, first_chunk, row, column = start
        step_size, span = sums.vectors * vector, self.run_chunks * self.padded_inner
        places = (divmod(step * depth, self.padded_inner) for step in range(self.product.run_steps))
        offsets = [chunk * source.stride(_CHUNK) + inner * inner_stride for chunk, inner in places]
        for channel, count in code.pieces(self.depth, span):
            chunk = first_chunk + quotient(channel, self.padded_inner)
            inputs = code.hold(source.locate(image, chunk, row, column, 0))
            panel = code.hold(offset + channel * (sums.vectors * self.lanes))
            if lookahead and count == span:
                lookahead.advance(code)
            for step, steps in code.pieces(count // depth, len(offsets)):
                x = code.hold(inputs + step * (depth * inner_stride))
                w = code.hold(panel + step * step_size)
                self.product.multiply_run(
                    sums,
                    Run(source.array, x, pixel_stride, offsets[:steps]),
                    lambda s, v: weights.load(w + (s * step_size + v * vector), vector),
                    pixels,
                )

    def row(
        self, code: Code, source: Source, window: Window, packed: Sequence[Array],
        start: tuple[Index, Index, Index], tile: tuple[int, int], ending: Ending,
        lookahead: Lookahead | None = None,
    ) -> Iterator[tuple[Index, Index, Value]]:  # fmt: skip
        """(vector, column, sum) along the output row at (image, first vector, row).

        `window` is this contraction's, or the one for its staged input.
        """
        (image, first, y), (width, vectors) = start, tile
        group = quotient(first, self.vectors // self.groups) if self.groups > 1 else 0
        chunk = group * (self.chunks // self.groups)
        tap_size = self.depth * vectors * self.lanes
        for x, pixels, taps in row_tiles(code, window.columns, width):
            sums = self.start(code, packed, first, pixels, vectors, ending)
            for i in live_taps(code, window.rows, y):
                for live, run in itertools.groupby(range(len(taps)), taps.__getitem__):
                    alike = list(run)
                    for j in code.loop(alike[-1] + 1, alike[0]) if live else ():
                        column = window.columns.source(x, j)
                        if len(taps) > 1:  # inputs kept for the next tap would spill the tile
                            column = code.opaque(column)
                        at = (image, chunk, window.rows.source(y, i), column)
                        offset = self.panel_start(first) + (i * len(taps) + j) * tap_size
                        self.add_channels(
                            sums, source, at, packed[0], offset, pixels=live, lookahead=lookahead
                        )
            for pixel, vector, total in ending.drain(sums):
                yield first + vector, x + pixel, total


@dataclass(frozen=True)
class ContractionKernel(Kernel):
    """One contraction, between a formula for its input and one for its result."""

    contraction: Contraction
    data: Formula
    epilogue: Formula

    def workload(self) -> dict[str, Any]:
        own = {"batch": self.contraction.batch, "input": self.data.operators}
        return own | self.contraction.workload() | result_workload(self.epilogue)
