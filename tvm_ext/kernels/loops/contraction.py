"""Summing over input channels: the part that convolutions and matrix products share.

Inputs are seen as (batch, chunk, row, column, inner channel), in any strides. Weights come as
(output channel, input channel, row tap, column tap) and are packed into panels, one for each
register tile's vectors, in the very order that they are read.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_ext.ir.index_map import Shape, View
from tvm_ext.ir.windows import Window
from tvm_ext.kernels.emit.code import LINE_BYTES, Array, Code
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, ceil_div, quotient
from tvm_ext.kernels.emit.places import locate
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value
from tvm_ext.kernels.isa.product import Product
from tvm_ext.kernels.kernel import Kernel, result_workload
from tvm_ext.kernels.loops.window import live_taps, row_tiles, window_workload

_COLUMN, _INNER = 3, 4
_MOST_PREFETCHES = 16  # between two chunks; more would wait for each other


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
    """Fetches the next panel of weights from memory, a little with each chunk of this one."""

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
            packed[self.panel_start(first) :][: panel.size].reshape(steps.shape)[...] = steps
        if not product.shift:
            return [packed]
        return [packed, (-product.shift * used.sum((1, 2), dtype="int64")).astype("int32")]

    def reads_in_place(self, data: Formula) -> bool:
        """Whether the loops can read the input where it is, rather than from a staged copy."""
        if data.plain_load is None or self.product.data != "float32":
            return False
        view, shape = data.plain_load[1], self.input_shape
        return None not in (view.stride(shape, _COLUMN), view.stride(shape, _INNER))

    def staging(self, code: Code, rows: int, columns: int) -> Source:
        shape = (1, self.chunks, rows, columns, self.padded_inner)
        return Source.scratch(code, self.product.data, shape)

    def lookahead(
        self, code: Code, weights: Array, end: Index, vectors: int, tiles: int
    ) -> Lookahead | None:
        """Spread the panel that starts at element `end` over this many tiles."""
        lines = self.weight_bytes * vectors // self.vectors // LINE_BYTES
        chunks = tiles * self.window.taps * (self.channels // self.inner)
        if not chunks or lines > _MOST_PREFETCHES * chunks:
            return None
        return Lookahead(weights, code.variable(end), ceil_div(lines, chunks))

    def start(
        self, code: Code, packed: Sequence[Array], first: Index, pixels: int, vectors: int
    ) -> Sums:
        sums = Sums(code, self.product.total, self.lanes, pixels, vectors)
        if not self.product.shift:
            return sums.start()
        return sums.start(lambda v: packed[1].load((first + v) * self.lanes, self.lanes))

    def add_channels(
        self, sums: Sums, source: Source, start: Sequence[Index], weights: Array, offset: Index,
        *, pixels: range | None = None, lookahead: Lookahead | None = None,
    ) -> None:  # fmt: skip
        """Add one tap, whose first input is at (image, chunk, row, column)."""
        code, depth = sums.code, self.product.depth
        pixel_stride = source.stride(_COLUMN) * self.window.columns.stride
        inner_stride, vector = source.stride(_INNER), self.lanes * depth
        image, first_chunk, row, column = start
        for channel, count in code.pieces(self.depth, self.padded_inner):
            chunk = first_chunk + quotient(channel, self.padded_inner)
            inputs = code.hold(source.locate(image, chunk, row, column, 0))
            panel = code.hold(offset + channel * (sums.vectors * self.lanes))
            if lookahead and count == self.padded_inner:
                lookahead.advance(code)
            for step in code.loop(count // depth):
                x = code.hold(inputs + step * (depth * inner_stride))
                w = code.hold(panel + step * (sums.vectors * vector))
                self.product.multiply_add(
                    sums,
                    lambda p: source.array.load(x + p * pixel_stride, depth),
                    lambda v: weights.load(w + v * vector, vector),
                    pixels,
                )

    def row(
        self, code: Code, source: Source, window: Window, packed: Sequence[Array],
        start: tuple[Index, Index, Index], tile: tuple[int, int], cost: int,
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
            sums = self.start(code, packed, first, pixels, vectors)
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
            for pixel, vector, total in sums.drain(cost):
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
