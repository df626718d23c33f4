"""The multiply-add steps for integers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from tvm import tir
from tvm.target import codegen

from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.indices import Index, as_expr
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import (
    Value,
    intrinsic,
    lanes_of,
    literal,
    pick,
    reinterpret,
    splat,
    vector_type,
)
from tvm_ext.kernels.isa.dot_depthwise import DotDepthwise
from tvm_ext.kernels.isa.product import Product, Run, StepCost, StepLoader

# Fitted on Zen 3.
COST = StepCost(2, 1.7, 4.1, pixel_cycles=0.03, vector_cycles=0.16, loop_cycles=0.1)
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
INT16_MAX = 2**15 - 1
HEADROOM = INT16_MAX // 255  # what weights of one sign may add up to, if int16 is to hold a sum
_TYPICAL_VECTORS = 3  # of a tile
_MISPREDICTION = 1.3  # the factor by which a rare branch slows its steps


def step_cost(lanes: int, instructions: float) -> StepCost:
    """Of a step of several instructions. Intel has two ports for 512 bits, and three for fewer."""
    ports = 2 if lanes == 16 else 3
    return replace(COST, products_per_cycle=ports / instructions, latency_cycles=1)


def _pmaddwd(a: Value, b: Value) -> Value:
    lanes = lanes_of(a) // 2
    return intrinsic(f"llvm.x86.{_PMADDWD[lanes]}", vector_type("int32", lanes), a, b)


def _pmaddubsw(unsigned: Value, signed: Value, lanes: int) -> Value:
    """It saturates, so the weights must prove that the sum of each pair fits int16."""
    factors = (reinterpret(x, vector_type("int8", 4 * lanes)) for x in (unsigned, signed))
    return intrinsic(f"llvm.x86.{_PMADDUBSW[lanes]}", vector_type("int16", 2 * lanes), *factors)


def _dot(name: str, element: str, total: Value, *factors: Value) -> Value:
    lanes = lanes_of(total)
    # Before LLVM 22 the multiplicands were declared as int32.
    element = "int32" if codegen.llvm_version_major() < 22 else element
    dtype = vector_type(element, 4 * lanes // np.dtype(element).itemsize)
    operands = (reinterpret(x, dtype) for x in factors)
    return intrinsic(f"llvm.x86.avx512.{name}.{32 * lanes}", total.dtype, total, *operands)


def _joined_halves(halves: Value) -> Value:
    return _pmaddwd(halves, literal(1, "int16", lanes_of(halves)))


class _Integers(Product):
    skips_padding = True


class Pmaddwd(_Integers):
    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        return total + _pmaddwd(reinterpret(spread, weights.dtype), weights)


class PmaddwdOnBytes(Product):
    """Reads the weights of `vpdpbusd`, so that a library for several CPUs holds them once."""

    def multiply_run(
        self, sums: Sums, inputs: Run, weights: StepLoader, pixels: range | None = None
    ) -> None:
        half_step, lanes = Pmaddwd(self.cost, "int16", "int16", depth=2), sums.lanes
        for first in (0, 2):
            doubled = [4 * lane + first + byte // 2 for lane in range(lanes) for byte in range(4)]

            def widened(step: Index, vector: Index, doubled: list[int] = doubled) -> Value:
                words = pick([weights(step, vector)], doubled)
                return reinterpret(words, f"int16x{2 * lanes}") >> 8

            half = replace(inputs, start=inputs.start + first)
            half_step.multiply_run(sums, half, widened, pixels)


class Pmaddubsw(_Integers):
    """For weights of seven bits, as `reduce_range` makes them."""

    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        return total + _joined_halves(_pmaddubsw(spread, weights, lanes_of(total)))

    def proven_by(self, steps: np.ndarray, lanes: int) -> Product:
        best: Product = self
        fewest = 3.0
        for run_steps in (2, 4) if lanes == 16 else (2,):  # a run's weights must fit the registers
            if run_steps > steps.shape[1]:
                break
            short = _ShortRuns(**{**vars(self), "run_steps": run_steps})
            risky = short.risky_runs(steps)
            panels = np.arange(0, risky.shape[2], _TYPICAL_VECTORS * lanes)
            share = np.logical_or.reduceat(risky, panels, axis=2).mean()
            instructions = (1 - share) * (2 + 1 / run_steps) + share * 3 * _MISPREDICTION
            if instructions < fewest:
                best, fewest = (
                    replace(short, cost=step_cost(lanes, 2 + 1 / run_steps)),
                    instructions,
                )
        return best


class _ShortRuns(Pmaddubsw):
    """Adds up a run's pairs in int16, and widens once. Few weights are too large for that."""

    has_risks = True

    def risky_runs(self, steps: np.ndarray) -> np.ndarray:
        taps, count, outputs, _ = steps.shape
        padded = np.pad(
            steps.astype("int16"), [(0, 0), (0, -count % self.run_steps), (0, 0), (0, 0)]
        )
        runs = padded.reshape(taps, -1, self.run_steps, outputs, 2, 2)
        sizes, sums = (x.sum(axis=2, dtype="int16") for x in (np.abs(runs), runs))
        sizes, sums = (x[..., 0] + x[..., 1] for x in (sizes, sums))
        # That is twice the sum of the positive weights, or of the negative ones if that is larger.
        is_risky = sizes + np.abs(sums) > 2 * HEADROOM
        return is_risky[..., 0] | is_risky[..., 1]

    def variants(self, code: Code, risk: Value | None) -> Iterator[Product]:
        if risk is None:
            yield self
            return
        is_safe = as_expr(code.hold(risk)).equal(0)
        with code.when(is_safe):
            yield self
        with code.when(tir.Not(is_safe)):
            yield Pmaddubsw(**vars(self))

    def most_pixels(self, registers: int, vectors: int) -> int:
        return (registers - (self.run_steps + 1) * vectors - 2) // vectors

    def multiply_run(
        self, sums: Sums, inputs: Run, weights: StepLoader, pixels: range | None = None
    ) -> None:
        code, lanes, pixels = sums.code, sums.lanes, pixels or range(sums.pixels)
        steps, vectors = range(len(inputs.offsets)), partial(code.loop, sums.vectors, unroll=True)
        held = [code.registers(vector_type("int8", 4 * lanes), sums.vectors) for _ in steps]
        halves = code.registers(vector_type("int16", 2 * lanes), sums.vectors)
        for step in steps:
            for vector in vectors():
                code.store(held[step], vector, weights(step, vector))
        for pixel in code.loop(pixels.stop, pixels.start, unroll=True):
            for step in steps:
                spread = code.hold(splat(reinterpret(inputs.load(step, pixel, 4), "int32"), lanes))
                for vector in vectors():
                    pairs = _pmaddubsw(spread, held[step].load(vector), lanes)
                    code.store(halves, vector, halves.load(vector) + pairs if step else pairs)
            for vector in vectors():
                slot = pixel * sums.vectors + vector
                total = sums.registers.load(slot) + _joined_halves(halves.load(vector))
                code.store(sums.registers, slot, total)


class _HalfWordSums(Sums):
    """Each lane holds two sums of 16 bits."""

    def settled(self) -> Array:
        for slot in self.code.loop(self.pixels * self.vectors, unroll=True):
            halves = reinterpret(self.registers.load(slot), vector_type("int16", 2 * self.lanes))
            self.code.store(self.registers, slot, _joined_halves(halves))
        return self.registers


class InHalfWords(Product):
    """For unsigned weights of four bits, whose sums stay in int16 for a whole block."""

    most_steps = 8

    def sums(self, code: Code, lanes: int, pixels: int, vectors: int) -> Sums:
        return _HalfWordSums(code, self.total, lanes, pixels, vectors)

    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        pairs = _pmaddubsw(weights, spread, lanes_of(total))
        return reinterpret(reinterpret(total, pairs.dtype) + pairs, total.dtype)


class Vpdpbusd(_Integers):
    """One factor is unsigned, and may be either."""

    def holds_totals(self, registers: int, steps: int, pixels: int, vectors: int) -> bool:
        return (2 * pixels + 1) * vectors + 2 <= registers

    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        factors = (spread, weights) if self.data == "uint8" else (weights, spread)
        return _dot("vpdpbusd", "int8", total, *factors)


class Vpdpwssd(_Integers):
    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        return _dot("vpdpwssd", "int16", total, spread, weights)


class VpdpbusdDepthwise(DotDepthwise):
    def dot(self, total: Value, inputs: Value, weights: Value) -> Value:
        return _dot("vpdpbusd", "int8", total, inputs, weights)
