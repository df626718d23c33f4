"""An elementwise computation as plain data, and its evaluation on vectors."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit import maths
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
from tvm_ext.kernels.emit.view import Place, View

# Steps without arguments. A "reduce" step has one, and names its combining operation.
LOAD = "load"  # detail: (number of the operand, View)
LITERAL = "literal"  # detail: the number's bytes, so that 0.0 and -0.0 differ
ANCHOR = "anchor"  # what the kernel around the formula has computed
REDUCE = "reduce"


@dataclass(frozen=True)
class Step:
    op: str
    dtype: str
    arguments: tuple[int, ...] = ()  # earlier steps
    detail: Any = None

    @property
    def number(self) -> Any:
        return np.frombuffer(self.detail, self.dtype)[0].item()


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

    def bounds(self) -> tuple[int, int]:
        """The least and greatest value that an integer formula can have."""
        known: list[tuple[int, int]] = []
        for step in self.steps:
            limits = np.iinfo(step.dtype if "int" in step.dtype else "int64")
            low, high = int(limits.min), int(limits.max)
            sides = [known[argument] for argument in step.arguments]
            exact = (low, high)
            if step.op == LITERAL and "int" in step.dtype:
                exact = (step.number, step.number)
            elif step.op == "cast":
                exact = sides[0]
            elif step.op == "add":
                exact = (sides[0][0] + sides[1][0], sides[0][1] + sides[1][1])
            elif step.op == "subtract":
                exact = (sides[0][0] - sides[1][1], sides[0][1] - sides[1][0])
            known.append(exact if low <= exact[0] and exact[1] <= high else (low, high))
        return known[-1]

    def evaluate(
        self,
        code: Code,
        operands: Sequence[Array],
        place: Place,
        anchor: Value | None = None,
        *,
        reduced: Mapping[int, Value] | None = None,
        result: int = -1,
    ) -> Value:
        """The value of step `result` at a place. `reduced` has the values of the reduce steps."""
        result %= len(self.steps)
        uses = Counter([result])
        for number in range(result, -1, -1):
            if uses[number] and self.steps[number].op != REDUCE:
                uses.update(self.steps[number].arguments)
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
                value = _apply(code, step, [values[argument] for argument in step.arguments])
            shared = uses[number] > 1 and step.op != LITERAL and step.dtype != "bool"
            values[number] = code.hold(value) if shared else value
        return values[result]


def _apply(code: Code, step: Step, arguments: list[Value]) -> Value:
    if step.op == "cast":
        return convert(arguments[0], step.dtype)
    if step.op in TRANSCENDENTAL:
        return TRANSCENDENTAL[step.op](code, *arguments)
    if step.op == "abs":  # on integers TVM repeats the argument
        arguments = [code.hold(arguments[0])]
    return SIMPLE[step.op](*arguments)
