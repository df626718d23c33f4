"""Keeping integer formulas in 32-bit lanes: changing a vector's width moves data across lanes."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tvm_ext.kernels.emit.code import Value, lanes_of, pick, reinterpret, vector_type
from tvm_ext.kernels.emit.steps import LITERAL, LOAD, Step

Bounds = tuple[int, int]
_NARROW = ("int8", "uint8", "int16")
_BOUNDS: dict[str, Callable[..., Bounds]] = {
    "cast": lambda x: x,
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
}
_IN_HALVES: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "right_shift": lambda a, b: a >> b,
}


def analyse(steps: Sequence[Step]) -> tuple[list[Bounds], set[int]]:
    """The bounds of each step, and the narrow steps that may stay in the int32 they came from."""
    bounds: list[Bounds] = []
    promoted: set[int] = set()
    for number, step in enumerate(steps):
        limits = np.iinfo(step.dtype if "int" in step.dtype else "int64")
        low, high = int(limits.min), int(limits.max)
        exact = None
        if "int" in step.dtype and step.op == LITERAL:
            exact = (step.number, step.number)
        elif "int" in step.dtype and step.op in _BOUNDS:
            exact = _BOUNDS[step.op](*(bounds[argument] for argument in step.arguments))
        if exact is None or exact[0] < low or exact[1] > high:  # it may wrap
            bounds.append((low, high))
            continue
        bounds.append(exact)
        wide = any(a in promoted or steps[a].dtype == "int32" for a in step.arguments)
        if wide and step.dtype in _NARROW:
            promoted.add(number)
    return bounds, promoted


def narrowed_in_halves(
    steps: Sequence[Step], values: Mapping[int, Value], number: int
) -> Value | None:
    """An int64 step cast to int32, or None if it is no plain arithmetic on int32 values.

    x86 multiplies the even lanes of two int32 vectors into int64, so the even and the odd lanes
    are computed apart, where they lie.
    """
    lanes = lanes_of(values[number])
    if lanes % 4 or steps[number].dtype != "int64" or steps[number].op not in _IN_HALVES:
        return None
    halves: dict[int, list[Value]] = {}
    for index, step in enumerate(steps[: number + 1]):
        if index not in values or step.dtype != "int64":
            continue
        if step.op in (LITERAL, LOAD):
            halves[index] = [pick([values[index]], range(start, lanes, 2)) for start in (0, 1)]
        elif step.op == "cast" and steps[step.arguments[0]].dtype == "int32":
            pairs = reinterpret(values[step.arguments[0]], vector_type("int64", lanes // 2))
            halves[index] = [(pairs << 32) >> 32, pairs >> 32]
        elif step.op in _IN_HALVES and all(a in halves for a in step.arguments):
            halves[index] = list(map(_IN_HALVES[step.op], *(halves[a] for a in step.arguments)))
    if number not in halves:
        return None
    words = [reinterpret(half, vector_type("int32", lanes)) for half in halves[number]]
    return pick(words, [lane - lane % 2 + lanes * (lane % 2) for lane in range(lanes)])
