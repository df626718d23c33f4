"""AArch64: NEON, with or without the dot-product and i8mm extensions."""

from tvm import tir

from tvm_ext.kernels.emit.vectors import Value
from tvm_ext.kernels.isa.cpu import KIB, Cpu
from tvm_ext.kernels.isa.neon.cpu import Neon
from tvm_ext.kernels.isa.neon.instructions import LANES, Instructions
from tvm_ext.kernels.isa.neon.products import ElementCost

_OUT_OF_ORDER = "predictable-select-expensive"  # LLVM's mark of such Cortex and Neoverse cores
# llvm-mca's rates for the Cortex-A76's pipeline, and for smmla the Neoverse V1's. A load or a
# scalar instruction is charged its slot of a four-wide decoder, and a loop's share is by the step.
_COSTS = {
    "fmla": ElementCost(2, 2, 4, 0.25, 0.25, loop_cycles=0.25, group_cycles=0, steps_per_load=4),
    "sdot": ElementCost(2, 2, 2, 0.25, 0.25, loop_cycles=0.25, group_cycles=3),
    "smlal": ElementCost(1 / 4, 2, 4, 0.25, 0.75, loop_cycles=1, group_cycles=3),
    "smmla": ElementCost(8, 3, 0.5, 0.4, 0.15, loop_cycles=0.1, group_cycles=2),
}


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
        registers = 32 if _OUT_OF_ORDER in features else 28
        features = tuple(feature for feature in features if feature != _OUT_OF_ORDER)
        return cls(features, LANES, registers, 512 * KIB, stack_bytes)
