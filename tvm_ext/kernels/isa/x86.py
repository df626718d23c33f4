"""x86-64: SSE2, AVX, AVX2 and AVX-512, with or without VNNI."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from tvm import tir
from tvm.target import codegen

from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.indices import Index, as_expr
from tvm_ext.kernels.emit.steps import LITERAL, LOAD, Bounds, Step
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
from tvm_ext.kernels.isa.cpu import KIB, Cpu
from tvm_ext.kernels.isa.product import Product, Run, StepCost, StepLoader, fit_bytes

# Fitted on Zen 3.
_COST = StepCost(2, 1.7, 4.1, pixel_cycles=0.03, vector_cycles=0.16, loop_cycles=0.1)
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_INT16_MAX = 2**15 - 1
_HEADROOM = _INT16_MAX // 255  # what weights of one sign may add up to, if int16 is to hold a sum
_TYPICAL_VECTORS = 3  # of a tile
_MISPREDICTION = 1.3  # the factor by which a rare branch slows its steps
_IN_HALVES: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "right_shift": lambda a, b: a >> b,
}


class X86(Cpu):
    family = "x86_64"
    known_features = ("avx", "avx2", "fma", "avx512bw", "avx512vnni", "avxvnni")

    @classmethod
    def having(cls, features: tuple[str, ...], stack_bytes: int) -> Cpu:
        if "avx512bw" in features:
            return cls(features, 16, 32, 1024 * KIB, stack_bytes)
        return cls(features, 8 if "avx" in features else 4, 16, 512 * KIB, stack_bytes)

    @property
    def strip(self) -> int:
        return 16 // self.lanes if self.portable else 0

    def float_product(self) -> Product:
        return Product(_COST, spare_registers=1 if "fma" in self.features else 2)

    def integer_product(self, inputs: Bounds, weights: Bounds) -> Product:
        if self._has_vnni and fit_bytes(inputs, weights):
            return _Vpdpbusd(_COST, "uint8", "int8", depth=4, shift=-inputs[0])
        pairs_fit = 2 * max(-weights[0], weights[1]) <= _HEADROOM
        if "avx2" in self.features and fit_bytes(inputs, weights) and pairs_fit:
            return _Pmaddubsw(_cost(self.lanes, 3), "uint8", "int8", 4, -inputs[0], 3)
        if self.lanes == 8 and "avx2" not in self.features:
            return Product(_COST, "int16", "int16")
        cost = _cost(self.lanes, 2) if self.lanes == 16 and not self._has_vnni else _COST
        if self.portable and fit_bytes(inputs, weights):
            cost = replace(cost, products_per_cycle=cost.products_per_cycle / 2, vector_cycles=2)
            return _PmaddwdOnBytes(cost, "int16", "int8", 4, -inputs[0], 2)
        return _Pmaddwd(cost, "int16", "int16", depth=2, spare_registers=2)

    def block_product(self, top: int) -> Product:
        if self._has_vnni:
            return _Vpdpbusd(_COST, "int8", "uint8", depth=4)
        if "avx2" in self.features and _InHalfWords.most_steps * 2 * 128 * top <= _INT16_MAX:
            return _InHalfWords(_cost(self.lanes, 2), "int8", "uint8", depth=4, spare_registers=2)
        return self.integer_product((-_INT16_MAX, _INT16_MAX), (0, top))

    @property
    def widens_float16(self) -> bool:
        return {"avx2", "fma"} <= {*self.features}  # every such CPU has F16C

    @property
    def _has_vnni(self) -> bool:
        """At the width of our vectors. LLVM takes AVX-512's below that only with AVX-512VL."""
        return ("avx512vnni" if self.lanes == 16 else "avxvnni") in self.features

    def narrowed(
        self, steps: Sequence[Step], values: Mapping[int, Value], number: int
    ) -> Value | None:
        """Rounding, or plain int64 arithmetic on int32 values, as in requantization.

        x86 multiplies the even lanes of two int32 vectors into int64, so the even and the odd
        lanes are computed apart, where they lie.
        """
        lanes = lanes_of(values[number])
        if steps[number].op == "round_even" and lanes in (4, self.lanes):
            return _rounded_to_int32(values[steps[number].arguments[0]])
        if lanes % 4 or steps[number].dtype != "int64" or steps[number].op not in _IN_HALVES:
            return None
        halves: dict[int, list[Value]] = {}
        for index, step in enumerate(steps[: number + 1]):
            if index not in values or step.dtype != "int64":
                continue
            if step.op in (LITERAL, LOAD):
                halves[index] = [pick([values[index]], range(start, lanes, 2)) for start in (0, 1)]
            elif step.op == "cast" and steps[step.arguments[0]].dtype == "int32":
                pairs = reinterpret(values[step.arguments[0]], vector_type("int64", lanes // 2))
                halves[index] = [(pairs << 32) >> 32, pairs >> 32]
            elif step.op in _IN_HALVES and all(a in halves for a in step.arguments):
                halves[index] = list(map(_IN_HALVES[step.op], *(halves[a] for a in step.arguments)))
        if number not in halves:
            return None
        words = [reinterpret(half, vector_type("int32", lanes)) for half in halves[number]]
        return pick(words, [lane - lane % 2 + lanes * (lane % 2) for lane in range(lanes)])


def _cost(lanes: int, instructions: float) -> StepCost:
    """Of a step of several instructions. Intel has two ports for 512 bits, and three for fewer."""
    ports = 2 if lanes == 16 else 3
    return replace(_COST, products_per_cycle=ports / instructions, latency_cycles=1)


def _rounded_to_int32(x: Value) -> Value:
    """In the current rounding mode, which takes halves to even."""
    lanes = lanes_of(x)
    dtype = vector_type("int32", lanes)
    if lanes < 16:
        return intrinsic(
            f"llvm.x86.{'sse2.cvtps2dq' if lanes == 4 else 'avx.cvt.ps2dq.256'}", dtype, x
        )
    unmasked = literal(0, "int32", lanes), tir.const(-1, "int16"), tir.const(4, "int32")
    return intrinsic("llvm.x86.avx512.mask.cvtps2dq.512", dtype, x, *unmasked)


def _pmaddwd(a: Value, b: Value) -> Value:
    lanes = lanes_of(a) // 2
    return intrinsic(f"llvm.x86.{_PMADDWD[lanes]}", vector_type("int32", lanes), a, b)


def _pmaddubsw(unsigned: Value, signed: Value, lanes: int) -> Value:
    """It saturates, so the weights must prove that the sum of each pair fits int16."""
    factors = (reinterpret(x, vector_type("int8", 4 * lanes)) for x in (unsigned, signed))
    return intrinsic(f"llvm.x86.{_PMADDUBSW[lanes]}", vector_type("int16", 2 * lanes), *factors)


def _joined_halves(halves: Value) -> Value:
    return _pmaddwd(halves, literal(1, "int16", lanes_of(halves)))


class _Pmaddwd(Product):
    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        return total + _pmaddwd(reinterpret(spread, weights.dtype), weights)


class _PmaddwdOnBytes(Product):
    """Reads the weights of `vpdpbusd`, so that a library for several CPUs holds them once."""

    def multiply_run(
        self, sums: Sums, inputs: Run, weights: StepLoader, pixels: range | None = None
    ) -> None:
        half_step, lanes = _Pmaddwd(self.cost, "int16", "int16", depth=2), sums.lanes
        for first in (0, 2):
            doubled = [4 * lane + first + byte // 2 for lane in range(lanes) for byte in range(4)]

            def widened(step: Index, vector: Index, doubled: list[int] = doubled) -> Value:
                words = pick([weights(step, vector)], doubled)
                return reinterpret(words, f"int16x{2 * lanes}") >> 8

            half = replace(inputs, start=inputs.start + first)
            half_step.multiply_run(sums, half, widened, pixels)


class _Pmaddubsw(Product):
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
                best, fewest = replace(short, cost=_cost(lanes, 2 + 1 / run_steps)), instructions
        return best


class _ShortRuns(_Pmaddubsw):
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
        is_risky = sizes + np.abs(sums) > 2 * _HEADROOM
        return is_risky[..., 0] | is_risky[..., 1]

    def variants(self, code: Code, risk: Value | None) -> Iterator[Product]:
        if risk is None:
            yield self
            return
        is_safe = as_expr(code.hold(risk)).equal(0)
        with code.when(is_safe):
            yield self
        with code.when(tir.Not(is_safe)):
            yield _Pmaddubsw(**vars(self))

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


class _InHalfWords(Product):
    """For unsigned weights of four bits, whose sums stay in int16 for a whole block."""

    most_steps = 8

    def sums(self, code: Code, lanes: int, pixels: int, vectors: int) -> Sums:
        return _HalfWordSums(code, self.total, lanes, pixels, vectors)

    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        pairs = _pmaddubsw(weights, spread, lanes_of(total))
        return reinterpret(reinterpret(total, pairs.dtype) + pairs, total.dtype)


class _Vpdpbusd(Product):
    """One factor is unsigned, and may be either."""

    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        lanes = lanes_of(total)
        # Before LLVM 22 the multiplicands were declared as int32.
        dtype = total.dtype if codegen.llvm_version_major() < 22 else vector_type("int8", 4 * lanes)
        factors = (spread, weights) if self.data == "uint8" else (weights, spread)
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        return intrinsic(name, total.dtype, total, *(reinterpret(x, dtype) for x in factors))
