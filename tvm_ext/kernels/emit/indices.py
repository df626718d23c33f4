"""Index arithmetic that stays in Python integers for as long as it can."""

import functools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tvm import tir

from tvm_ext.ir import sizes
from tvm_ext.kernels.emit.vectors import Value

Index: TypeAlias = int | Value
INDEX = "int64"


def is_extent(*indices: Index) -> bool:
    """Whether these are numbers or sizes, rather than expressions of a loop's counter."""
    return all(isinstance(index, int | sizes.Size) for index in indices)


def as_expr(index: Index) -> Value:
    if isinstance(index, sizes.Size):
        return sizes.as_tir(index, INDEX)
    return _number(index) if isinstance(index, int) else index


@functools.lru_cache(maxsize=1024)
def _number(value: int) -> Value:
    return tir.IntImm(INDEX, value)


def ramp(index: Index, lanes: int, stride: int = 1) -> Value:
    return as_expr(index) if lanes == 1 else tir.Ramp(as_expr(index), as_expr(stride), lanes)


def scaled(index: Index, factor: int) -> Index:
    return index if isinstance(factor, int) and factor == 1 else index * factor


def total(terms: Iterable[Index]) -> Index:
    """`sum`, without the foreign calls that add a zero."""
    kept = [term for term in terms if not isinstance(term, int) or term]
    return sum(kept[1:], kept[0]) if kept else 0


def least(a: Index, b: Index) -> Index:
    return sizes.least(a, b) if is_extent(a, b) else tir.Min(as_expr(a), as_expr(b))


def greatest(a: Index, b: Index) -> Index:
    return sizes.greatest(a, b) if is_extent(a, b) else tir.Max(as_expr(a), as_expr(b))


def quotient(index: Index, by: int) -> Index:
    """Division of an index that is not negative."""
    if isinstance(by, int) and by == 1:
        return index
    if isinstance(index, int) and (index == 0 or isinstance(by, int)):
        return index and index // by
    return tir.truncdiv(as_expr(index), as_expr(by))


def remainder(index: Index, by: int) -> Index:
    if isinstance(index, int) and (index == 0 or isinstance(by, int)):
        return index and index % by
    return tir.truncmod(as_expr(index), as_expr(by))


def digits_of(index: Index, extents: Sequence[int]) -> list[Index]:
    """The coordinates of a flat index, outermost first."""
    digits: list[Index] = []
    for extent in reversed(extents[1:]):
        digits.append(remainder(index, extent))
        index = quotient(index, extent)
    return [index, *reversed(digits)] if extents else []


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
