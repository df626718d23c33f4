"""LiteRT's integer arithmetic, written with Relay's elementwise operators."""

from typing import Any

import numpy as np

from tvm_ext.ir.builder import Tensor, elementwise
from tvm_ext.support.fixed_point import split_multiplier


def compact(value: Any) -> np.ndarray:
    """An array; a scalar if all its values are equal."""
    array = np.asarray(value)
    return array.flat[0] if (array == array.flat[0]).all() else array


def centred(x: Tensor, zero_point: Any, dtype: str = "int32") -> Tensor:
    return x.astype(dtype) - compact(zero_point) if np.any(zero_point) else x.astype(dtype)


def shifted(x: Tensor, amount: Any) -> Tensor:
    return x >> compact(amount) if np.any(amount) else x


def scaled(
    x: Tensor,
    mantissa: np.ndarray,
    exponent: np.ndarray,
    *,
    zero_point: int = 0,
    left_shift: int = 0,
    negatives_matter: bool = True,
) -> Tensor:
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
    high = shifted(x.astype("int64") * compact(mantissa) + compact(nudge), first).astype("int32")
    if negatives_matter and second.any():
        sign = x >> 31
        high += sign if second.all() else elementwise("bitwise_and", sign, np.where(second, -1, 0))
    result = shifted(high, second)
    return result if rides or not zero_point else result + zero_point


def rescaled(x: Tensor, real: Any, zero_point: Any, dtype: str) -> Tensor:
    """`x * real + zero_point` for an int32 `x`, saturated to `dtype`."""
    return multiplied(x, *split_multiplier(real), zero_point, dtype)


def multiplied(
    x: Tensor, mantissa: np.ndarray, exponent: np.ndarray, zero_point: Any, dtype: str
) -> Tensor:
    signed = int(zero_point) > np.iinfo(dtype).min
    result = scaled(x, mantissa, exponent, zero_point=int(zero_point), negatives_matter=signed)
    return result if dtype == "int32" else result.saturated(dtype)


def rescaled_wide(x: Tensor, real: Any) -> Tensor:
    """`x * real` from and to int64. The multiplier has 15 bits, and halves round up."""
    mantissa, exponent = split_multiplier(real)
    short, amount = np.minimum((mantissa + 2**15) >> 16, 2**15 - 1), np.maximum(15 - exponent, 1)
    return shifted(x * compact(short) + compact(1 << amount - 1), amount)


def rescaled_in_double(x: Tensor, real: Any, zero_point: Any, dtype: str) -> Tensor:
    """`rescaled` as the dense layer does it: rounded once, in float64."""
    steps = elementwise("round", x.astype("float64") * compact(real))
    return (steps + zero_point).saturated(dtype)


def with_headroom(x: Tensor, real: float, bits: int) -> Tensor:
    """`(x << bits) * real`, from and to int32."""
    if (factor := real * 2**bits).is_integer():  # nothing to round
        return x * int(factor)
    return scaled(x, *split_multiplier(real), left_shift=bits)


def high_product(a: Tensor, b: Any) -> Tensor:
    """The product of two numbers with 31 fraction bits, in int64; halves round up."""
    return (a * b + (1 << 30)) >> 31


def rounding_shift(x: Tensor, amount: Tensor | int) -> Tensor:
    """`x / 2**amount`; halves round away from zero. An amount that varies needs int64."""
    sign = x >> np.iinfo(x.dtype).bits - 1
    if isinstance(amount, Tensor):  # doubled, so that an amount of zero has a half too
        return (x * 2 + raised(x.like(1), amount) + sign) >> amount + 1
    return (x + (1 << amount - 1) + sign) >> amount if amount else x


def raised(x: Tensor, amount: Tensor) -> Tensor:
    return elementwise("left_shift", x, amount)
