"""x86-64: SSE2, AVX, AVX2 and AVX-512, with or without VNNI."""

from collections.abc import Callable, Mapping, Sequence

from tvm.target import codegen

from tvm_ext.kernels.emit.steps import LITERAL, LOAD, Bounds, Step
from tvm_ext.kernels.emit.vectors import Value, intrinsic, lanes_of, pick, reinterpret, vector_type
from tvm_ext.kernels.isa.cpu import KIB, Cpu
from tvm_ext.kernels.isa.product import Product, StepCost, fit_bytes

# Fitted on Zen 3.
_COST = StepCost(2, 1.7, 4.1, pixel_cycles=0.03, vector_cycles=0.16, loop_cycles=0.1)
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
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

    def float_product(self) -> Product:
        return Product(_COST, spare_registers=1 if "fma" in self.features else 2)

    def integer_product(self, inputs: Bounds, weights: Bounds) -> Product:
        if {"avx512vnni", "avxvnni"} & {*self.features} and fit_bytes(inputs, weights):
            return _Vpdpbusd(_COST, "uint8", "int8", depth=4, shift=-inputs[0])
        if self.lanes == 4 or "avx2" in self.features:
            return _Pmaddwd(_COST, "int16", "int16", depth=2, spare_registers=2)
        return Product(_COST, "int16", "int16")

    def narrowed(
        self, steps: Sequence[Step], values: Mapping[int, Value], number: int
    ) -> Value | None:
        """Plain int64 arithmetic on int32 values, as in requantization.

        x86 multiplies the even lanes of two int32 vectors into int64, so the even and the odd
        lanes are computed apart, where they lie.
        """
        lanes = lanes_of(values[number])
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


class _Pmaddwd(Product):
    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        name = f"llvm.x86.{_PMADDWD[lanes_of(total)]}"
        return total + intrinsic(name, total.dtype, reinterpret(spread, weights.dtype), weights)


class _Vpdpbusd(Product):
    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        if codegen.llvm_version_major() < 22:  # the multiplicands were declared as int32
            weights = reinterpret(weights, total.dtype)
        else:
            spread = reinterpret(spread, vector_type("uint8", lanes_of(weights)))
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes_of(total)}"
        return intrinsic(name, total.dtype, total, spread, weights)
