"""An elementwise computation as plain data, and its evaluation on vectors."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvm import tir

from tvm_ext.kernels.emit import integers, maths
from tvm_ext.kernels.emit.code import (
    Array,
    Code,
    Value,
    convert,
    element_type,
    lanes_of,
    literal,
    splat,
)
from tvm_ext.kernels.emit.steps import ANCHOR, LITERAL, LOAD, REDUCE, Step
from tvm_ext.kernels.emit.view import Place, View


def _zero(x: Value) -> Value:
    return literal(0, element_type(x), lanes_of(x))


def _negative(x: Value) -> Value:
    minus_one = literal(-1, "float32", lanes_of(x)) if element_type(x) == "float32" else None
    return tir.Sub(_zero(x), x) if minus_one is None else tir.Mul(x, minus_one)


SIMPLE: dict[str, Callable[..., Value]] = {
    "add": tir.Add,
    "subtract": tir.Sub,
    "multiply": tir.Mul,
    "divide": tir.Div,
    "maximum": tir.Max,
    "minimum": tir.Min,
    "negative": _negative,
    "abs": tir.abs,
    "sqrt": tir.sqrt,
    "floor": tir.floor,
    "ceil": tir.ceil,
    "round": tir.round,
    "left_shift": lambda a, b: a << b,
    "right_shift": lambda a, b: a >> b,
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
    "less": tir.LT,
    "less_equal": tir.LE,
    "greater": tir.GT,
    "greater_equal": tir.GE,
    "equal": tir.EQ,
    "where": tir.Select,
}
TRANSCENDENTAL: dict[str, Callable[[Code, Value], Value]] = {
    "exp": maths.exp,
    "exp_of_negative": maths.exp_of_negative,
    "sigmoid": maths.sigmoid,
    "sigmoid_denominator": maths.sigmoid_denominator,
    "tanh": maths.tanh,
    "erf": maths.erf,
}
_TRANSCENDENTAL_COST = 14


@dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]  # the last one is the result

    @property
    def dtype(self) -> str:
        return self.steps[-1].dtype

    @property
    def cost(self) -> int:
        """Roughly, vector instructions."""
        return sum(
            _TRANSCENDENTAL_COST if step.op in TRANSCENDENTAL else 1
            for step in self.steps
            if step.arguments
        )

    @property
    def loads(self) -> list[tuple[int, View]]:
        return [step.detail for step in self.steps if step.op == LOAD]

    @property
    def plain_load(self) -> tuple[int, View] | None:
        """The operand and its view, if the formula only reads."""
        return self.steps[0].detail if [step.op for step in self.steps] == [LOAD] else None

    def bounds(self) -> integers.Bounds:
        """The least and greatest value that an integer formula can have."""
        return integers.analyse(self.steps)[0][-1]

    def evaluate(
        self,
        code: Code,
        operands: Sequence[Array],
        place: Place,
        anchor: Value | None = None,
        *,
        reduced: Mapping[int, Value] | None = None,
        result: int = -1,
        dtype: str | None = None,
    ) -> Value:
        """The value of step `result` at a place, as `dtype` if that is given.

        `reduced` has the values of the reduce steps.
        """
        result %= len(self.steps)
        uses = Counter([result])
        for number in range(result, -1, -1):
            if uses[number] and self.steps[number].op != REDUCE:
                uses.update(self.steps[number].arguments)
        _, promoted = integers.analyse(self.steps)
        values: dict[int, Value] = {}
        for number, step in enumerate(self.steps):
            if not uses[number]:
                continue
            if step.op == LOAD:
                value = step.detail[1].load(operands[step.detail[0]], place)
            elif step.op == LITERAL:
                value = literal(step.number, step.dtype, place.lanes)
            elif step.op == ANCHOR:
                value = convert(anchor, step.dtype)
            elif step.op == REDUCE:
                value = splat((reduced or {})[number], place.lanes)
            else:
                value = self._apply(code, step, values, number in promoted)
            shared = uses[number] > 1 and step.op != LITERAL and step.dtype != "bool"
            values[number] = code.hold(value) if shared else value
        return convert(values[result], dtype or self.steps[result].dtype)

    def _apply(self, code: Code, step: Step, values: Mapping[int, Value], promoted: bool) -> Value:
        if step.op == "cast":
            (source,) = step.arguments
            if step.dtype == "int32" and code.is_x86:
                halves = integers.narrowed_in_halves(self.steps, values, source)
                if halves is not None:
                    return halves
            return convert(values[source], "int32" if promoted else step.dtype)
        arguments = [
            convert(values[a], "int32" if promoted else self.steps[a].dtype)
            if "int" in self.steps[a].dtype
            else values[a]
            for a in step.arguments
        ]
        if step.op in TRANSCENDENTAL:
            return TRANSCENDENTAL[step.op](code, *arguments)
        if step.op == "abs":  # on integers TVM repeats the argument
            arguments = [code.hold(arguments[0])]
        return SIMPLE[step.op](*arguments)
