"""Cortex-M: Helium's eight vectors, or none, in which case LLVM splits ours into scalars.

Flash and RAM are small, so weights stay bytes and bands are short.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tir
from tvm.target import Target, codegen

from tvm_ext.ir.windows import Axis
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.indices import Index
from tvm_ext.kernels.emit.steps import Bounds
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import convert
from tvm_ext.kernels.isa.cpu import KIB, Cpu
from tvm_ext.kernels.isa.depthwise import Depthwise, Row
from tvm_ext.kernels.isa.product import Product, StepCost, fit_bytes
from tvm_ext.support.microcontrollers import is_cortex_m

# One instruction at a time. No cycles have been measured.
_COST = StepCost(1, 1000, 1, pixel_cycles=1, vector_cycles=1, loop_cycles=2)
_SCRATCH_BYTES = 16 * KIB


class CortexM(Cpu):
    """Only standalone libraries use it. For its executors, TVM has schedules of its own."""

    known_features = ("mve",)
    counter = "int32"
    unrolled_cost = 0

    @staticmethod
    def of(target: Target) -> Cpu | None:
        if not is_cortex_m(target):
            return None
        features = tuple(
            f for f in CortexM.known_features if codegen.target_has_features(f, target)
        )
        return CortexM.having(features, _SCRATCH_BYTES)

    @classmethod
    def having(cls, features: tuple[str, ...], stack_bytes: int) -> Cpu:
        return cls(features, 4, 8, stack_bytes, stack_bytes)

    def is_far(self, image_bytes: int) -> bool:
        return False  # the arena is in SRAM

    def float_product(self) -> Product:
        return _Product(_COST, has_vectors="mve" in self.features)

    def integer_product(self, inputs: Bounds, weights: Bounds) -> Product:
        weight = "int8" if fit_bytes((0, 0), weights) else "int16"
        return _Product(_COST, "int16", weight, has_vectors="mve" in self.features)

    def integer_depthwise(self, inputs: Bounds, weights: Bounds) -> Depthwise:
        if not all(-(2**15) <= bound < 2**15 for bound in (*inputs, *weights)):
            return Depthwise()
        weight = "int8" if fit_bytes((0, 0), weights) else "int16"
        return _Depthwise("int16", weight=weight, has_vectors="mve" in self.features)


@dataclass(frozen=True, kw_only=True)
class _Product(Product):
    has_vectors: bool

    def most_pixels(self, registers: int, vectors: int) -> int:
        """Helium multiplies by a scalar register. Without it, eight sums fill the registers."""
        return min((registers - vectors) // vectors, 5) if self.has_vectors else 2 * (vectors == 1)


@dataclass(frozen=True, kw_only=True)
class _Depthwise(Depthwise):
    weight: str
    has_vectors: bool

    def most_pixels(self, registers: int, columns: Axis) -> int:
        return 4 if self.has_vectors else 2

    def pack(self, weights: np.ndarray, columns: Axis) -> list[np.ndarray]:
        return [weights.astype(self.weight).reshape(-1)]

    def add_row(self, sums: Sums, row: Row, packed: Sequence[Array], number: Index) -> None:
        """One tap at a time: loads widen for free, and registers are scarce."""
        code, taps, lanes = sums.code, row.columns.taps, sums.lanes
        for tap, pixels in enumerate(row.live):
            if pixels:
                stored = packed[0].load((number * taps + tap) * lanes, lanes)
                weights = code.hold(convert(stored, self.total))
            for pixel in pixels:
                value = convert(row.read(row.columns.source(pixel, tap), 1), self.total)
                total = tir.Add(tir.Mul(value, weights), sums.registers.load(pixel))
                code.store(sums.registers, pixel, total)
