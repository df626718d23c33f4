"""Summing over input channels: the part that convolutions and matrix products share.

Inputs are seen as (batch, chunk, row, column, inner channel), in any strides. Weights come as
(output channel, input channel, row tap, column tap) and are packed into panels, one for each
register tile's vectors, in the very order that they are read. For a portable library they are cut
into strips instead, which are the same for every tile and every width of vector.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tvm_ext.ir.index_map import Shape, View
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.ir.sizes import most
from tvm_ext.ir.windows import Window
from tvm_ext.kernels.emit.code import LINE_BYTES, Array, Code
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, ceil_div, least, quotient
from tvm_ext.kernels.emit.places import locate
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value
from tvm_ext.kernels.isa.product import Product, Run
from tvm_ext.kernels.kernel import Kernel, result_workload
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.panel import OFFSET_BYTES, Lookahead, Panel, as_stored
from tvm_ext.kernels.loops.window import Taps, live_taps, row_tiles, window_workload

_CHUNK, _ROW, _COLUMN, _INNER = 1, 2, 3, 4
_MOST_PREFETCHES = 16  # between two runs; more would wait for each other
_CHEAPER_THAN_A_LOOP = 4  # prefetches, where their number would depend on a free length
_MOST_UNROLLED = 128  # vectors of weights in a reduction that LLVM may unroll whole
_FEW_PLANES = 4  # of an NCHW input; a loop over three ran at half the peak on Zen 5
_SAMPLED_VECTORS = 16  # whose weights choose among a product's variants
_MOST_FOLDED = 6  # vectors
_STACKING_CYCLES = 1.5  # to widen a vector of weights onto the stack


@dataclass(frozen=True)
class Source:
    array: Array
    view: View
    shape: Shape
    top: Index = 0  # the first of the input's rows that it holds
    is_far: bool = False  # beyond the L2 cache, and read in more streams than a core follows

    @staticmethod
    def scratch(code: Code, dtype: str, shape: Shape) -> "Source":
        return Source(code.scratch(dtype, math.prod(shape)), View.whole(math.prod(shape)), shape)

    def locate(self, *position: Index) -> Index:
        if not (isinstance(self.top, int) and self.top == 0):
            position = (*position[:_ROW], position[_ROW] - self.top, *position[_COLUMN:])
        return locate(self.view, self.shape, position)

    def stride(self, axis: int) -> int:
        return self.view.stride(self.shape, axis) or 0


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
    narrow: str = ""  # the dtype of the weights in the library, unless it is the product's
    strip: int = 0  # vectors that lie together in the library; 0 if those of a tile do

    @cached_property
    def padded_inner(self) -> int:
        return ceil_div(self.inner, self.product.depth) * self.product.depth

    @cached_property
    def depth(self) -> int:
        """The channels that are summed at each tap, with the padding that the instruction needs."""
        whole, rest = divmod(self.channels, self.inner)
        return whole * self.padded_inner + ceil_div(rest, self.product.depth) * self.product.depth

    @cached_property
    def steps(self) -> int:
        return self.window.taps * self.depth // self.product.depth

    @property
    def run_chunks(self) -> int:
        """The chunks that the innermost loop takes at once."""
        return max(self.product.run_steps * self.product.depth // self.padded_inner, 1)

    @property
    def has_even_runs(self) -> bool:
        """Whether every run of a tap but the last has the product's `run_steps`."""
        return self.channels <= self.inner or self.padded_inner.bit_count() == 1

    @property
    def cycles(self) -> float:
        return most(self.window.pixels) * self.vectors * (self.steps / 2 + 2)

    @cached_property
    def weight_bytes(self) -> int:
        return self.panel_start(self.vectors) * np.dtype(self.stored).itemsize

    @property
    def stored(self) -> str:
        return self.narrow or self.product.weight

    @cached_property
    def pixel_bytes(self) -> int:
        return self.chunks * self.padded_inner * np.dtype(self.product.data).itemsize

    @property
    def arrays(self) -> int:
        """How many arrays `pack` returns."""
        return 1 + bool(self.product.shift or self.narrow == OFFSET_BYTES) + self.product.has_risks

    def using(self, product: Product) -> "Contraction":
        c, columns = replace(self, product=product), self.window.columns
        steps = c.depth // product.depth if c.has_even_runs else 1
        shape = most(columns.outputs), steps, c.padded_inner * columns.stride
        return replace(c, product=product.fitted(*shape))

    def holding(self, weights: np.ndarray, stored: str) -> "Contraction":
        """With the product's best variant for these weights, which are stored in this dtype."""
        narrow = "" if stored == self.product.weight else stored
        if not self.has_even_runs or self.product.weight != "int8":
            return replace(self, narrow=narrow)
        sample = self._steps(self._used(weights[: _SAMPLED_VECTORS * self.lanes]))
        return replace(self, product=self.product.proven_by(sample, self.lanes), narrow=narrow)

    def may_fold(self, units: int, data: Formula) -> bool:
        """Whether a float result ends in half a vector, and that is a fair share of it."""
        if self.vectors > _MOST_FOLDED or units > self.vectors * self.lanes - self.lanes // 2:
            return False
        if self.reads_in_place(data) and data.loads[0][1].stride(self.input_shape, _INNER) != 1:
            return False
        return self.inner > 1 and self.steps >= self.lanes

    def panel_start(self, vector: Index) -> Index:
        return vector * (self.window.taps * self.depth * self.lanes)

    def stored_panels(self, vectors: int) -> Iterator[tuple[int, int]]:
        """The first vector and the count of each piece that is packed as one."""
        for first in range(0, self.vectors, self.strip or vectors):
            yield first, self.strip or min(vectors, self.vectors - first)

    def units(self, weights: np.ndarray, first: int, count: int) -> np.ndarray:
        """The outputs of these vectors, with zeros where the last strip has too few."""
        some = weights[first * self.lanes :][: count * self.lanes]
        missing = count * self.lanes - len(some)
        return np.pad(some, [(0, missing), *[(0, 0)] * (some.ndim - 1)]) if missing else some

    @property
    def stored_size(self) -> int:
        return self.panel_start(self.vectors + -self.vectors % (self.strip or 1))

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
        """The panels; what sums start from, or the weights' zero points; and the runs' risks."""
        product, used, extras = self.product, self._used(weights), []
        if product.shift:
            extras.append((-product.shift * used.sum((1, 2), dtype="int64")).astype("int32"))
        if self.narrow == OFFSET_BYTES:
            zeros = -used.min((1, 2), initial=0)
            used = used + zeros[:, None, None]
            as_step = zeros.astype(product.weight).repeat(product.depth)
            extras.append(product.arrange(as_step.reshape(1, 1, -1, product.depth)).reshape(-1))
        packed = np.empty(self.stored_size, self.stored)
        for first, count in self.stored_panels(vectors):
            panel = self.units(used, first, count)
            arranged = as_stored(product.arrange(self._steps(panel)), self.narrow)
            packed[self.panel_start(first) :][: panel.size].reshape(arranged.shape)[...] = arranged
        return [packed, *extras] + ([self._risks(used, vectors)] if product.has_risks else [])

    def _risks(self, used: np.ndarray, vectors: int) -> np.ndarray:
        product, width = self.product, self.lanes * self.product.depth
        risks = np.zeros(self.panel_start(self.vectors) // width, "int8")
        for first in range(0, self.vectors, vectors):
            steps = self._steps(used[first * self.lanes : (first + vectors) * self.lanes])
            flags = risks[self.panel_start(first) // width :][: steps.size // width]
            by_step = flags.reshape(*steps.shape[:2], -1)
            by_step[:, :: product.run_steps, 0] = product.risky_runs(steps).any(axis=2)
        return risks

    def _used(self, weights: np.ndarray) -> np.ndarray:
        """As (output, channel, tap), padded to whole vectors and steps."""
        missing, taps = -len(weights) % self.lanes, self.window.taps
        by_chunk = weights.reshape(len(weights), -1, self.inner, taps)
        if missing or self.padded_inner != self.inner:
            extra = (missing, 0, self.padded_inner - self.inner, 0)
            by_chunk = np.pad(by_chunk, [(0, amount) for amount in extra])
        return by_chunk.reshape(len(by_chunk), -1, taps)[:, : self.depth]

    def _steps(self, used: np.ndarray) -> np.ndarray:
        """As (tap, step, output, depth)."""
        shape = (len(used), -1, self.product.depth, self.window.taps)
        return used.reshape(shape).transpose(3, 1, 0, 2)

    @property
    def skips_padding(self) -> bool:
        """Whether integer taps on the padding are left out. A shift would make them count."""
        product = self.product
        return product.skips_padding and not product.shift and self.inner == self.lanes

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
        # Integers must lie as a staged copy's would.
        is_plain = product.data in BYTE_DTYPES or self.skips_padding
        whole = is_plain and self.inner == self.padded_inner and inner == 1
        needs_padding = any(a.is_padded for a in self.window) and not self.skips_padding
        return whole and column in (0, self.inner) and not needs_padding

    def is_scattered(self, source: Source) -> bool:
        """Whether a tile reads a few lines from each of several chunks."""
        return self.chunks > 1 and self.inner == self.lanes == source.stride(_COLUMN)

    def staging(self, code: Code, rows: int, columns: int) -> Source:
        shape = (1, self.chunks, rows, columns, self.padded_inner)
        return Source.scratch(code, self.product.data, shape)

    def lookahead(
        self, code: Code, weights: Array, end: Index, vectors: int, tiles: Index
    ) -> Lookahead | None:
        """Spread the panel that starts at element `end` over this many tiles."""
        lines = self.weight_bytes * vectors // self.vectors // LINE_BYTES
        runs = self.window.taps * (self.channels // self.inner // self.run_chunks)
        if not runs:
            return None
        if isinstance(tiles, int):
            fewest = runs * tiles / self.product.most_runs_per_line
            if not fewest <= lines <= _MOST_PREFETCHES * runs * tiles:
                return None
        count = ceil_div(vectors, self.strip) if self.strip else 1
        strips = tuple(self.panel_start(number * self.strip) for number in range(count))
        if not isinstance(tiles, int) and lines <= _CHEAPER_THAN_A_LOOP * runs:
            line = LINE_BYTES // np.dtype(self.stored).itemsize
            stride = code.hold(quotient(tiles + (line - 1), tiles))
            fixed = ceil_div(lines, count * runs)
            return Lookahead(weights, code.variable(end), fixed, strips, stride)
        each = quotient(ceil_div(lines, count) + runs * tiles - 1, runs * tiles)
        each = code.hold(least(each, ceil_div(_MOST_PREFETCHES, count)))
        return Lookahead(weights, code.variable(end), each, strips)

    def panel(
        self, packed: Sequence[Array], first: Index, lookahead: Lookahead | None = None
    ) -> Panel:
        """The weights from this vector on, where the library has them."""
        zeros = packed[1] if self.narrow == OFFSET_BYTES else None
        risks = packed[self.arrays - 1] if self.product.has_risks else None
        kind = self.product.weight, self.lanes * self.product.depth
        start, strips = self.panel_start(first), (self.strip, self.steps)
        return Panel(packed[0], start, *kind, zeros, first, risks, lookahead, *strips)

    def widening(self, vectors: int, tiles: int, room_bytes: int) -> tuple[float, bool]:
        """The cycles that widening adds to this many tiles, and whether it is onto the stack."""
        if not self.narrow:
            return 0, False
        is_float = self.product.weight == "float32"
        in_registers = tiles * (1 + is_float + (self.narrow == OFFSET_BYTES)) / 2
        size_bytes = self.panel_start(vectors) * np.dtype(self.product.weight).itemsize
        stacks = size_bytes <= room_bytes and in_registers > 2 * _STACKING_CYCLES
        return self.vectors * self.steps * (_STACKING_CYCLES if stacks else in_registers), stacks

    def room(self, code: Code, vectors: int, tiles: int, room_bytes: int) -> Array | None:
        """Scratch for a widened panel, if this many tiles gain from one."""
        _, stacks = self.widening(vectors, tiles, room_bytes)
        return code.scratch(self.product.weight, self.panel_start(vectors)) if stacks else None

    def start(
        self, code: Code, packed: Sequence[Array], first: Index, pixels: int, vectors: int,
        ending: Ending | None = None,
    ) -> Sums:  # fmt: skip
        def initial(vector: Index) -> Value | None:
            at = (first + vector) * self.lanes
            correction = packed[1].load(at, self.lanes) if self.product.shift else None
            return ending.start(first + vector, correction) if ending else correction

        is_last = isinstance(first, int) and first + vectors == self.vectors
        make = self.product.last_sums if is_last else self.product.sums
        return make(code, self.lanes, pixels, vectors).start(initial)

    def add_channels(
        self, sums: Sums, source: Source, start: Sequence[Index], panel: Panel, offset: Index = 0,
        *, pixels: range | None = None, hides: bool = False, tap: Index = 0,
    ) -> None:  # fmt: skip
        """Add this tap of a row, whose first input is at (image, chunk, row, column)."""
        code, depth = sums.code, self.product.depth
        pixel_stride = source.stride(_COLUMN) * self.window.columns.stride
        inner_stride = source.stride(_INNER)
        image, first_chunk, row, column = start
        step_size, span = panel.step_size(sums.vectors), self.run_chunks * self.padded_inner
        places = (divmod(step * depth, self.padded_inner) for step in range(self.product.run_steps))
        offsets = [chunk * source.stride(_CHUNK) + inner * inner_stride for chunk, inner in places]
        if self.product.hides_weights and self.steps * sums.vectors <= _MOST_UNROLLED:
            offset = code.opaque(offset)
        for channel, count in code.pieces(self.depth, span):
            chunk = first_chunk + quotient(channel, self.padded_inner)
            inputs = (code.opaque if hides else code.hold)(
                source.locate(image, chunk, row, column, 0)
            )
            weights = code.hold(offset + channel * (step_size // depth))
            for distance in self._next_tile(source, sums.pixels, tap) if source.is_far else ():
                code.prefetch(source.array, inputs + distance)
            if panel.lookahead and count == span:
                panel.lookahead.advance(code)
            unroll = inner_stride > 1 and count <= _FEW_PLANES
            for step, steps in code.pieces(count // depth, len(offsets), unroll=unroll):
                x = code.hold(inputs + step * (depth * inner_stride))
                w = code.hold(weights + step * step_size)
                run = Run(source.array, x, pixel_stride, offsets[:steps])
                risk = panel.risk(w, sums.vectors) if steps > 1 else None
                for product in self.product.variants(code, risk):
                    product.multiply_run(
                        sums, run, lambda s, v: panel.load(w + s * step_size, v), pixels
                    )

    def _next_tile(self, source: Source, pixels: int, tap: Index) -> list[Index]:
        """From a tap's first input to its share of the cache lines that the next tile adds."""
        columns, pixel = self.window.columns, source.stride(_COLUMN)
        line = LINE_BYTES // np.dtype(self.product.data).itemsize
        step = pixels * columns.stride * pixel
        share = line * ceil_div(step, line * columns.taps)
        first = step + (columns.span() - 1) * pixel + tap * (share - columns.dilation * pixel)
        return [first + offset for offset in range(0, share, line)]

    def row(
        self, code: Code, source: Source, window: Window, packed: Sequence[Array],
        start: tuple[Index, Index, Index], tile: tuple[int, int], ending: Ending,
        panel: Panel | None = None,
    ) -> Iterator[tuple[Index, Index, Value]]:  # fmt: skip
        """(vector, column, sum) along the output row at (image, first vector, row).

        `window` is this contraction's, or the one for its staged input.
        """
        (_, first, _), (width, vectors) = start, tile
        panel = panel or self.panel(packed, first)
        for x, pixels, taps in row_tiles(code, window.columns, width):
            sums = self.start(code, packed, first, pixels, vectors, ending)
            self.add_window(sums, source, window, (*start, x), taps, panel)
            for pixel, vector, total in ending.drain(sums):
                yield first + vector, x + pixel, total

    def add_window(
        self, sums: Sums, source: Source, window: Window, start: Sequence[Index], taps: Taps,
        panel: Panel, weight_row: Callable[[Index], Index] = lambda tap: tap,
    ) -> None:  # fmt: skip
        """Add all the taps of the tile at (image, first vector, row, column)."""
        code, (image, first, y, x) = sums.code, start
        group = quotient(first, self.vectors // self.groups) if self.groups > 1 else 0
        chunk = group * (self.chunks // self.groups)
        tap_size = self.depth // self.product.depth * panel.step_size(sums.vectors)
        # Inputs that LLVM kept for the next tap would spill.
        hides = len(taps) > 1 and self.product.loads_single_pixels
        for i in live_taps(code, window.rows, y):
            for live, run in itertools.groupby(range(len(taps)), taps.__getitem__):
                alike = list(run)
                for j in code.loop(alike[-1] + 1, alike[0]) if live else ():
                    at = (image, chunk, window.rows.source(y, i), window.columns.source(x, j))
                    offset = (weight_row(i) * len(taps) + j) * tap_size
                    self.add_channels(
                        sums, source, at, panel, offset, pixels=live, hides=hides, tap=j
                    )


@dataclass(frozen=True)
class ContractionKernel(Kernel):
    """One contraction, between a formula for its input and one for its result."""

    contraction: Contraction
    data: Formula
    epilogue: Formula

    @cached_property
    def is_staged(self) -> bool:
        return not self.contraction.reads_in_place(self.data)

    def workload(self) -> dict[str, Any]:
        own = {"batch": self.contraction.batch, "input": self.data.operators}
        return own | self.contraction.workload() | result_workload(self.epilogue)
