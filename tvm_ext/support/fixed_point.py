"""The fixed-point arithmetic of LiteRT's kernels, on int64 arrays. It makes their tables.

A number of `bits` bits with `whole` integer bits stands for `raw / 2**(bits - 1 - whole)`.
"""

import math
from typing import Any

import numpy as np


def round_half_away(x: Any) -> np.ndarray:
    whole = np.trunc(x)
    return whole + np.trunc(2 * (x - whole))


def split_multiplier(real: Any) -> tuple[np.ndarray, np.ndarray]:
    """`(mantissa, exponent)` with `real = mantissa * 2**(exponent - 31)`, to 31 bits."""
    fraction, exponent = np.frexp(np.asarray(real, "float64"))
    mantissa = round_half_away(fraction * 2.0**31).astype("int64")
    carry = mantissa == 2**31
    mantissa, exponent = mantissa >> carry, exponent.astype("int64") + carry
    return np.where(exponent < -31, 0, mantissa), np.where(exponent < -31, 0, exponent)


def saturate(x: Any, bits: int) -> np.ndarray:
    return np.clip(x, -(1 << bits - 1), (1 << bits - 1) - 1)


def high_product(a: Any, b: Any, bits: int = 32) -> np.ndarray:
    """The product of two fractions; halves round up."""
    return saturate((a * b + (1 << bits - 2)) >> bits - 1, bits)


def rounding_shift(x: Any, amount: int) -> np.ndarray:
    """`x / 2**amount`; halves round away from zero."""
    return (x + (1 << amount - 1) - (x < 0)) >> amount if amount else x


def scale(x: np.ndarray, real: float) -> np.ndarray:
    """`x * real`, rounded twice."""
    mantissa, exponent = map(int, split_multiplier(real))
    return rounding_shift(high_product(x << max(exponent, 0), mantissa), max(-exponent, 0))


def literal(real: float, whole: int, bits: int) -> int:
    """A constant of the algorithms: rounded to 32 bits first, and then to `bits`."""
    return int(rounding_shift(np.int64(round(real * 2.0 ** (31 - whole))), 32 - bits))


def exp_of_negative(x: np.ndarray, whole: int, bits: int) -> np.ndarray:
    """`exp(x)` as a fraction, for `x <= 0`: a series around -1/8, times a factor for each bit."""
    point = bits - 1 - whole
    quarter = 1 << point - 2
    rest = (x & quarter - 1) - quarter
    t = saturate(rest << whole, bits) + (1 << bits - 4)
    t2 = high_product(t, t, bits)
    higher = rounding_shift(high_product(t2, t2, bits), 2) + high_product(t2, t, bits)
    series = t + rounding_shift(high_product(higher, literal(1 / 3, 0, bits), bits) + t2, 1)
    centre = literal(math.exp(-1 / 8), 0, bits)
    result = saturate(centre + high_product(centre, series, bits), bits)
    for power in range(-2, min(whole, 5)):
        product = high_product(result, literal(math.exp(-(2.0**power)), 0, bits), bits)
        result = np.where((rest - x) >> point + power & 1, product, result)
    if whole > 5:
        result = np.where(x < -(1 << point + 5), 0, result)
    return np.where(x == 0, (1 << bits - 1) - 1, result)


def _two_over_one_plus(x: np.ndarray, bits: int) -> np.ndarray:
    """`2 / (1 + x)` with two integer bits, for a fraction `x`, by three Newton steps."""
    half = (x + (1 << bits - 1)) >> 1
    guess = literal(48 / 17, 2, bits) + high_product(half, literal(-32 / 17, 2, bits), bits)
    for _ in range(3):
        error = (1 << bits - 3) - high_product(half, guess, bits)
        guess = guess + saturate(high_product(guess, error, bits) << 2, bits)
    return guess


def logistic(x: np.ndarray, whole: int, bits: int) -> np.ndarray:
    upper = saturate(_two_over_one_plus(exp_of_negative(-abs(x), whole, bits), bits) << 1, bits)
    return np.select([x > 0, x < 0], [upper, (1 << bits - 1) - 1 - upper], 1 << bits - 2)


def tanh(x: np.ndarray, whole: int, bits: int) -> np.ndarray:
    ratio = _two_over_one_plus(exp_of_negative(-abs(x), whole + 1, bits), bits)
    return np.sign(x) * saturate((ratio - (1 << bits - 3)) << 2, bits)


def activation_steps(
    bounds: tuple[float, float], scale: np.ndarray | float, zero_point: np.ndarray | int, dtype: str
) -> tuple[int, int]:
    """Where LiteRT clips stored integers, for an activation with these real bounds."""
    steps = np.clip(np.array(bounds, "float32") / np.float32(scale), -(2**20), 2**20)
    info = np.iinfo(dtype)
    low, high = np.clip(round_half_away(steps) + zero_point, info.min, info.max)
    return int(low), int(high)
