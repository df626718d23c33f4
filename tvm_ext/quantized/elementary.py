"""LiteRT's reciprocal, inverse square root and logarithm, for numbers known only at run time.

Operands and results are int64 tensors that hold 32-bit fixed-point numbers.
"""

import math

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, elementwise, emit, where
from tvm_ext.quantized.integers import high_product, raised, rounding_shift
from tvm_ext.support.fixed_point import literal

_LARGEST = 2**31 - 1


def bit_length(x: Tensor) -> Tensor:
    """Of numbers that are not negative. It is the exponent of their floats."""
    if x.array is not None:
        return x.like(np.frexp(x.array)[1])
    exponent = emit(relay.reinterpret, x.astype("float64"), "int64") >> 52
    return elementwise("maximum", exponent - 1022, 0)


def reciprocal(half: Tensor) -> Tensor:
    """`1 / (2 * half)` for `half` in [0.5, 1), by three Newton steps."""
    guess = high_product(half, literal(-32 / 17, 2, 32)) + literal(48 / 17, 2, 32)
    for _ in range(3):
        guess += high_product(guess, (1 << 29) - high_product(half, guess)) * 4
    return _capped(guess * 2)


def divided_by_root(x: Tensor, square: Tensor, bits: int = 0) -> Tensor:
    """`x * 2**bits / sqrt(square)` for integers, by five Newton steps. Zero counts as one."""
    pairs = (31 - bit_length(square)) >> 1
    half = rounding_shift(raised(square, pairs * 2) >> 3, 1)  # in [1/8, 1/2), with 3 integer bits
    guess = x.like(1 << 28)
    for _ in range(5):
        cube = _capped(high_product(high_product(guess, guess), guess) * 64)
        guess = _kept((high_product(guess, 3 << 27) - high_product(half, cube)) * 8)
    mantissa = raised(high_product(guess, _fraction(0.5**0.5)), _positive(pairs - 12))
    mantissa = _kept(where(square > 1, mantissa, _LARGEST))
    exponent = bits - _positive(12 - pairs)
    product = high_product(raised(x, _positive(exponent)), mantissa)
    return rounding_shift(product, _positive(-exponent))


def logarithm(x: Tensor, whole: int) -> Tensor:
    """`log(x)` with five integer bits, for `x >= 1` with `whole` of them.

    `x` is split into a power of sqrt(2) and a rest near 2**-0.25, where a rational function fits.
    """
    root, fourth = _fraction(0.5**0.5), 2**0.25
    room, more = 31 - bit_length(x), 31 - bit_length(high_product(x, root))
    rests = high_product(raised(x, room), root) * 2, raised(x, more)
    rest = _kept(_capped(elementwise("minimum", *rests)))
    quarters = elementwise("maximum", (whole - room) * 4 - 3, (whole - more) * 4 - 1)
    centre = _fraction(1 / fourth)
    q, mean = (rest - centre) * 2, (rest + centre + 1) >> 1
    square = high_product(q, q)
    cubic = high_product(high_product(q, square), _fraction(11 / 240 * fourth))
    series = q + high_product(square, _fraction(fourth / 20)) + _fraction(2 / fourth - fourth)
    excess = high_product(mean, series) + high_product(q, _fraction(fourth / 4))
    inverse = reciprocal(_kept((excess + 2**31) >> 1))
    of_rest = high_product(rounding_shift(high_product(q, rest) + cubic, 6), inverse)
    return _kept((high_product(quarters * 2**23, _fraction(math.log(2))) + of_rest) * 2)


def _fraction(real: float) -> int:
    return literal(real, 0, 32)


def _capped(x: Tensor) -> Tensor:
    return elementwise("minimum", x, _LARGEST)


def _positive(x: Tensor) -> Tensor:
    return elementwise("maximum", x, 0)


def _kept(x: Tensor) -> Tensor:
    """Stored, since TVM repeats an expression at each use, and these steps would multiply that."""
    return x if x.array is not None else emit(relay.annotation.stop_fusion, x)
