"""What an importer takes for granted about free dimensions, and the library then checks.

A model does not say that its mask is as long as its cache plus its tokens; it only adds tensors
of those lengths. The importer learns such a fact where it needs it, and starts again, so that
equal extents are spelled alike from the first layer on. A fact only narrows the inputs that the
library accepts, and never changes a value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from tvm_ext.ir import sizes
from tvm_ext.ir.sizes import FreeExtent, Symbol, is_free, substituted, symbols_of
from tvm_ext.support.errors import Error


@dataclass(frozen=True)
class Requirement:
    size: int  # is not negative
    reason: str  # who needs that


@dataclass
class Assumptions:
    bounds: Mapping[str, int] | None = None  # None lets dimensions do without
    values: dict[Symbol, int] = field(default_factory=dict)  # dimensions that follow from others
    reasons: dict[Symbol, str] = field(default_factory=dict)  # for those values
    requirements: list[Requirement] = field(default_factory=list)
    conditions: dict[str, bool] = field(default_factory=dict)  # inputs that choose a branch
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)  # before any `values` apply
    layer: str = ""  # the one that is being read

    @property
    def reason(self) -> str:
        return f'layer "{self.layer}" needs that'


class Restart(BaseException):
    """Asks for the model to be read again, once under each of these. It passes all handlers."""

    def __init__(self, *cases: Assumptions) -> None:
        self.cases = cases


_current: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


@contextlib.contextmanager
def assuming(assumptions: Assumptions) -> Iterator[None]:
    token = _current.set(assumptions)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Assumptions:
    return _current.get() or Assumptions(bounds={})


def known() -> list[int]:
    """The extents that are required not to be negative."""
    return [requirement.size for requirement in current().requirements]


def least(a: int, b: int) -> int:
    return sizes.least(a, b, known())


def greatest(a: int, b: int) -> int:
    return sizes.greatest(a, b, known())


def require(size: int) -> None:
    """From here on, the size is not negative."""
    if sizes.is_nonnegative(size, known()):
        return
    if sizes.is_nonnegative(-1 - size, known()):
        raise Error(f"it needs {size} to be at least 0, which no length within the bounds gives")
    if (assumptions := _current.get()) is None:
        raise FreeExtent(size)
    assumptions.requirements.append(Requirement(size, assumptions.reason))


def is_negative(size: int) -> bool:
    """For an index, which may count from the end. Where lengths decide, the usual side is taken."""
    if not is_free(size):
        return size < 0
    negative = sizes.is_nonnegative(-size, known()) or sizes.is_nonnegative(-1 - size, known())
    require(-1 - size if negative else size)
    return negative


def equate(a: int, b: int) -> bool:
    """Whether the extents are equal. If they can be made so, the model is read again."""
    if a == b or not is_free(a - b):
        return a == b
    if (old := _current.get()) is None:
        return False
    ways = [needs for gap, needs in sizes.alternatives(a - b) if gap == 0]
    for needs in sorted(ways, key=_lengths_lost):
        if new := [size for size in needs if size not in known()]:
            raise Restart(_requiring(old, new))
    # A dimension without a bound is the one that the user expects to follow from the others.
    for symbol in sorted(symbols_of(a - b), key=lambda s: s.bound is not None):
        if (value := _solution(a - b, symbol)) is not None:
            raise Restart(_with_value(old, symbol, value))
    raise FreeExtent(a - b)


def _lengths_lost(needs: Sequence[int]) -> int:
    """How many of some lengths these rule out. `x[1:]` and `x[:-1]` agree at 0, and from 1 on."""
    symbols = symbols_of(*needs)
    trials = ({s: min(2**power, s.bound or 2**power) for s in symbols} for power in range(13))
    return sum(any(substituted(size, lengths) < 0 for size in needs) for lengths in trials)


def tighten(old: Assumptions, symbol: Symbol) -> None:
    """Where a dimension only has to be as large as some size, read again with just that size."""
    for requirement in old.requirements:
        value = symbol.size - requirement.size
        if is_free(value) and symbol not in symbols_of(value) and sizes.is_nonnegative(value):
            raise Restart(_with_value(old, symbol, value))


def _solution(gap: int, symbol: Symbol) -> int | None:
    """The value at which a gap that is linear in the dimension closes, for more than empties."""
    rest = substituted(gap, {symbol: 0})
    slope = substituted(gap, {symbol: 1}) - rest
    if gap != rest + slope * symbol.size or slope == 0 or (rest == 0 and is_free(slope)):
        return None
    value = sizes.exact_quotient(-rest, slope)
    if value is None or sizes.interval(value)[1] < 0:
        return None
    return value if symbol.bound is None or sizes.is_nonnegative(value) else None


def _requiring(old: Assumptions, needs: Sequence[int]) -> Assumptions:
    new = [Requirement(size, old.reason) for size in needs if not sizes.is_nonnegative(size)]
    return replace(old, requirements=[*old.requirements, *new])


def _with_value(old: Assumptions, symbol: Symbol, value: int) -> Assumptions:
    change = {symbol: value}
    values = {other: substituted(size, change) for other, size in old.values.items()} | change
    kept = [replace(r, size=substituted(r.size, change)) for r in old.requirements]
    within = [value] if symbol.bound is None else [value, symbol.bound - value]
    kept = [r for r in kept if not sizes.is_nonnegative(r.size)]
    reasons = {**old.reasons, symbol: old.reason}
    return _requiring(replace(old, values=values, reasons=reasons, requirements=kept), within)


def branch_on_input(name: str) -> bool:
    """The value of a flag. The first time, the model is read again for each value."""
    old = current()
    if name not in old.conditions:
        cases = ({**old.conditions, name: value} for value in (True, False))
        raise Restart(*(replace(_requiring(old, ()), conditions=case) for case in cases))
    return old.conditions[name]


def branch_on_size(truth: int) -> bool:
    """The same for a size that is 0 or 1."""
    if truth - 1 in known() or -truth in known():
        return truth - 1 in known()
    raise Restart(*(_requiring(current(), [size]) for size in (truth - 1, -truth)))


def has_free_inputs() -> bool:
    return any(is_free(*shape) for shape in current().inputs.values())


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """NumPy's rule, in which a free extent never counts as 1."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent != 1 and not equate(result[axis], extent):
                if is_free(extent, result[axis]):
                    raise FreeExtent(extent, result[axis])
                raise Error(f"Incompatible shapes: {' and '.join(str(tuple(s)) for s in shapes)}")
    return tuple(result)
