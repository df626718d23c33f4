"""LiteRT's 8-bit softmax, for `quantize(softmax(dequantize(x) * beta))`."""

import functools

import numpy as np
from tvm import relay

from tvm_ext.ir.graph import Kind, TensorType, constant
from tvm_ext.quantized import integers
from tvm_ext.quantized.site import Site, dtype_of, is_8_bit, scalars
from tvm_ext.support import fixed_point

_DIFFERENCE_BITS = 5  # integer bits of the scaled distance from a row's maximum
_SUM_BITS = 12  # integer bits of the sum of the exponentials

_number = functools.partial(integers.number, dtype="int64")
_shifted = functools.partial(integers.shifted, dtype="int64")


def lower(site: Site) -> relay.Expr | None:
    """The chain that ends in this quantize call, if it is one that LiteRT has a kernel for."""
    softmax = site.node.inputs[0]
    if softmax.op != "nn.softmax" or not isinstance(softmax.type, TensorType):
        return None
    logits, factors = softmax.inputs[0], []
    if logits.op == "multiply":
        logits, *factors = sorted(logits.inputs, key=lambda node: node.kind is Kind.CONSTANT)
    if logits.op != "qnn.dequantize" or not is_8_bit(site.node):
        return None
    x, scale, _ = logits.inputs
    parameters, lowest = scalars(*site.node.inputs[1:], scale, *factors), np.iinfo(site.dtype).min
    if parameters is None or dtype_of(x) != site.dtype or parameters[1] != lowest:
        return None
    step = float(np.prod(parameters[2:], dtype="float64"))
    if abs(parameters[0] * 256 - 1) > 1e-3 or step * 2 ** (31 - _DIFFERENCE_BITS) <= 1:
        return None
    axis = softmax.attrs["axis"]
    levels = _levels(site.new[x], step, axis, softmax.type.shape[axis])
    return integers.saturated(levels + integers.number(lowest), site.dtype)


def _levels(x: relay.Expr, step: float, axis: int, length: int) -> relay.Expr:
    """The probabilities in 256ths, as int32."""
    wide = relay.cast(x, "int32")
    distances = relay.max(wide, axis, keepdims=True) - wide
    exponentials = _exponentials(step)
    terms = constant(fixed_point.rounding_shift(exponentials, _SUM_BITS))
    total = relay.sum(relay.take(terms, distances, axis=0), axis, keepdims=True)
    # total = (1 + fraction) * 2**magnitude, and it lies between 1 and the row's length.
    logarithms = constant(np.log2(np.arange(length + 1).clip(1)), "int64")
    magnitude = relay.take(logarithms, relay.cast(_shifted(total, 31 - _SUM_BITS), "int32"), axis=0)
    half = relay.right_shift(total * _number(1 << _SUM_BITS - 1), magnitude)
    share = _high_product(relay.take(constant(exponentials), distances, axis=0), _reciprocal(half))
    halves = relay.right_shift(share, magnitude + _number(22))
    return relay.cast(_shifted(halves + _number(1), 1), "int32")


def _exponentials(step: float) -> np.ndarray:
    """`exp(-step * distance)` with 31 fraction bits, for each distance from the maximum."""
    one = 2 ** (31 - _DIFFERENCE_BITS)
    mantissa, exponent = fixed_point.split_multiplier(min(step * one, 2**31 - 1))
    reach = (2**_DIFFERENCE_BITS - 1) * one >> exponent
    distances = np.arange(256)
    arguments = fixed_point.high_product(-np.minimum(distances, reach) << exponent, mantissa)
    values = fixed_point.exp_of_negative(arguments, _DIFFERENCE_BITS, 32)
    return np.where(distances <= reach, values, 0)


def _high_product(a: relay.Expr, b: relay.Expr) -> relay.Expr:
    return _shifted(a * b + _number(1 << 30), 31)


def _reciprocal(half: relay.Expr) -> relay.Expr:
    """`1 / (2 * half)` for `half` in [0.5, 1): the Newton steps of `fixed_point`, at run time."""
    start, slope = (_number(fixed_point.literal(c / 17, 2, 32)) for c in (48, -32))
    guess = start + _high_product(half, slope)
    for _ in range(3):
        guess += _high_product(guess, _number(1 << 29) - _high_product(half, guess)) * _number(4)
    return relay.minimum(guess * _number(2), _number(2**31 - 1))
