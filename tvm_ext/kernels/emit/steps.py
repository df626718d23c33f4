"""One step of an elementwise formula."""

from dataclasses import dataclass
from typing import Any

import numpy as np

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
