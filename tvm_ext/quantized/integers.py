"""LiteRT's integer arithmetic, written with Relay's elementwise operators."""

from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.ir.graph import constant
from tvm_ext.support.fixed_point import split_multiplier


def number(value: Any, dtype: str = "int32") -> relay.Constant:
    """A constant; a scalar if all its values are equal."""
    array = np.asarray(value)
    return constant(array.flat[0] if (array == array.flat[0]).all() else array, dtype)


def centred(x: relay.Expr, zero_point: Any, dtype: str = "int32") -> relay.Expr:
    wide = relay.cast(x, dtype)
    return wide - number(zero_point, dtype) if np.any(zero_point) else wide


def shifted(x: relay.Expr, amount: Any, dtype: str = "int32") -> relay.Expr:
    return relay.right_shift(x, number(amount, dtype)) if np.any(amount) else x


def saturated(x: relay.Expr, dtype: str) -> relay.Expr:
    """An int32 or float tensor, clipped and cast to an integer type."""
    info = np.iinfo(dtype)
    return relay.cast(relay.clip(x, float(info.min), float(info.max)), dtype)


def narrowed(x: relay.Expr, dtype: str) -> relay.Expr:
    return x if dtype == "int32" else saturated(x, dtype)


def scaled(
    x: relay.Expr,
    mantissa: np.ndarray,
    exponent: np.ndarray,
    *,
    zero_point: int = 0,
    left_shift: int = 0,
    negatives_matter: bool = True,
) -> relay.Expr:
    """`(x << left_shift) * mantissa * 2**(exponent - 31) + zero_point`, from and to int32.

    LiteRT rounds twice: the 31-bit product with halves up, then the shift with halves away from
    zero. The half of the second rounding and the zero point ride along in the first one's nudge,
    and the sign of `x` turns "up" into "away". That last step is spared if negative results are
    clipped anyway.
    """
    first = np.maximum(31 - left_shift - np.maximum(exponent, 0), 1)
    second = np.maximum(-exponent, 0)
    rides = bool(second.max() <= 20 and abs(zero_point) < 256)  # or it might overflow
    carried = ((1 << second) >> 1) + (zero_point << second if rides else 0)
    nudge = (1 << first - 1) + (carried << first)
    product = relay.cast(x, "int64") * number(mantissa, "int64") + number(nudge, "int64")
    high = relay.cast(shifted(product, first, "int64"), "int32")
    if negatives_matter and second.any():
        sign = shifted(x, 31)
        high += sign if second.all() else relay.bitwise_and(sign, number(np.where(second, -1, 0)))
    result = shifted(high, second)
    return result if rides or not zero_point else result + number(zero_point)


def rescaled(x: relay.Expr, real: Any, zero_point: Any, dtype: str) -> relay.Expr:
    """`x * real + zero_point` for an int32 `x`, saturated to `dtype`."""
    return multiplied(x, *split_multiplier(real), zero_point, dtype)


def multiplied(
    x: relay.Expr, mantissa: np.ndarray, exponent: np.ndarray, zero_point: Any, dtype: str
) -> relay.Expr:
    signed = int(zero_point) > np.iinfo(dtype).min
    result = scaled(x, mantissa, exponent, zero_point=int(zero_point), negatives_matter=signed)
    return narrowed(result, dtype)
