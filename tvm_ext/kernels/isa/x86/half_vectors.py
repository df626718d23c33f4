"""Tiles whose last vector is at most half full, as for 8 or 24 channels with AVX-512.

Each of its outputs gets two lanes, one for the even input channels and one for the odd. Two steps
then take one multiply-add.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.indices import Index
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, literal, pick, reinterpret, splat
from tvm_ext.kernels.isa.product import Product, Run, StepLoader


class _FoldedSums(Sums):
    def start(self, value: Callable[[Index], Value | None] | None = None) -> Sums:
        assert value is None or value(0) is None, "x86 adds a float bias at the end"
        return super().start()

    def settled(self) -> Array:
        code, zero = self.code, literal(0, self.dtype, self.lanes)
        totals = code.registers(self.registers.dtype, self.pixels * self.vectors)
        for pixel in code.loop(self.pixels, unroll=True):
            for vector in range(self.vectors):
                total = self.registers.load(slot := pixel * self.vectors + vector)
                if vector == self.vectors - 1:
                    even, odd = (pick([total, zero], range(n, 2 * self.lanes, 2)) for n in (0, 1))
                    total = even + odd
                code.store(totals, slot, total)
        return totals


@dataclass(frozen=True)
class Folding(Product):
    """The inputs of a run's two steps lie side by side."""

    folds = True

    def last_sums(self, code: Code, lanes: int, pixels: int, vectors: int) -> Sums:
        return _FoldedSums(code, self.total, lanes, pixels, vectors)

    def multiply_run(
        self, sums: Sums, inputs: Run, weights: StepLoader, pixels: range | None = None
    ) -> None:
        if not isinstance(sums, _FoldedSums):
            super().multiply_run(sums, inputs, weights, pixels)
            return
        code, lanes, last, steps = sums.code, sums.lanes, sums.vectors - 1, len(inputs.offsets)
        pixels = pixels or range(sums.pixels)

        def add(vectors: dict[int, Value], spread: Callable[[Index], Value]) -> None:
            held = {vector: code.hold(value) for vector, value in vectors.items()}
            for pixel in code.loop(pixels.stop, pixels.start, unroll=True):
                value = code.hold(spread(pixel))
                for vector, factor in held.items():
                    slot = pixel * sums.vectors + vector
                    total = self.accumulate(sums.registers.load(slot), value, factor)
                    code.store(sums.registers, slot, total)

        def single(step: int, pixel: Index) -> Value:
            return splat(inputs.load(step, pixel, 1), lanes)

        def twice(pixel: Index) -> Value:
            words = splat(reinterpret(inputs.load(0, pixel, 2), "float64"), lanes // 2)
            return reinterpret(words, sums.registers.dtype)

        order = [lane // 2 + lanes * (lane % steps) for lane in range(lanes)]
        folded = pick([weights(step, last) for step in range(steps)], order)
        for step in range(steps):
            vectors = {vector: weights(step, vector) for vector in range(last)}
            if steps == 1:  # half of it goes to each lane
                vectors[last] = folded * literal(0.5, self.total, lanes)
            if vectors:
                add(vectors, partial(single, step))
        if steps == 2:
            add({last: folded}, twice)
