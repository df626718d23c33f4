"""Products of bytes on cores with the dot-product or the i8mm extension."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.indices import Index, ceil_div
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import (
    Value,
    lanes_of,
    literal,
    pick,
    reinterpret,
    vector_type,
)
from tvm_ext.kernels.isa.neon.instructions import LANES, VECTOR_BYTES
from tvm_ext.kernels.isa.neon.products import Element, ElementCost, Integers
from tvm_ext.kernels.isa.product import Product, Run, StepLoader


@dataclass(frozen=True)
class Sdot(Integers):
    matrix_cost: ElementCost | None = field(kw_only=True)  # of smmla, if the CPU has it

    def fitted(self, pixels: int, steps: int, pixel_stride: int) -> Product:
        if self.matrix_cost is None or pixels < 2 or steps < 2:
            return super().fitted(pixels, steps, pixel_stride)
        own = replace(self, cost=self.matrix_cost, matrix_cost=None, run_steps=8)
        return _Smmla(**vars(own)).fitted(pixels, steps, pixel_stride)

    def spread(self, vector: Value, start: int) -> Value:
        return reinterpret(pick([_words(vector)], [start // 4] * LANES), "int8x16")

    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        return self.call("sdot", total.dtype, total, weights, spread)


class _Smmla(Sdot):
    """Two pixels times two outputs over eight channels, so it takes two steps at once."""

    instructions_per_step = 0.5

    def most_pixels(self, registers: int, vectors: int) -> int:
        """Pairs of pixels are zipped from the inputs of both steps, and weights come in twos."""
        free = registers - 3 - 2 * self.portable
        each_pair = 2 * vectors + (1 if self.cost.pixels_per_load > 1 else 3)
        return free // each_pair * 2

    def arrange(self, steps: np.ndarray) -> np.ndarray:
        """A vector holds eight channels of two outputs. An odd last step stays as it is."""
        if self.portable:
            return steps
        taps, count, outputs, depth = steps.shape
        even = count - count % 2
        pairs = steps[:, :even].reshape(taps, -1, 2, outputs, depth).transpose(0, 1, 3, 2, 4)
        return np.concatenate([pairs.reshape(taps, even, outputs, depth), steps[:, even:]], axis=1)

    def sums(self, code: Code, lanes: int, pixels: int, vectors: int) -> Sums:
        return _PairedSums(code, pixels, vectors)

    def multiply_run(
        self, sums: Sums, inputs: Run, weights: StepLoader, pixels: range | None = None
    ) -> None:
        assert pixels in (None, range(sums.pixels)), "integer inputs hold their padding"
        steps, count = self.load(sums, inputs, None), len(inputs.offsets)
        for step in range(0, count, 2):
            first = next(steps)
            second = next(steps, first)  # if there is none, its weights are zero
            rows = {
                pair: sums.code.hold(_gathered([s[p] for p in both for s in (first, second)]))
                for pair, both in enumerate(_pairs(sums.pixels))
            }
            for half, column in enumerate(self._columns(sums, weights, step, step + 1 < count)):
                for pair, row in rows.items():
                    slot = 2 * pair * sums.vectors + half
                    total = self.call("smmla", "int32x4", sums.registers.load(slot), row, column)
                    sums.code.store(sums.registers, slot, total)
            self.end_step(sums)

    def _columns(self, sums: Sums, weights: StepLoader, step: int, whole: bool) -> Iterator[Value]:
        """The weights of each two outputs, for this step and the next."""
        code = sums.code
        for vector in range(sums.vectors):
            if whole and not self.portable:
                for half in (2 * vector, 2 * vector + 1):
                    later, place = divmod(half, sums.vectors)
                    yield code.hold(weights(step + later, place))
                continue
            second = weights(step + 1, vector) if whole else literal(0, "int8", VECTOR_BYTES)
            both = [code.hold(_words(part)) for part in (weights(step, vector), second)]
            for zipped in ((0, 4, 1, 5), (2, 6, 3, 7)):
                yield code.hold(reinterpret(pick(both, zipped), "int8x16"))


class _PairedSums(Sums):
    """Each register holds two outputs of two pixels, until the sums are settled."""

    def __init__(self, code: Code, pixels: int, vectors: int) -> None:
        super().__init__(code, "int32", LANES, pixels + pixels % 2, vectors)
        self.pixels = pixels

    def start(self, value: Callable[[Index], Value | None] | None = None) -> Sums:
        for vector in range(self.vectors):
            initial = value(vector) if value else None
            initial = self.code.hold(literal(0, "int32", LANES) if initial is None else initial)
            for pair in range(ceil_div(self.pixels, 2)):
                for half, lanes in enumerate(((0, 1, 0, 1), (2, 3, 2, 3))):
                    slot = 2 * (pair * self.vectors + vector) + half
                    self.code.store(self.registers, slot, pick([initial], lanes))
        return self

    def settled(self) -> Array:
        settled = self.code.registers("int32x4", self.pixels * self.vectors)
        for pixel in range(self.pixels):
            for vector in range(self.vectors):
                slot = 2 * (pixel // 2 * self.vectors + vector)
                halves = [self.registers.load(slot + half) for half in (0, 1)]
                lanes = [lane + 2 * (pixel % 2) for lane in (0, 1, 4, 5)]
                self.code.store(settled, pixel * self.vectors + vector, pick(halves, lanes))
        return settled


def _words(vector: Value) -> Value:
    return reinterpret(vector, vector_type("int32", lanes_of(vector) // 4))


def _pairs(pixels: int) -> list[tuple[int, int]]:
    return [(pixel, min(pixel + 1, pixels - 1)) for pixel in range(0, pixels, 2)]


def _gathered(elements: Sequence[Element]) -> Value:
    """One vector from four bytes of each."""
    sources = {id(vector): _words(vector) for vector, _ in elements}
    starts = dict(zip(sources, np.cumsum([0, *map(lanes_of, sources.values())]), strict=False))
    lanes = [starts[id(vector)] + start // 4 for vector, start in elements]
    return reinterpret(pick(list(sources.values()), lanes), "int8x16")
