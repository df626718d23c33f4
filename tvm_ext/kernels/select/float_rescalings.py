"""LiteRT's requantization as two float32 multiply-adds that round down. It gives the same bits.

    floor((x * mantissa + nudge) / 2**shift)  ==  floor(x * high + down(x * low + offset))

`high` is the multiplier cut off at 2**-23, and `low` the rest. While the inner sum is below 2, it
is rounded down to a multiple of 2**-23 or less. `x * high` and every integer are such multiples, so
that rounding never takes the total past an integer. Multipliers that are too small or too large
for this argument are checked on both sides of each step that their sums can reach.
"""

from dataclasses import dataclass

import numpy as np

from tvm_ext.kernels.emit.steps import Bounds

_DIGITS = 24  # of a float32
_PROVEN_SHIFTS = range(31, 46)  # results are far beyond 8 bits where |x| passes 2**23
_NORMAL = 2**30  # the least mantissa that has all its bits
_SAFE = 2**31 - 2**10  # results that convert to int32, and then take a zero point


@dataclass(frozen=True)
class Lanes:
    """`clamp((x * mantissa + nudge) >> shift) + zero_point`; a negative x has its own nudge."""

    mantissa: np.ndarray
    shift: np.ndarray
    nudge: np.ndarray
    negative_nudge: np.ndarray
    least: np.ndarray  # of x
    greatest: np.ndarray
    clamp: Bounds
    zero_point: int = 0


def float_factors(lanes: Lanes) -> list[np.ndarray] | None:
    """High, low, the offset and that of a negative x; None unless they are exact for every x."""
    cut = np.clip(lanes.shift - (_DIGITS - 1), 31 - _DIGITS, _DIGITS)
    high = lanes.mantissa >> cut << cut
    exact = [high, lanes.mantissa - high, lanes.nudge, lanes.negative_nudge]
    rounded = [part.astype("float32") for part in exact]
    proven = np.isin(lanes.shift, _PROVEN_SHIFTS) & (lanes.mantissa >= _NORMAL)
    proven &= np.maximum(-lanes.least, lanes.greatest) * (high / 2.0**lanes.shift) < _SAFE - 2**9
    for whole, real in zip(exact[2:], rounded[2:], strict=True):
        proven &= (whole == real.astype("int64")) & (whole >= 0) & (whole >> lanes.shift == 0)
    given = lanes.mantissa, lanes.shift, *exact[2:], lanes.least, lanes.greatest
    rows = np.stack([*given, *(part.astype("int64") for part in rounded)], axis=1)[~proven]
    if not all(_agree(lanes.clamp, *row) for row in np.unique(rows, axis=0).tolist()):
        return None
    return [np.ldexp(part, -lanes.shift).astype("float32") for part in rounded]


def _agree(
    clamp: Bounds, mantissa: int, shift: int, nudge: int, negative_nudge: int, least: int,
    greatest: int, high: int, low: int, *offsets: int,
) -> bool:  # fmt: skip
    """Both ways rise with x, so they are equal if their steps lie at the same places."""

    def in_integers(x: int) -> int:
        return x * mantissa + (negative_nudge if x < 0 else nudge) >> shift

    def in_floats(x: int) -> int:
        real = int(np.float32(x))
        inner = real * low + offsets[x < 0]
        lost = max(inner.bit_length() - _DIGITS, 0)
        return real * high + (inner >> lost << lost) >> shift

    def clamped(result: int) -> int:
        return min(max(result, clamp[0]), clamp[1])

    if max(abs(in_floats(least)), abs(in_floats(greatest))) >= _SAFE:
        return False
    places = {least, greatest, -1, 0}
    for result in range(clamped(in_integers(least)), clamped(in_integers(greatest))):
        for added in {nudge, negative_nudge} if mantissa else ():
            step = -((added - (result + 1 << shift)) // mantissa)
            places |= {step - 1, step}
    reached = (x for x in places if least <= x <= greatest)
    return all(clamped(in_integers(x)) == clamped(in_floats(x)) for x in reached)
