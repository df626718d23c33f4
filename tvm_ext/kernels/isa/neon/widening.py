"""Integer products from the widening instructions that every NEON core has."""

from dataclasses import dataclass, field, replace

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.indices import ceil_div
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import (
    Value,
    convert,
    parts,
    pick,
)
from tvm_ext.kernels.isa.neon.instructions import LANES
from tvm_ext.kernels.isa.neon.products import ByElement, Element, Integers, transposed
from tvm_ext.kernels.isa.product import Loader, Product


@dataclass(frozen=True)
class Smlal(Integers):
    """On int16 inputs. Weights may be int8, and are then widened in registers."""

    instructions_per_step = 4

    by_channel: bool = field(default=False, kw_only=True)  # a vector's weights are transposed

    def fitted(self, pixels: int, steps: int, pixel_stride: int) -> Product:
        arranged = replace(self, by_channel=not self.portable)
        return ByElement.fitted(arranged, pixels, steps, pixel_stride)

    def most_pixels(self, registers: int, vectors: int) -> int:
        """Only one vector's weights are in registers, but they take several."""
        free, share = registers - self.spare_registers, self.cost.pixels_per_load
        return max(
            p for p in range(registers) if p == 0 or p * vectors + ceil_div(p, share) <= free
        )

    def arrange(self, steps: np.ndarray) -> np.ndarray:
        if not self.by_channel:
            return steps
        return steps.reshape(-1, LANES, self.depth).transpose(0, 2, 1).reshape(steps.shape)

    def add_step(self, sums: Sums, elements: dict[int, Element], weights: Loader) -> None:
        for vector in range(sums.vectors):
            stored = weights(vector)
            if not self.by_channel:
                stored = pick([stored], transposed(range(LANES)))
            halves = [sums.code.hold(convert(half, "int16")) for half in parts(stored, 2 * LANES)]
            for channel, column in enumerate(c for half in halves for c in parts(half, LANES)):
                spread = {p: self.spread(v, start + channel) for p, (v, start) in elements.items()}
                self.add_vector(sums, vector, spread, column)

    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        return tir.Add(total, self.call("smull", total.dtype, weights, spread))
