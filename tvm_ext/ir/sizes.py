"""Extents that are expressions of a model's free dimensions, such as `12 * batch`.

A `Size` stands where an int would. Its arithmetic is exact, and gives a plain int wherever the
dimensions cancel. `==` is true if two are equal at every length, so `!=` means "may differ". An
order that depends on the lengths raises `FreeExtent`, as does any use as a Python number: code
that was written for fixed shapes is thus right for all lengths, or fails.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import tvm
from tvm import tir

from tvm_ext.support.errors import Unsupported

if TYPE_CHECKING:
    _Base = int  # so that a shape is a tuple of ints to the type checker, free or not
else:
    _Base = tvm.runtime.ObjectGeneric  # TVM's constructors then take a size for an expression


class FreeExtent(Unsupported, TypeError):
    """An extent had to be a number, and depends on a free dimension."""

    def __init__(self, *sizes: int) -> None:
        self.symbols = symbols_of(*sizes)
        names = " and ".join(f'"{symbol.name}"' for symbol in self.symbols)
        super().__init__(f"it cannot leave {names} free")


@dataclass(frozen=True)
class Symbol:
    """A free dimension. It is at least 0, and at most its bound."""

    name: str
    bound: int | None = None

    @property
    def var(self) -> tir.Var:
        if self not in _VARS:  # the first thread wins
            var = _VARS.setdefault(self, tir.SizeVar(self.name, "int32"))
            _SYMBOLS[var.handle.value] = self
        return _VARS[self]

    @property
    def size(self) -> int:
        return _sum([((self,), 1)])


@dataclass(frozen=True)
class _Call:
    """What no polynomial can say: "least", "greatest" or "floored" of two extents."""

    function: str
    operands: tuple[int, int]


_TYPICAL_LENGTH = 16
_Factor = Symbol | _Call
_Term = tuple[tuple[_Factor, ...], int]  # a product, and its coefficient
_VARS: dict[Symbol, tir.Var] = {}  # TVM tells variables apart by identity
_SYMBOLS: dict[int, Symbol] = {}  # by the variable's address
# Each layer of a model repeats the arithmetic of the one before.
_remembered = functools.lru_cache(maxsize=2**14)


def _on_extents(method: Callable[[int, int], Any]) -> Any:
    """A binary method that leaves other operands, such as TIR expressions, to their own."""

    def checked(self: Size, other: Any) -> Any:
        if isinstance(other, float):
            raise FreeExtent(self)
        if isinstance(other, Size | int):
            return method(self, other)
        is_number = hasattr(other, "__index__") and getattr(other, "shape", None) == ()
        return method(self, operator.index(other)) if is_number else NotImplemented

    return checked


@_remembered
def _add(a: int, b: int) -> int:
    return _sum([*_terms(a), *_terms(b)])


@_remembered
def _multiply(a: int, b: int) -> int:
    return _sum((x + y, m * n) for x, m in _terms(a) for y, n in _terms(b))


@_remembered
def _floored(a: int, b: int) -> int:
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if isinstance(b, Size):
        return _called("floored", a, b)
    if b < 0:
        return -a // -b
    for product, n in _terms(a):  # (x // m + rest) // b has one spelling: (x + rest * m) // (m * b)
        call = product[0] if len(product) == n == 1 else None
        if isinstance(call, _Call) and call.function == "floored" and not is_free(call.operands[1]):
            x, m = call.operands
            return (x + (a - _sum([(product, 1)])) * m) // (m * b)
    rest = _sum((product, n % b) for product, n in _terms(a))
    whole = _sum((product, n // b) for product, n in _terms(a))
    low, high = interval(rest)
    return whole + (0 if low >= 0 and high < b else _called("floored", rest, b))


def _is_less(a: int, b: int) -> bool:
    if (holds := is_nonnegative(b - a - 1)) or is_nonnegative(a - b):
        return holds
    raise FreeExtent(a, b)


class Size(_Base):
    """A polynomial of free dimensions that is no constant. Make one with `Symbol.size`."""

    terms: tuple[_Term, ...]  # the highest first
    digest: int  # their hash

    __add__ = __radd__ = _on_extents(_add)
    __mul__ = __rmul__ = _on_extents(_multiply)
    __sub__ = _on_extents(lambda a, b: a + -b)
    __rsub__ = _on_extents(lambda a, b: b + -a)
    __floordiv__ = _on_extents(_floored)
    __rfloordiv__ = _on_extents(lambda a, b: _floored(b, a))
    __mod__ = _on_extents(lambda a, b: a - a // b * b)
    __rmod__ = _on_extents(lambda a, b: b - b // a * a)
    __divmod__ = _on_extents(lambda a, b: (a // b, a % b))
    __lt__ = _on_extents(_is_less)
    __gt__ = _on_extents(lambda a, b: _is_less(b, a))
    __le__ = _on_extents(lambda a, b: not _is_less(b, a))
    __ge__ = _on_extents(lambda a, b: not _is_less(a, b))

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return greatest(self, -self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return self.digest

    def _refuse(self, *_: Any) -> NoReturn:
        raise FreeExtent(self)

    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = __pow__ = _refuse

    def __repr__(self) -> str:
        return spelled(self, {symbol: symbol.name for symbol in symbols_of(self)})

    def asobject(self) -> tir.PrimExpr:
        return as_tir(self)


def _terms(extent: int) -> tuple[_Term, ...]:
    return extent.terms if isinstance(extent, Size) else (((), extent),) * bool(extent)


def _sum(terms: Iterable[_Term]) -> int:
    totals: Counter[tuple[_Factor, ...]] = Counter()
    for product, coefficient in terms:
        totals[tuple(sorted(product, key=repr)) if product[1:] else product] += coefficient
    kept = [term for term in totals.items() if term[1]]
    if not any(product for product, _ in kept):
        return totals[()]
    size = Size()
    size.terms = tuple(sorted(kept, key=lambda term: (-len(term[0]), [*map(repr, term[0])])))
    size.digest = hash(size.terms)
    return size


def _called(function: str, a: int, b: int) -> int:
    return _sum([((_Call(function, (a, b)),), 1)])


@_remembered
def exact_quotient(a: int, b: int) -> int | None:
    """The polynomial that times `b` is `a`, if there is one."""
    if b == 0:
        raise ZeroDivisionError("an extent is divided by zero")
    (divisor, n), quotient = _terms(b)[0], 0
    while a != 0:
        product, m = _terms(a)[0]
        if m % n or Counter(divisor) - Counter(product):
            return None
        part = _sum([(tuple((Counter(product) - Counter(divisor)).elements()), m // n)])
        quotient, a = quotient + part, a - part * b
    return quotient


def least(a: int, b: int, known: Sequence[int] = ()) -> int:
    """The minimum. `known` are extents that are not negative."""
    if is_nonnegative(b - a, known):
        return a
    return b if is_nonnegative(a - b, known) else _called("least", *sorted((a, b), key=repr))


def greatest(a: int, b: int, known: Sequence[int] = ()) -> int:
    if is_nonnegative(a - b, known):
        return a
    return b if is_nonnegative(b - a, known) else _called("greatest", *sorted((a, b), key=repr))


def is_nonnegative(extent: int, known: Sequence[int] = ()) -> bool:
    """Whether that can be shown for all lengths."""
    if not isinstance(extent, Size):
        return extent >= 0
    if any(interval(extent - fact)[0] >= 0 for fact in (0, *known)):
        return True
    if any(_is_multiple(extent, fact) for fact in known):
        return True
    for (call, *others), n in (term for term in extent.terms if term[0]):
        if isinstance(call, _Call) and call.function != "floored" and not others:
            rest = extent - _sum([((call,), n)])
            shown = (is_nonnegative(rest + n * x, known) for x in call.operands)
            return any(shown) if (call.function == "greatest") == (n > 0) else all(shown)
    return False


def _is_multiple(extent: int, fact: int) -> bool:
    factor = exact_quotient(extent, fact) if is_free(fact) else None
    return factor is not None and interval(factor)[0] >= 0


@_remembered
def interval(extent: int) -> tuple[Any, Any]:
    """Bounds on the value, which may be infinite."""
    low = high = 0
    for product, coefficient in _terms(extent):
        ends = {coefficient}
        for factor in product:
            ends = {x * y if x and y else 0 for x in ends for y in _factor_interval(factor)}
        low, high = low + min(ends), high + max(ends)
    return low, high


def _factor_interval(factor: _Factor) -> tuple[Any, Any]:
    if isinstance(factor, Symbol):
        return 0, math.inf if factor.bound is None else factor.bound
    (a, b), (c, d) = map(interval, factor.operands)
    if factor.function != "floored":
        pick = min if factor.function == "least" else max
        return pick(a, c), pick(b, d)
    if c == d:
        return (a if math.isinf(a) else a // c), (b if math.isinf(b) else b // c)
    return (0, b) if a >= 0 and c >= 0 else (-max(-a, b), max(-a, b))


def most(extent: int) -> int:
    """What the extent never exceeds: the one to plan memory for."""
    if not isinstance(extent, Size):
        return extent
    if math.isinf(high := interval(extent)[1]):
        raise FreeExtent(extent)
    return high


def is_free(*extents: Any) -> bool:
    return any(isinstance(extent, Size) for extent in extents)


def symbols_of(*extents: int) -> tuple[Symbol, ...]:
    found: set[Symbol] = set()
    for factor in (f for extent in extents for product, _ in _terms(extent) for f in product):
        found.update([factor] if isinstance(factor, Symbol) else symbols_of(*factor.operands))
    return tuple(sorted(found, key=repr))


def evaluated(
    extent: int, of_symbol: Callable[[Symbol], Any], functions: Mapping[str, Callable]
) -> Any:
    """The value in any arithmetic, given that of each dimension, and the three functions."""

    def value(factor: _Factor) -> Any:
        if isinstance(factor, Symbol):
            return of_symbol(factor)
        operands = (evaluated(operand, of_symbol, functions) for operand in factor.operands)
        return functions[factor.function](*operands)

    terms = [functools.reduce(operator.mul, [*map(value, xs), n]) for xs, n in _terms(extent)]
    return functools.reduce(operator.add, terms) if terms else 0


_FUNCTIONS: dict[str, Callable[..., int]] = {
    "least": least,
    "greatest": greatest,
    "floored": lambda a, b: a // b if b else 0,
}
_TIR_FUNCTIONS = {
    "least": tvm.te.min,
    "greatest": tvm.te.max,
    "floored": lambda a, b: tir.floordiv(a, b if isinstance(b, int) else tvm.te.max(b, 1)),
}


def substituted(extent: int, values: Mapping[Symbol, int]) -> int:
    """With these dimensions replaced by numbers or by other sizes."""
    return evaluated(extent, lambda symbol: values.get(symbol, symbol.size), _FUNCTIONS)


def typical(extent: int) -> int:
    """A number to weigh costs by. Of two extents, the one that divides the other is smaller."""
    if not isinstance(extent, Size):
        return extent
    return max(evaluated(extent, lambda _: _TYPICAL_LENGTH, _FUNCTIONS), 2)


def alternatives(extent: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each way to settle the minima and maxima: the value, and what must then not be negative."""
    call = next((call for call in _calls(extent) if call.function != "floored"), None)
    if call is None:
        yield extent, ()
        return
    for chosen, other in itertools.permutations(call.operands):
        gap = other - chosen if call.function == "least" else chosen - other
        settled = _settled(extent, call, chosen)
        yield from ((value, (gap, *gaps)) for value, gaps in alternatives(settled))


def _calls(extent: int) -> Iterator[_Call]:
    """The inner ones first."""
    for factor in (factor for product, _ in _terms(extent) for factor in product):
        if isinstance(factor, _Call):
            yield from itertools.chain(*map(_calls, factor.operands), [factor])


def _settled(extent: int, call: _Call, value: int) -> int:
    def function(*operands: int) -> int:
        return value if operands == call.operands else _FUNCTIONS[call.function](*operands)

    return evaluated(extent, lambda symbol: symbol.size, {**_FUNCTIONS, call.function: function})


def spelled(extent: int, names: Mapping[Symbol, str]) -> str:
    """As an expression of C, given the functions `least`, `greatest` and `floored`."""

    def text(factor: _Factor) -> str:
        if isinstance(factor, Symbol):
            return names[factor]
        return f"{factor.function}({', '.join(spelled(x, names) for x in factor.operands)})"

    parts = (
        f"{'-' if n < 0 else '+'} "
        + " * ".join([str(abs(n))] * (abs(n) != 1 or not product) + [*map(text, product)])
        for product, n in _terms(extent)
    )
    return " ".join(parts).removeprefix("+ ") or "0"


@_remembered
def as_tir(extent: int, dtype: str = "int32") -> tir.PrimExpr:
    if not isinstance(extent, Size):
        return tir.IntImm(dtype, extent)
    return evaluated(extent, lambda symbol: symbol.var.astype(dtype), _TIR_FUNCTIONS)


_READERS: dict[type, Callable[[int, int], int]] = {
    tir.Add: operator.add,
    tir.Sub: operator.sub,
    tir.Mul: operator.mul,
    tir.FloorDiv: operator.floordiv,
    tir.FloorMod: operator.mod,
    tir.Min: least,
    tir.Max: greatest,
}


def read_extent(expr: Any) -> int | None:
    """None for an extent that depends on the data, or on a variable that is not ours."""
    if isinstance(expr, tir.IntImm):
        return expr.value
    if isinstance(expr, tir.Var):
        symbol = _SYMBOLS.get(expr.handle.value)
        return symbol.size if symbol else None
    if isinstance(expr, tir.Cast):
        return read_extent(expr.value)
    if type(expr) not in _READERS:
        return None
    a, b = read_extent(expr.a), read_extent(expr.b)
    return None if a is None or b is None else _READERS[type(expr)](a, b)


def symbols_in(statement: tir.Stmt) -> tuple[Symbol, ...]:
    """The free dimensions that lowered code reads."""
    found = map(read_extent, tir.analysis.undefined_vars(statement)) if _SYMBOLS else ()
    return symbols_of(*(size for size in found if size is not None))
