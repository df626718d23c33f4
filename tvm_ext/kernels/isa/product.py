"""The multiply-accumulate instruction at the heart of convolutions and matrix products.

All integer forms are exact: none saturates.
"""

from dataclasses import dataclass

import numpy as np
from tvm import tir
from tvm.target import codegen

from tvm_ext.kernels.emit.code import (
    Value,
    convert,
    intrinsic,
    lanes_of,
    literal,
    reinterpret,
    splat,
    vector_type,
)
from tvm_ext.kernels.isa.cpu import Cpu

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


@dataclass(frozen=True)
class Product:
    instruction: str
    depth: int  # input channels that one instruction sums into each lane
    data: str
    weight: str
    shift: int = 0  # added to the inputs so that they fit `data`; the sums start corrected

    @property
    def total(self) -> str:
        return "float32" if self.data == "float32" else "int32"

    def spare_registers(self, cpu: Cpu) -> int:
        """Beyond the sums and the weights: the input, and a product if adding is a second step."""
        unfused = self.instruction == "fma" and cpu.family == "x86_64" and "fma" not in cpu.features
        return 2 if unfused or self.instruction == "pmaddwd" else 1

    def encode(self, value: Value) -> Value:
        if self.shift:
            value = convert(value, "int32") + literal(self.shift, "int32", lanes_of(value))
        return convert(value, self.data)

    def spread(self, inputs: Value, lanes: int) -> Value:
        """`depth` neighbouring inputs, in every lane."""
        return splat(inputs if self.depth == 1 else reinterpret(inputs, "int32"), lanes)

    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        lanes, dtype = lanes_of(total), str(total.dtype)
        if self.depth == 1:
            return tir.Add(
                tir.Mul(convert(spread, self.total), convert(weights, self.total)), total
            )
        inputs = reinterpret(spread, vector_type(self.data, lanes * self.depth))
        if self.instruction == "pmaddwd":
            return total + intrinsic(f"llvm.x86.{_PMADDWD[lanes]}", dtype, inputs, weights)
        if self.instruction == "sdot":
            return intrinsic("llvm.aarch64.neon.sdot", dtype, total, weights, inputs)
        if codegen.llvm_version_major() < 22:  # the multiplicands were declared as int32
            inputs, weights = spread, reinterpret(weights, dtype)
        return intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", dtype, total, inputs, weights)


FLOAT = Product("fma", 1, "float32", "float32")


def integer_product(cpu: Cpu, inputs: tuple[int, int], weights: np.ndarray) -> Product | None:
    """The fastest exact instruction for inputs within these bounds."""
    low, high = min(inputs[0], 0), max(inputs[1], 0)  # padding is zero
    reach = max(-int(weights.min()) - 1, int(weights.max()))
    if high - low < 256 and reach < 128:
        if "avx512vnni" in cpu.features or "avxvnni" in cpu.features:
            return Product("vpdpbusd", 4, "uint8", "int8", shift=-low)
        if "dotprod" in cpu.features:
            return Product("sdot", 4, "int8", "int8", shift=-low - 128)
    if max(-low - 1, high, reach) >= 2**15:
        return None
    if cpu.family == "x86_64" and (cpu.lanes == 4 or "avx2" in cpu.features):
        return Product("pmaddwd", 2, "int16", "int16")
    return Product("widening", 1, "int16", "int16")
