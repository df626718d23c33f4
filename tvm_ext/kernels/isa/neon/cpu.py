"""Choosing among NEON's steps."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.rescaling import RESCALE, SATURATE
from tvm_ext.kernels.emit.steps import Bounds, Step
from tvm_ext.kernels.emit.vectors import Value, joined, lanes_of, parts
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.isa.depthwise import Depthwise
from tvm_ext.kernels.isa.neon.depthwise import SdotDepthwise, SmlalDepthwise
from tvm_ext.kernels.isa.neon.dot_products import Sdot
from tvm_ext.kernels.isa.neon.instructions import LANES, Instructions
from tvm_ext.kernels.isa.neon.products import ByElement, ElementCost
from tvm_ext.kernels.isa.neon.rescaling import rescale, saturate
from tvm_ext.kernels.isa.neon.widening import Smlal
from tvm_ext.kernels.isa.product import Product, fit_bytes


class Neon(Cpu):
    byte_pixels = 4
    has_fmax = True
    starts_from_bias = ("float32", "int32")
    saturates_midway = True
    unrolled_cost = 8

    instructions: ClassVar[Instructions]
    costs: ClassVar[Mapping[str, ElementCost]]  # by the instruction's name on AArch64

    def float_product(self) -> Product:
        return ByElement(self.costs["fmla"])

    def integer_product(self, inputs: Bounds, weights: Bounds) -> Product:
        call, portable = self.instructions, self.portable
        if self._has_dot_product(inputs, weights):
            matrix_cost = self.costs["smmla"] if "i8mm" in self.features else None
            return Sdot(
                self.costs["sdot"], "int8", "int8", depth=4, shift=-inputs[0] - 128,
                call=call, portable=portable, matrix_cost=matrix_cost,
            )  # fmt: skip
        weight = "int8" if fit_bytes((0, 0), weights) else "int16"
        return Smlal(
            self.costs["smlal"], "int16", weight, depth=4, spare_registers=3 + portable,
            run_steps=1, call=call, portable=portable,
        )  # fmt: skip

    def block_product(self, top: int) -> Product:
        """It takes the levels as signed bytes."""
        return self.integer_product((-128, 127), (-128, 127))

    def integer_depthwise(self, inputs: Bounds, weights: Bounds) -> Depthwise:
        if self._has_dot_product(inputs, weights):
            return SdotDepthwise("int8", -inputs[0] - 128, lanes=LANES, call=self.instructions)
        if all(-(2**15) <= bound < 2**15 for bound in (*inputs, *weights)):
            return SmlalDepthwise("int16", call=self.instructions)
        return Depthwise()

    @property
    def shortcuts(self) -> tuple[str, ...]:
        return RESCALE, SATURATE

    def shortcut(self, code: Code, step: Step, arguments: Sequence[Value]) -> Value:
        if step.op == RESCALE:
            return rescale(self.instructions, code, step.detail, step.dtype, arguments)
        return saturate(self.instructions, code, step.detail, step.dtype, *arguments)

    def narrowed(
        self, steps: Sequence[Step], values: Mapping[int, Value], number: int
    ) -> Value | None:
        if steps[number].op != "round_even" or lanes_of(values[number]) % LANES:
            return None
        x = values[steps[number].arguments[0]]
        return joined([self.instructions.fcvtns(part) for part in parts(x, LANES)])

    def _has_dot_product(self, inputs: Bounds, weights: Bounds) -> bool:
        return "dotprod" in self.features and fit_bytes(inputs, weights)
