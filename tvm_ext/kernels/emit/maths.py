"""exp, sigmoid, tanh and erf on float32 vectors, without a call into libm.

The polynomials are minimax fits. docs/kernels.md states the error bounds that the tests hold.
A NaN passes through every clamp.
"""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.vectors import Value, lanes_of, literal, reinterpret, vector_type

_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
_ROUNDER = 12582912.0 + 127  # adding 1.5 * 2^23 leaves an integer in the low bits; 127 is the bias
# e^r for |r| <= ln(2) / 2
_EXP = (1, 0.999999706, 0.499991481, 0.166676376, 0.0418981206, 0.00829029324)
# The same for |r| <= ln(2) / 2 / size, beside a table of this size
_SHORT_EXP = {8: (1, 1.00000005, 0.500064781, 0.166642985), 32: (1, 1.00001465, 0.500000533)}
_LEAST_EXPONENT, _INFINITE_EXPONENT = -127 * math.log(2), 128 * math.log(2)
# tanh(x) / x in x^2, below 0.55
_TANH = (1, -0.333329466, 0.133207239, -0.0526717372, 0.0164374309)
# erf(x) / x as a ratio of polynomials in x^2; beyond the limit erf rounds to 1
_ERF_LIMIT = 3.9
_ERF_ABOVE = (1.12837915, 0.189669423, 0.0526683889, 0.00373844821, 0.00028506282, 2.06643034e-06)
_ERF_BELOW = (1, 0.501422931, 0.113819999, 0.0149144817, 0.0011573979, 3.82696113e-05)


def _like(x: Value, number: float) -> Value:
    return literal(number, "float32", lanes_of(x))


def _bits(x: Value) -> Value:
    return reinterpret(x, vector_type("int32", lanes_of(x)))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = _like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = tir.Add(tir.Mul(total, x), _like(x, coefficient))
    return total


def _clamp(code: Code, x: Value, low: float, high: float) -> Value:
    return code.bounded("minimum", _like(x, high), code.bounded("maximum", _like(x, low), x))


def _reduce(code: Code, x: Value, sign: int = 1) -> tuple[Value, Value]:
    """e^(sign * x) as (e^r, n + 127 in the low bits), where sign * x = n ln 2 + r."""
    x = code.hold(x)
    rounded = code.hold(x * _like(x, sign * _LOG2_E) + _like(x, _ROUNDER))
    n = code.hold(rounded - _like(x, _ROUNDER))
    r = code.hold(n * _like(x, -sign * _LN2_LOW) + (n * _like(x, -sign * _LN2_HIGH) + x))
    return _polynomial(r, [c * sign**power for power, c in enumerate(_EXP)]), rounded


def _power_of_two(biased: Value) -> Value:
    return reinterpret(biased << 23, vector_type("float32", lanes_of(biased)))


def _normal_exp(code: Code, x: Value, sign: int = 1) -> Value:
    """e^(sign * x), from 0 at the least exponent to infinity at the infinite one."""
    if not (tables := code.tables) or lanes_of(x) != tables.lanes:
        fraction, rounded = _reduce(code, x, sign)
        return fraction * _power_of_two(_bits(rounded))
    # Now n has a fraction, which picks the mantissa of 2^n.
    x, shift = code.hold(x), 24 - tables.size.bit_length()
    rounder = _like(x, 1.5 * 2**shift + 127)
    rounded = code.hold(x * _like(x, sign * _LOG2_E) + rounder)
    r = code.hold((rounded - rounder) * _like(x, -sign * math.log(2)) + x)
    numbers = np.arange(tables.size)
    mantissas = np.exp2(numbers / tables.size).astype("float32").view("int32") % 2**23
    surplus = tables.look_up((mantissas - (numbers << shift)).tolist(), _bits(rounded))
    scale = reinterpret((_bits(rounded) << shift) + surplus, str(x.dtype))
    return _polynomial(r, [c * sign**n for n, c in enumerate(_SHORT_EXP[tables.size])]) * scale


def exp(code: Code, x: Value) -> Value:
    """Overflows to infinity and underflows through the denormals, by scaling in two steps."""
    fraction, rounded = _reduce(code, _clamp(code, x, -104.0, 89.0))
    n = code.hold(_bits(rounded) - _bits(_like(x, _ROUNDER)))
    half = code.hold(n >> 1)
    return fraction * _power_of_two(half + 127) * _power_of_two(n - half + 127)


def exp_of_negative(code: Code, x: Value) -> Value:
    """e^x for x <= 0, as softmax needs it; exactly 0 below the normal range."""
    return _normal_exp(code, code.bounded("maximum", _like(x, _LEAST_EXPONENT), x))


def sigmoid_denominator(code: Code, x: Value) -> Value:
    """1 + e^-x, which is infinite at the lower clamp."""
    return _normal_exp(code, _clamp(code, x, -_INFINITE_EXPONENT, 87.0), sign=-1) + _like(x, 1)


def sigmoid(code: Code, x: Value) -> Value:
    return tir.Div(_like(x, 1), sigmoid_denominator(code, x))


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    sign = _bits(x) & literal(-(2**31), "int32", lanes_of(x))
    return reinterpret(_bits(magnitude) | sign, str(x.dtype))


def tanh(code: Code, x: Value) -> Value:
    x = code.hold(x)
    size = code.hold(tir.abs(x))
    small = x * _polynomial(code.hold(x * x), _TANH)
    decay = code.hold(exp_of_negative(code, size * _like(x, -2)))
    large = tir.Div(_like(x, 1) - decay, _like(x, 1) + decay)
    return tir.Select(size < _like(x, 0.55), small, _with_sign_of(x, large))


def erf(code: Code, x: Value) -> Value:
    x = code.hold(_clamp(code, x, -_ERF_LIMIT, _ERF_LIMIT))
    square = code.hold(x * x)
    return tir.Div(x * _polynomial(square, _ERF_ABOVE), _polynomial(square, _ERF_BELOW))
