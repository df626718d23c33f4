"""A float matrix product in which the adders do a third of the work.

    x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1

The last two terms belong to one row and to one output, so they are summed once. What is left takes
one multiply-add and two additions, for which some cores have units of their own. See Winograd, "A
New Algorithm for Inner Product" (1968).

Adding an input to a weight is accurate only if both are about as large. So the weights are
balanced when they are packed, and each row is scaled to a mean square of one. A band with a row
that cannot be (zeros, infinities, NaN, the ends of the range) is multiplied plainly.

A portable library shares its weights with CPUs that do not pair, so it keeps them as they are, and
each panel is balanced as it is first used.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import tir

from tvm_ext.ir.passes import is_disabled
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import INDEX, Index, as_expr, ceil_div, greatest, least
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, convert, literal, parts, pick, resized, splat
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.isa.product import Product, Run, StepLoader
from tvm_ext.kernels.loops.balancing import balance
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.panel import UPPER_HALVES, Panel

SWITCH = "PairedProducts"  # for `disabled_pass`
_ROW_CYCLES = 6
_BALANCING_CYCLES = 2  # for a vector of weights
_SIZES = 1e-12, 1e12  # of rows whose squares have neither lost bits nor overflowed
_SCALABLE = ("float32", "float16", UPPER_HALVES)  # stored dtypes that a power of two keeps


@dataclass(frozen=True)
class _Paired(Product):
    widest: int = 1

    def most_pixels(self, registers: int, vectors: int) -> int:
        return (registers - 2 * vectors - 4) // vectors if vectors <= self.widest else 0

    def multiply_run(
        self, sums: Sums, inputs: Run, weights: StepLoader, pixels: range | None = None
    ) -> None:
        code, steps = sums.code, len(inputs.offsets)
        if steps > 1:
            held = [code.registers(sums.registers.dtype, sums.vectors) for _ in range(2)]
            for vector in code.loop(sums.vectors, unroll=True):
                for step in range(2):
                    code.store(held[step], vector, weights(step, vector))
            for pixel in code.loop(sums.pixels, unroll=True):
                x = [code.hold(splat(inputs.load(step, pixel, 1), sums.lanes)) for step in range(2)]
                for vector in code.loop(sums.vectors, unroll=True):
                    left, right = (tir.Add(x[n], held[1 - n].load(vector)) for n in range(2))
                    slot = pixel * sums.vectors + vector
                    total = self.accumulate(sums.registers.load(slot), left, right)
                    code.store(sums.registers, slot, total)
        done = 2 if steps > 1 else 0
        rest = replace(inputs, offsets=inputs.offsets[done:])
        super().multiply_run(sums, rest, lambda step, vector: weights(done + step, vector))


def product_for(cpu: Cpu, c: Contraction) -> Product | None:
    """None if this CPU gains nothing from pairs, or the contraction has no such form.

    The weights' values have no say, since `load_params` may bring others.
    """
    pairing = cpu.core.pairing
    if not pairing or c.stored not in _SCALABLE or c.inner != c.lanes or is_disabled(SWITCH):
        return None
    return _Paired(pairing.step, run_steps=pairing.run_steps, widest=pairing.vectors)


def staged_together(c: Contraction) -> int:
    """The rows whose two sums each fill a vector."""
    return c.lanes // 2


def row_cycles(cpu: Cpu, c: Contraction) -> float:
    """What a row takes besides its tiles' steps."""
    pairing = cpu.core.pairing
    assert pairing
    return _ROW_CYCLES + pairing.staging_cycles * c.chunks + pairing.ending_cycles * c.vectors


def band_cycles(c: Contraction) -> float:
    """To balance the weights, where a band has to."""
    return _BALANCING_CYCLES * c.steps * c.vectors if c.strip else 0


def share(cpu: Cpu, c: Contraction) -> float:
    """Roughly, the time of a product in pairs over that of the plain one."""
    if not cpu.core.pairing or not product_for(cpu, c):
        return 1
    steps = cpu.core.step.products_per_cycle / cpu.core.pairing.step.products_per_cycle
    return steps + 2 * row_cycles(cpu, c) / (c.steps * c.vectors)


def size_bytes(c: Contraction, rows: int) -> int:
    """What a band takes of the stack."""
    return max(rows, c.lanes) * (c.pixel_bytes + 8)


def _room_size(c: Contraction) -> int:
    """The elements of a panel that is balanced at run time."""
    return c.panel_start(c.product.widest) if c.strip and isinstance(c.product, _Paired) else 0


def _firsts(c: Contraction, channels: int) -> np.ndarray:
    """The channels that are paired with the next one."""
    lane = np.arange(channels) % c.lanes
    return np.flatnonzero(((lane % c.product.run_steps == 0) & (lane + 1 < c.lanes))[:-1])


def pack(c: Contraction, weights: np.ndarray, vectors: int) -> list[np.ndarray]:
    """The panels, and one array: channels' gains, outputs' gains and w0 w1, and a bound.

    For strips, which are not balanced, the inverses of both kinds of gain follow.
    """
    firsts, matrix = _firsts(c, c.depth), weights.reshape(len(weights), -1)[:, : c.depth]
    signs = np.ones(c.depth, "float32")
    signs[firsts[1::2]] = -1  # so that the x0 x1 of a row cancel instead of adding up
    found = balance(matrix, signs)
    with np.errstate(all="ignore"):
        terms = (found.matrix[:, firsts] * found.matrix[:, firsts + 1]).sum(axis=1)
    pieces = (
        found.channel_gains,
        found.output_gains,
        -terms,
        [_SIZES[0] if found.is_even else np.inf],
    )
    inverses = [1 / np.where(gains, gains, 1) for gains in pieces[:2]] if c.strip else []
    factors = np.concatenate([np.pad(x, (0, -len(x) % c.lanes)) for x in (*pieces, *inverses)])
    stored, missing = matrix if c.strip else found.matrix, -c.depth % c.lanes
    whole = np.pad(stored, [(0, 0), (0, missing)]) if missing else stored
    return [*c.pack(whole, vectors), factors.astype("float32")]


class Pairs:
    """The scaled copy of a band of rows, and the tiles that multiply it."""

    def __init__(self, arguments: Arguments, c: Contraction, data: Formula, band: int) -> None:
        code, self.group = arguments.code, staged_together(c)
        self.arguments, self.code, self.contraction, self.data = arguments, code, c, data
        self.chunks, self.band = ceil_div(c.depth, c.lanes), max(band, self.group)
        self.staged = c.staging(code, 1, self.band)
        self.sizes, self.terms = (code.scratch("float32", self.band) for _ in range(2))
        self.odd_rows = code.variable(0)
        self.room = code.scratch("float32", _room_size(c)) if c.strip else None

    def _factors(self, vector: Index) -> Value:
        lanes = self.contraction.lanes
        return self.arguments.packed[-1].load(vector * lanes, lanes)

    def stage(self, image: Index, top: Index, rows: Index) -> None:
        code, c, count = self.code, self.contraction, self.group
        least_size = resized(self._factors(self.chunks + 2 * c.vectors), 1)
        odd, mark = code.variable(literal(0, "int32", count)), literal(1, "int32", count)
        low, high, mean, one = (literal(x, "float32", count) for x in (*_SIZES, 1 / c.depth, 1))
        for number in code.loop(ceil_div(rows, count)):
            first = code.hold(greatest(least(number * count, rows - count), 0))
            is_whole = isinstance(rows, int) and rows >= count
            sources = [first + n if is_whole else least(first + n, rows - 1) for n in range(count)]
            totals = self._copy(image, [code.hold(top + row) for row in sources], first)
            squares, crossed = parts(totals, count)
            size = code.hold(tir.sqrt(squares * mean))
            is_ordinary = tir.And(tir.GT(size, splat(least_size, count)), tir.LT(size, high))
            code.store(odd, 0, tir.Select(is_ordinary, odd.load(0), mark))
            size = code.hold(tir.Min(high, tir.Max(size, low)))  # in this order, never NaN
            scale = code.hold(tir.Div(one, size))
            code.store(self.sizes, first, size)
            code.store(self.terms, first, crossed * scale * scale)
            self._scale(first, [code.hold(part) for part in parts(scale, 1)])
        code.store(self.odd_rows, 0, convert(sum(parts(code.hold(odd.load(0)), 1)), INDEX))

    def _copy(self, image: Index, rows: Sequence[Index], first: Index) -> Value:
        """Times the channels' gains. Returns each row's sum of squares, then each one's x0 x1."""
        code, c, lanes = self.code, self.contraction, self.contraction.lanes
        sums, firsts = Sums(code, "float32", lanes, len(rows), 2).start(), set(_firsts(c, lanes))
        following = [lane + 1 if lane in firsts else lanes for lane in range(lanes)]
        for chunk in code.loop(self.chunks):
            gain = code.hold(self._factors(chunk))
            for number, row in enumerate(rows):
                place = Place(c.input_shape, (image, chunk, 0, row, 0), lanes)
                x = code.hold(self.arguments.value(self.data, place) * gain)
                code.store(self.staged.array, self.staged.locate(0, chunk, 0, first + number, 0), x)
                partner = pick([x, literal(0, "float32", lanes)], following)
                for slot, factor in ((number, x), (len(rows) + number, partner)):
                    code.store(sums.registers, slot, x * factor + sums.registers.load(slot))
        return sums.lane_totals()

    def _scale(self, first: Index, scales: Sequence[Value]) -> None:
        lanes, array = self.contraction.lanes, self.staged.array
        for chunk in self.code.loop(self.chunks):
            for row, scale in enumerate(scales):
                at = self.staged.locate(0, chunk, 0, first + row, 0)
                self.code.store(array, at, array.load(at, lanes) * splat(scale, lanes))

    def multiply(
        self, panel: Panel, first: Index, row: Index, tile: tuple[int, int], ending: Ending,
        *, plainly: bool,
    ) -> Sums:  # fmt: skip
        """The tile at a row of the band, and at the panel that starts with vector `first`."""
        code, c, start = self.code, self.contraction, (0, 0, 0, row)
        if self.room:
            with code.when(as_expr(row).equal(0)):
                self._balance(panel, self.room, first, tile[1])
            panel = Panel(self.room, 0, panel.dtype, panel.width, lookahead=panel.lookahead)
        sums, may_pair = Sums(code, "float32", c.lanes, *tile), self.odd_rows.load(0).equal(0)
        with code.when(plainly or tir.Not(may_pair)):
            plain = replace(c, product=self.arguments.cpu.float_product())
            plain.add_channels(sums.start(), self.staged, start, panel)
        if not plainly:
            with code.when(may_pair):
                for slot, term, vector in self._each(sums, self.terms, row):
                    own = self._factors(self.chunks + c.vectors + first + vector)
                    code.store(sums.registers, slot, own - term)
                c.add_channels(sums, self.staged, start, panel)
        for slot, size, vector in self._each(sums, self.sizes, row):
            total = sums.registers.load(slot) * size * self._factors(self.chunks + first + vector)
            bias = ending.start(first + vector)
            code.store(sums.registers, slot, total if bias is None else total + bias)
        return sums

    def _balance(self, panel: Panel, room: Array, first: Index, vectors: int) -> None:
        code, c = self.code, self.contraction
        inverses = self.chunks + 2 * c.vectors + 1
        for vector in code.loop(vectors, unroll=True):
            by_output = code.hold(self._factors(inverses + self.chunks + first + vector))
            for step in code.loop(c.steps):
                by_channel = self.arguments.packed[-1].load(inverses * c.lanes + step)
                weights = panel.load(step * panel.step_size(vectors), vector) * by_output
                at = (step * vectors + vector) * c.lanes
                code.store(room, at, weights * splat(by_channel, c.lanes))

    def _each(self, sums: Sums, by_row: Array, row: Index) -> Iterator[tuple[Index, Value, Index]]:
        """(slot, its row's value, vector) of each sum."""
        for pixel in self.code.loop(sums.pixels, unroll=True):
            value = splat(by_row.load(row + pixel), sums.lanes)
            for vector in self.code.loop(sums.vectors, unroll=True):
                yield pixel * sums.vectors + vector, value, vector
