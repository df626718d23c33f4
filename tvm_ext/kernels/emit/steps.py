"""The steps of an elementwise formula, and the bounds of the integer ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# Steps without arguments. The others are the primitives of `ir.operators.steps`.
LOAD = "load"  # detail: (number of the operand, View)
LITERAL = "literal"  # detail: the number's bytes, so that 0.0 and -0.0 differ
SIZE = "size"  # detail: an extent that depends on free dimensions
ANCHOR = "anchor"  # what the kernel around the formula has computed


@dataclass(frozen=True)
class Step:
    op: str
    dtype: str
    arguments: tuple[int, ...] = ()  # earlier steps
    detail: Any = None

    @property
    def number(self) -> Any:
        return np.frombuffer(self.detail, self.dtype)[0].item()


Bounds = tuple[int, int]
_NARROW = ("int8", "uint8", "int16")
_BOUNDS: dict[str, Callable[..., Bounds]] = {
    "cast": lambda x: x,
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
}


def analyse(steps: Sequence[Step]) -> tuple[list[Bounds], set[int]]:
    """The bounds of each step, and the narrow steps that may stay in the int32 they came from.

    Changing a vector's width would move data across lanes.
    """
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
