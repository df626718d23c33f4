"""An elementwise computation as plain data, and what its steps do to vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tir

from tvm_ext.ir.index_map import View
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.kernels.emit import maths
from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.steps import LITERAL, LOAD, Bounds, Step, analyse
from tvm_ext.kernels.emit.vectors import Value, element_type, lanes_of, literal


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
    "round_even": tir.nearbyint,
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
_RECORDED = {"exp_of_negative": "exp", "sigmoid_denominator": "sigmoid"}


@dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]  # the last one is the result
    shortcuts: tuple[tuple[int, Step], ...] = ()  # each may take the place of the step so numbered
    spelled: tuple[str, ...] = ()  # the model's operators, if the steps compute them another way

    @staticmethod
    def of(steps: Sequence[Step], result: int) -> "Formula":
        """The steps that a result needs."""
        live = {result}
        for number in range(result, -1, -1):
            live.update(steps[number].arguments if number in live else ())
        renumbered = {old: new for new, old in enumerate(sorted(live))}
        kept = [steps[old] for old in renumbered]
        return Formula(
            tuple(replace(s, arguments=tuple(renumbered[a] for a in s.arguments)) for s in kept)
        )

    def shortened(self) -> "Formula":
        """With its shortcuts taken. The steps that they bypass remain, so numbers stay valid."""
        taken = dict(self.shortcuts)
        return Formula(tuple(taken.get(number, step) for number, step in enumerate(self.steps)))

    @property
    def dtype(self) -> str:
        return self.steps[-1].dtype

    @property
    def cost(self) -> int:
        """Roughly, vector instructions."""
        needed, cost = {len(self.steps) - 1}, 0
        for number, step in reversed(list(enumerate(self.steps))):
            if number in needed and step.arguments:
                needed.update(step.arguments)
                cost += _TRANSCENDENTAL_COST if step.op in TRANSCENDENTAL else 1
        return cost

    @property
    def loads(self) -> list[tuple[int, View]]:
        return [step.detail for step in self.steps if step.op == LOAD]

    @property
    def plain_load(self) -> tuple[int, View] | None:
        """The operand and its view, if the formula only reads."""
        return self.steps[0].detail if [step.op for step in self.steps] == [LOAD] else None

    @property
    def has_bytes(self) -> bool:
        return any(step.dtype in BYTE_DTYPES for step in self.steps)

    def shifted_load(self, dtype: str, shift: int) -> tuple[int, View] | None:
        """The operand and its view, if its elements are `dtype`, and the results plus `shift`."""
        number = len(self.steps) - 1
        if "int" not in dtype:
            return self.plain_load if self.dtype == dtype else None
        if len(self.loads) != 1:
            return None
        while (step := self.steps[number]).op in ("cast", "add", "subtract"):
            if step.dtype not in ("int16", "int32"):  # it may wrap or round
                return None
            number, *others = step.arguments
            if any(self.steps[other].op != LITERAL for other in others):
                return None
            shift += sum(self.steps[n].number for n in others) * (1 if step.op == "add" else -1)
        return step.detail if (step.op, step.dtype, shift) == (LOAD, dtype, 0) else None

    def bounds(self) -> Bounds:
        """The least and greatest value that an integer formula can have."""
        return analyse(self.steps)[0][-1]

    @property
    def operators(self) -> list[str]:
        """What is computed, as tuning records name it."""
        ops = self.spelled or (step.op for step in self.steps if step.arguments)
        return sorted(_RECORDED.get(op, op) for op in ops)
