"""A kernel's memory while its code is written, and the evaluation of formulas on it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tvm_ext.ir.index_map import View
from tvm_ext.ir.operators.steps import PEAK, REDUCE
from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.formula import SIMPLE, TRANSCENDENTAL, Formula
from tvm_ext.kernels.emit.indices import as_expr
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.rescaling import FLOOR, RESCALE, SATURATE
from tvm_ext.kernels.emit.steps import ANCHOR, LITERAL, LOAD, SIZE, Step, analyse
from tvm_ext.kernels.emit.vectors import Value, convert, element_type, literal, splat
from tvm_ext.kernels.isa.cpu import Cpu


@dataclass(frozen=True)
class Arguments:
    cpu: Cpu
    code: Code
    operands: Sequence[Array]
    packed: Sequence[Array]
    result: Array
    # For tensors of which only some rows exist at a time: by operand, and as -1 for the result.
    rings: Mapping[int, View] = field(default_factory=dict)

    def find(self, operand: int, view: View) -> tuple[Array, View]:
        return self.operands[operand], self.rings.get(operand, view)

    def finish(self, formula: Formula, place: Place, anchor: Value | None = None) -> None:
        self.store(place, self.value(formula, place, anchor))

    def store(self, place: Place, value: Value) -> None:
        place.store(self.code, self.result, value, self.rings.get(-1))

    def value(
        self, formula: Formula, place: Place, anchor: Value | None = None, *,
        reduced: Mapping[int, Value] | None = None, result: int = -1, dtype: str | None = None,
    ) -> Value:  # fmt: skip
        """The value of step `result` at a place, as `dtype` if that is given.

        `reduced` has the values of the reduce steps.
        """
        steps, result = formula.shortened().steps, result % len(formula.steps)
        uses = Counter([result])
        for number in range(result, -1, -1):
            if uses[number] and steps[number].op != REDUCE:
                uses.update(steps[number].arguments)
        _, promoted = analyse(steps)
        values: dict[int, Value] = {}
        for number, step in enumerate(steps):
            if not uses[number]:
                continue
            if step.op == LOAD:
                value = place.load(*self.find(*step.detail))
            elif step.op == LITERAL:
                value = literal(step.number, step.dtype, place.width)
            elif step.op == SIZE:
                value = splat(convert(as_expr(step.detail), step.dtype), place.width)
            elif step.op == ANCHOR:
                value = convert(anchor, step.dtype)
            elif step.op == REDUCE:
                value = splat((reduced or {})[number], place.lanes)
            else:
                value = self._apply(steps, step, values, number in promoted)
            shared = uses[number] > 1 and step.op != LITERAL and step.dtype != "bool"
            values[number] = self.code.hold(value) if shared else value
        return convert(values[result], dtype or steps[result].dtype)

    def _apply(
        self, steps: Sequence[Step], step: Step, values: Mapping[int, Value], promoted: bool
    ) -> Value:
        if step.op == "cast":
            (source,) = step.arguments
            fast = self.cpu.narrowed(steps, values, source) if step.dtype == "int32" else None
            dtype = "int32" if promoted else step.dtype
            return convert(values[source], dtype) if fast is None else fast
        arguments = [
            convert(values[a], "int32" if promoted else steps[a].dtype)
            if "int" in steps[a].dtype
            else values[a]
            for a in step.arguments
        ]
        if step.op in (FLOOR, RESCALE, SATURATE):
            return self.cpu.shortcut(self.code, step, arguments)
        if step.op in TRANSCENDENTAL:
            return TRANSCENDENTAL[step.op](self.code, *arguments)
        if step.op == "abs":  # on integers TVM repeats the argument
            arguments = [self.code.hold(arguments[0])]
        return self.combine(step.op, *arguments)

    def combine(self, op: str, *values: Value) -> Value:
        """A step that needs no polynomial."""
        if op in ("maximum", "minimum") and element_type(values[0]) == "float32":
            return self.cpu.extreme(self.code, op, *values)
        return self.code.bounded("maximum", *values) if op == PEAK else SIMPLE[op](*values)
