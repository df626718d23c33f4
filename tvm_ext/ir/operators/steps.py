"""Operators spelled in the few primitive steps that kernels implement on vectors."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from tvm_ext.ir.graph import Expression, Kind

REDUCE = "reduce"  # a step over the reduced axes; its detail names the step that combines
PEAK = "peak"  # a cheaper maximum that may lose a NaN, for where a later step meets it again


class Steps(Protocol):
    """Adds a step to a formula and returns its number."""

    def __call__(self, op: str, *arguments: int, dtype: str = "", detail: object = None) -> int: ...

    def number(self, value: float, like: int) -> int: ...


# Takes the steps, the call, and its inputs' numbers; a reduction's also the count, before those.
Spelling = Callable[..., int]


def primitive(step: Steps, call: Expression, *arguments: int) -> int:
    """The step of the operator's own name."""
    return step(str(call.op), *arguments, dtype=call.tensor.dtype)


def clip(step: Steps, call: Expression, x: int) -> int:
    low, high = call.attrs["a_min"], call.attrs["a_max"]
    if "int" in call.tensor.dtype:
        limits = np.iinfo(call.tensor.dtype)
        low, high = (int(min(max(bound, limits.min), limits.max)) for bound in (low, high))
    return step("maximum", step("minimum", x, step.number(high, x)), step.number(low, x))


def prelu(step: Steps, _: Expression, x: int, slope: int) -> int:
    positive = step("greater", x, step.number(0, x), dtype="bool")
    return step("where", positive, x, step("multiply", x, slope))


def is_square_or_cube(call: Expression) -> bool:
    exponent = call.inputs[1]
    is_number = exponent.kind is Kind.CONSTANT and exponent.tensor.elements == 1
    return is_number and "float" in call.tensor.dtype and exponent.value.item() in (2, 3)


def power(step: Steps, call: Expression, x: int, _: int) -> int:
    square = step("multiply", x, x)
    return square if call.inputs[1].value.item() == 2 else step("multiply", square, x)


def combining(op: str) -> Spelling:
    return lambda step, _, count, x: step(REDUCE, x, detail=op)


def mean(step: Steps, _: Expression, count: int, x: int) -> int:
    return step("divide", step(REDUCE, x, detail="add"), step.number(count, x))


def variance(step: Steps, call: Expression, count: int, x: int, centre: int) -> int:
    gap = step("subtract", x, centre)
    return mean(step, call, count - bool(call.attrs["unbiased"]), step("multiply", gap, gap))


def softmax(step: Steps, _: Expression, count: int, x: int) -> int:
    weight = step("exp_of_negative", step("subtract", x, step(REDUCE, x, detail=PEAK)))
    scale = step("divide", step.number(1, x), step(REDUCE, weight, detail="add"))
    return step("multiply", weight, scale)


def layer_norm(step: Steps, call: Expression, count: int, x: int, gamma: int, beta: int) -> int:
    centred = step("subtract", x, mean(step, call, count, x))
    spread = mean(step, call, count, step("multiply", centred, centred))
    spread = step("sqrt", step("add", spread, step.number(call.attrs["epsilon"], x)))
    value = step("multiply", centred, step("divide", step.number(1, x), spread))
    value = step("multiply", value, gamma) if call.attrs["scale"] else value
    return step("add", value, beta) if call.attrs["center"] else value
