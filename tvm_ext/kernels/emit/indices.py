"""Index arithmetic that stays in Python integers for as long as it can."""

from collections.abc import Sequence
from typing import TypeAlias

from tvm import tir

from tvm_ext.kernels.emit.vectors import Value

Index: TypeAlias = int | Value
INDEX = "int64"


def as_expr(index: Index) -> Value:
    return tir.IntImm(INDEX, index) if isinstance(index, int) else index


def ramp(index: Index, lanes: int, stride: int = 1) -> Value:
    return as_expr(index) if lanes == 1 else tir.Ramp(as_expr(index), as_expr(stride), lanes)


def least(a: Index, b: Index) -> Index:
    both = isinstance(a, int) and isinstance(b, int)
    return min(a, b) if both else tir.Min(as_expr(a), as_expr(b))


def greatest(a: Index, b: Index) -> Index:
    both = isinstance(a, int) and isinstance(b, int)
    return max(a, b) if both else tir.Max(as_expr(a), as_expr(b))


def quotient(index: Index, by: int) -> Index:
    """Division of an index that is not negative."""
    return index // by if isinstance(index, int) else tir.truncdiv(index, by)


def digits_of(index: Index, extents: Sequence[int]) -> list[Index]:
    """The coordinates of a flat index, outermost first."""
    digits: list[Index] = []
    for extent in reversed(extents[1:]):
        digits.append(index % extent if isinstance(index, int) else tir.truncmod(index, extent))
        index = quotient(index, extent)
    return [index, *reversed(digits)] if extents else []


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
