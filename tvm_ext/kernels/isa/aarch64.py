"""AArch64: NEON, with or without the dot-product extension."""

from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.steps import Bounds
from tvm_ext.kernels.emit.vectors import Value, intrinsic, reinterpret
from tvm_ext.kernels.isa.cpu import KIB, Cpu
from tvm_ext.kernels.isa.product import Product, StepCost, fit_bytes

# Zen 3's figures: none have been measured on Arm.
_COST = StepCost(2, 1.7, 4.1, pixel_cycles=0.03, vector_cycles=0.16, loop_cycles=0.1)


class AArch64(Cpu):
    family = "aarch64"
    known_features = ("dotprod",)

    @classmethod
    def having(cls, features: tuple[str, ...], stack_bytes: int) -> Cpu:
        return cls(features, 4, 32, 512 * KIB, stack_bytes)

    def extreme(self, code: Code, op: str, a: Value, b: Value) -> Value:
        return intrinsic(f"llvm.{op}", a.dtype, a, b)  # fmax and fmin keep a NaN

    def float_product(self) -> Product:
        return Product(_COST)

    def integer_product(self, inputs: Bounds, weights: Bounds) -> Product:
        if "dotprod" in self.features and fit_bytes(inputs, weights):
            return _Sdot(_COST, "int8", "int8", depth=4, shift=-inputs[0] - 128)
        return Product(_COST, "int16", "int16")  # LLVM makes it smlal


class _Sdot(Product):
    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        inputs = reinterpret(spread, weights.dtype)
        return intrinsic("llvm.aarch64.neon.sdot", total.dtype, total, weights, inputs)
