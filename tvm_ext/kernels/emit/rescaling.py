"""Requantization as one step, for an instruction set that has instructions for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.indices import ceil_div
from tvm_ext.kernels.emit.steps import Bounds
from tvm_ext.kernels.emit.vectors import (
    Value,
    convert,
    intrinsic,
    lanes_of,
    literal,
    parts,
    resized,
)

RESCALE = "rescale"  # detail: Rescaling
SATURATE = "saturate"  # of one int32 to 8 bits; detail: Saturation
FLOOR = "floor_of_line"  # floor(x * high + down(x * low + offset)): see `select.float_rescalings`


@dataclass(frozen=True)
class Saturation:
    zero_point: int  # is added first
    clamp: Bounds


@dataclass(frozen=True)
class Rescaling:
    """`round(round(x * mantissa / 2**first) / 2**second) + zero_point`, with halves rounded up.

    With a `nudge`, its bits from `first` up are added in place of the second half and zero point.
    """

    names: tuple[str, ...]  # of the step's arguments: x, mantissa, first; second, mask, nudge
    zero_point: int
    away: bool  # the second rounding takes halves away from zero; with a mask, in its lanes
    headroom: bool  # `x << 31 - first` is known to fit int32; if not, the result saturates anyway
    clamp: Bounds | None = None  # of a result that has 8 bits


def in_registers(code: Code, value: Value, lanes: int) -> list[Value]:
    """As int32, in whole vectors."""
    whole = resized(convert(value, "int32"), ceil_div(lanes_of(value), lanes) * lanes)
    return parts(code.hold(whole), lanes)


def pairs(values: Sequence[Value]) -> list[list[Value]]:
    """An odd last one is paired with itself."""
    return [[values[n], values[min(n + 1, len(values) - 1)]] for n in range(0, len(values), 2)]


def clamped(value: Value, dtype: str, clamp: Bounds, lanes: int) -> Value:
    limits, (low, high) = np.iinfo(dtype), clamp
    if low > limits.min:
        value = tir.Max(value, literal(low, dtype, lanes_of(value)))
    if high < limits.max:
        value = tir.Min(value, literal(high, dtype, lanes_of(value)))
    return resized(value, lanes)


def saturating_add(a: Value, b: Value) -> Value:
    return intrinsic("llvm.sadd.sat", a.dtype, a, b)
