"""Choosing among the steps of SSE2, AVX, AVX2 and AVX-512, with or without VNNI."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvm_ext.kernels.emit.code import Code, Tables
from tvm_ext.kernels.emit.rescaling import FLOOR, SATURATE
from tvm_ext.kernels.emit.steps import Bounds, Step
from tvm_ext.kernels.emit.vectors import Value, intrinsic, joined, literal, parts
from tvm_ext.kernels.isa.cpu import KIB, Cpu
from tvm_ext.kernels.isa.depthwise import Depthwise
from tvm_ext.kernels.isa.product import Product, fit_bytes
from tvm_ext.kernels.isa.x86.half_vectors import Folding
from tvm_ext.kernels.isa.x86.products import (
    COST,
    HEADROOM,
    INT16_MAX,
    InHalfWords,
    Pmaddubsw,
    Pmaddwd,
    PmaddwdOnBytes,
    Vpdpbusd,
    VpdpbusdDepthwise,
    Vpdpwssd,
    step_cost,
)
from tvm_ext.kernels.isa.x86.rescaling import floor_of_line, in_halves, rounded_to_int32, saturate


def _look_up(entries: Sequence[int], index: Value) -> Value:
    table = joined([literal(entry, "int32", 1) for entry in entries])
    if len(entries) == 8:
        return intrinsic("llvm.x86.avx2.permd", "int32x8", table, index)
    low, high = parts(table, 16)
    return intrinsic("llvm.x86.avx512.vpermi2var.d.512", "int32x16", low, index, high)


class X86(Cpu):
    family = "x86_64"
    known_features = ("avx", "avx2", "fma", "avx512bw", "avx512vnni", "avxvnni")
    byte_pixels = 4
    starts_from_bias = ("int32",)
    unrolled_byte_cost = 9

    @classmethod
    def having(cls, features: tuple[str, ...], stack_bytes: int) -> Cpu:
        if "avx512bw" in features:
            return cls(features, 16, 32, 1024 * KIB, stack_bytes)
        return cls(features, 8 if "avx" in features else 4, 16, 512 * KIB, stack_bytes)

    @property
    def strip(self) -> int:
        return 16 // self.lanes if self.portable else 0

    def float_product(self) -> Product:
        return Product(self.core.step, spare_registers=1 if "fma" in self.features else 2)

    def folding_product(self) -> Product | None:
        # With fewer spare registers, LLVM may spill a whole tile's sums.
        return Folding(self.core.step, spare_registers=3, run_steps=2) if self.lanes == 16 else None

    def integer_product(self, inputs: Bounds, weights: Bounds) -> Product:
        if self._has_vnni and fit_bytes(inputs, weights):
            return Vpdpbusd(self.core.step, "uint8", "int8", depth=4, shift=-inputs[0])
        pairs_fit = 2 * max(-weights[0], weights[1]) <= HEADROOM
        if "avx2" in self.features and fit_bytes(inputs, weights) and pairs_fit:
            return Pmaddubsw(step_cost(self.lanes, 3), "uint8", "int8", 4, -inputs[0], 3)
        if self.lanes == 8 and "avx2" not in self.features:
            return Product(COST, "int16", "int16")
        if self._has_vnni:
            return Vpdpwssd(self.core.step, "int16", "int16", depth=2)
        cost = step_cost(self.lanes, 2) if self.lanes == 16 else COST
        if self.portable and fit_bytes(inputs, weights):
            cost = replace(cost, products_per_cycle=cost.products_per_cycle / 2, vector_cycles=2)
            return PmaddwdOnBytes(cost, "int16", "int8", 4, -inputs[0], 2)
        return Pmaddwd(cost, "int16", "int16", depth=2, spare_registers=2)

    def integer_depthwise(self, inputs: Bounds, weights: Bounds) -> Depthwise:
        if self._has_vnni and fit_bytes(inputs, weights):
            return VpdpbusdDepthwise("uint8", -inputs[0], lanes=self.lanes)
        return Depthwise()

    def block_product(self, top: int) -> Product:
        if self._has_vnni:
            return Vpdpbusd(self.core.step, "int8", "uint8", depth=4)
        if "avx2" in self.features and InHalfWords.most_steps * 2 * 128 * top <= INT16_MAX:
            return InHalfWords(
                step_cost(self.lanes, 2), "int8", "uint8", depth=4, spare_registers=2
            )
        return self.integer_product((-INT16_MAX, INT16_MAX), (0, top))

    @property
    def tables(self) -> Tables | None:
        if self.lanes == 16:
            return Tables(16, 32, _look_up)
        return (
            Tables(8, 8, _look_up)
            if self.lanes == 8 and {"avx2", "fma"} <= {*self.features}
            else None
        )

    @property
    def widens_float16(self) -> bool:
        return {"avx2", "fma"} <= {*self.features}  # every such CPU has F16C

    @property
    def _has_vnni(self) -> bool:
        """At the width of our vectors. LLVM takes AVX-512's below that only with AVX-512VL."""
        return ("avx512vnni" if self.lanes == 16 else "avxvnni") in self.features

    @property
    def shortcuts(self) -> tuple[str, ...]:
        if self.lanes == 16:
            return FLOOR, SATURATE
        return (SATURATE,) if self.lanes == 4 or "avx2" in self.features else ()

    def shortcut(self, code: Code, step: Step, arguments: Sequence[Value]) -> Value:
        if step.op == FLOOR:
            return floor_of_line(code, arguments)
        return saturate(code, step.detail, step.dtype, arguments[0], self.lanes)

    def narrowed(
        self, steps: Sequence[Step], values: Mapping[int, Value], number: int
    ) -> Value | None:
        if steps[number].op == "round_even":
            return rounded_to_int32(values[steps[number].arguments[0]], self.lanes)
        return in_halves(steps, values, number)
