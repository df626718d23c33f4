"""32-bit Arm with NEON, which has half of AArch64's registers."""

import string

from tvm import tir

from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, convert, intrinsic, lanes_of, literal, pick
from tvm_ext.kernels.isa.cpu import KIB, Cpu
from tvm_ext.kernels.isa.neon.cpu import Neon
from tvm_ext.kernels.isa.neon.instructions import LANES, Instructions
from tvm_ext.kernels.isa.neon.products import ByElement, Element, ElementCost
from tvm_ext.kernels.isa.product import Loader, Product

# A Cortex-A7, A9 or A53 issues in order, so a load costs a whole cycle.
_COSTS = {
    "fmla": ElementCost(1 / 2, 1 / 2, 8, 1, 1, loop_cycles=1, group_cycles=0, steps_per_load=4),
    "sdot": ElementCost(1, 1 / 2, 4, 1, 1, loop_cycles=1, group_cycles=6),
    "smlal": ElementCost(1 / 4, 1 / 2, 8, 1, 3, loop_cycles=4, group_cycles=6),
}
# Where it may fuse, as TVM allows, LLVM never makes a vmla; and vfma has no form by element.
_VMLA = string.Template("""
define <4 x float> @$name(<4 x float> %total, <4 x float> %weights, <2 x float> %pair) {
  %sum = call <4 x float> asm sideeffect "vmla.f32 $${0:q}, $${2:q}, $${3:P}[$lane]", "=w,0,w,t"
      (<4 x float> %total, <4 x float> %weights, <2 x float> %pair)
  ret <4 x float> %sum
}
""")
_SPELLINGS = {
    "smull": "vmulls",
    "sqrdmulh": "vqrdmulh",
    "sqshl": "vqshifts",
    "srshl": "vrshifts",
    "sqxtn": "vqmovns",
    "sqxtun": "vqmovnsu",
    "sqrshrn": "vqrshiftns",
    "sqrshrun": "vqrshiftnsu",
}


class _Instructions(Instructions):
    prefix = "llvm.arm.neon."
    spellings = _SPELLINGS

    def narrowing_shift(self, bits: int) -> Value:
        return literal(-bits, "int16", 8)

    def fcvtns(self, x: Value) -> Value:
        """Conversion truncates, but a sum with 2^23 rounds. Larger numbers are whole already."""
        large = literal(2**23, "float32", LANES)
        signed = intrinsic("llvm.copysign", x.dtype, large, x)
        return convert(
            tir.Select(tir.abs(x) < large, tir.Sub(tir.Add(x, signed), signed), x), "int32"
        )


class _Vmla(ByElement):
    def add_step(self, sums: Sums, elements: dict[int, Element], weights: Loader) -> None:
        code = sums.code
        for vector, held in enumerate([code.hold(weights(v)) for v in range(sums.vectors)]):
            for pixel, (inputs, lane) in elements.items():
                pair = pick([inputs], [min(lane & ~1 | n, lanes_of(inputs) - 1) for n in (0, 1)])
                name, slot = f"tvm_ext_vmla_{lane % 2}", pixel * sums.vectors + vector
                code.define(_VMLA.substitute(name=name, lane=lane % 2))
                total = tir.call_pure_extern(
                    "float32x4", name, sums.registers.load(slot), held, pair
                )
                code.store(sums.registers, slot, total)


class Armv7(Neon):
    family = "arm"
    known_features = ("neon", "dotprod")
    instructions = _Instructions()
    costs = _COSTS
    counter = "int32"

    @classmethod
    def having(cls, features: tuple[str, ...], stack_bytes: int) -> Cpu | None:
        return cls(features, LANES, 16, 256 * KIB, stack_bytes) if "neon" in features else None

    def float_product(self) -> Product:
        return _Vmla(_COSTS["fmla"], spare_registers=0)
