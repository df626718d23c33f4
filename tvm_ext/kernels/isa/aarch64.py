"""AArch64: NEON, with or without the dot-product and i8mm extensions."""

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.steps import Bounds
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, lanes_of, pick, reinterpret, vector_type
from tvm_ext.kernels.isa.cpu import KIB, Cpu
from tvm_ext.kernels.isa.neon.cpu import Neon
from tvm_ext.kernels.isa.neon.instructions import LANES, Instructions
from tvm_ext.kernels.isa.neon.products import Element, ElementCost, Integers
from tvm_ext.kernels.isa.product import Loader, Product, fit_bytes

_OUT_OF_ORDER = "predictable-select-expensive"  # LLVM's mark of such Cortex and Neoverse cores
_REGISTERS = 32
# llvm-mca's rates for the Cortex-A76's pipeline, for smmla the Neoverse V1's and for sadalp the
# A72's. A load or a scalar instruction is charged its slot of the decoder, and a loop's share is by
# the step.
_COSTS = {
    "fmla": ElementCost(2, 2, 4, 0.25, 0.25, loop_cycles=0.25, group_cycles=0, steps_per_load=4),
    "sdot": ElementCost(2, 2, 2, 0.25, 0.25, loop_cycles=0.25, group_cycles=3),
    "smlal": ElementCost(1 / 4, 2, 4, 0.25, 0.75, loop_cycles=1, group_cycles=3),
    "sadalp": ElementCost(1 / 2, 1, 4, 0.3, 0.3, loop_cycles=1, group_cycles=3, spread_cycles=0.6),
    "smmla": ElementCost(8, 3, 0.5, 0.4, 0.15, loop_cycles=0.1, group_cycles=2),
}
# Written out, because LLVM would make all of a tile's products before it adds any, and spill.
_SADALP = r"""
define <4 x i32> @tvm_ext_sadalp(<4 x i32> %sum, <16 x i8> %w, <8 x i16> %low, <8 x i16> %high) {
  %both = call {<4 x i32>, <8 x i16>} asm sideeffect
      "smull $1.8h, $3.8b, $4.8b\0Asmlal2 $1.8h, $3.16b, $5.16b\0Asadalp $0.4s, $1.8h",
      "=w,=&w,0,w,w,w"(<4 x i32> %sum, <16 x i8> %w, <8 x i16> %low, <8 x i16> %high)
  %total = extractvalue {<4 x i32>, <8 x i16>} %both, 0
  ret <4 x i32> %total
}
"""


class _Sadalp(Integers):
    """Multiplies eight bytes at once, and adds two products in int16 before it widens.

    That is exact unless a weight is -128. A vector's halves each hold two channels of its outputs.
    """

    instructions_per_step = 3

    def arrange(self, steps: np.ndarray) -> np.ndarray:
        return steps.reshape(-1, LANES, 2, 2).transpose(0, 2, 1, 3).reshape(steps.shape)

    def add_step(self, sums: Sums, elements: dict[int, Element], weights: Loader) -> None:
        code = sums.code
        code.define(_SADALP)
        held = [code.hold(weights(vector)) for vector in range(sums.vectors)]
        for pixel, (inputs, start) in elements.items():
            twos = reinterpret(inputs, vector_type("int16", lanes_of(inputs) // 2))
            spread = [code.hold(pick([twos], [start // 2 + half] * 8)) for half in (0, 1)]
            for slot, vector in enumerate(held, pixel * sums.vectors):
                factors = (sums.registers.load(slot), vector, *spread)
                total = tir.call_pure_extern("int32x4", "tvm_ext_sadalp", *factors)
                code.store(sums.registers, slot, total)


class _Instructions(Instructions):
    prefix = "llvm.aarch64.neon."

    def narrowing_shift(self, bits: int) -> Value:
        return tir.const(bits, "int32")

    def fcvtns(self, x: Value) -> Value:
        return self("fcvtns", "int32x4", x)


class AArch64(Neon):
    family = "aarch64"
    known_features = ("dotprod", "i8mm", _OUT_OF_ORDER)
    instructions = _Instructions()
    costs = _COSTS
    # To hide their latency, LLVM would start all of a run's loads and zips at once, and spill.
    llvm_tuning = ("+disable-latency-sched-heuristic",)

    @classmethod
    def having(cls, features: tuple[str, ...], stack_bytes: int) -> Cpu:
        # For an in-order core LLVM moves loads far ahead, into registers that must be left free.
        registers = _REGISTERS if _OUT_OF_ORDER in features else 28
        features = tuple(feature for feature in features if feature != _OUT_OF_ORDER)
        return cls(features, LANES, registers, 512 * KIB, stack_bytes)

    def integer_product(self, inputs: Bounds, weights: Bounds) -> Product:
        """Without sdot, an out-of-order core can widen in one pipe while another multiplies."""
        overlaps = self.registers == _REGISTERS and "dotprod" not in self.features
        if overlaps and fit_bytes(inputs, weights) and weights[0] > -128 and not self.portable:
            return _Sadalp(
                _COSTS["sadalp"], "int8", "int8", depth=4, shift=-inputs[0] - 128,
                spare_registers=4, run_steps=1, call=self.instructions, portable=False,
            )  # fmt: skip
        return super().integer_product(inputs, weights)
