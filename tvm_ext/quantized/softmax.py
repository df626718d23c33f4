"""LiteRT's 8-bit softmax, for `quantize(softmax(dequantize(x) * beta))`."""

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, elementwise, emit
from tvm_ext.ir.graph import Kind, TensorType
from tvm_ext.quantized.calls import QnnCall, dtype_of, is_8_bit, scalars
from tvm_ext.support import fixed_point

_DIFFERENCE_BITS = 5  # integer bits of the scaled distance from a row's maximum
_SUM_BITS = 12  # integer bits of the sum of the exponentials


def lower(call: QnnCall) -> Tensor | None:
    """The chain that ends in this quantize call, if it is one that LiteRT has a kernel for."""
    softmax = call.node.inputs[0]
    if softmax.op != "nn.softmax" or not isinstance(softmax.type, TensorType):
        return None
    logits, factors = softmax.inputs[0], []
    if logits.op == "multiply":
        logits, *factors = sorted(logits.inputs, key=lambda node: node.kind is Kind.CONSTANT)
    if logits.op != "qnn.dequantize" or not is_8_bit(call.node):
        return None
    x, scale, _ = logits.inputs
    parameters, lowest = scalars(*call.node.inputs[1:], scale, *factors), np.iinfo(call.dtype).min
    if parameters is None or dtype_of(x) != call.dtype or parameters[1] != lowest:
        return None
    step = float(np.prod(parameters[2:], dtype="float64"))
    if abs(parameters[0] * 256 - 1) > 1e-3 or step * 2 ** (31 - _DIFFERENCE_BITS) <= 1:
        return None
    axis = softmax.attrs["axis"]
    levels = _levels(call.lowered(x), step, axis, softmax.type.shape[axis])
    return (levels + lowest).saturated(call.dtype)


def _levels(x: Tensor, step: float, axis: int, length: int) -> Tensor:
    """The probabilities in 256ths, as int32."""
    wide = x.astype("int32")
    distances = emit(relay.max, wide, axis, keepdims=True) - wide
    exponentials = _exponentials(step)
    terms = _entries(fixed_point.rounding_shift(exponentials, _SUM_BITS), distances)
    total = emit(relay.sum, terms, axis, keepdims=True)
    # total = (1 + fraction) * 2**magnitude, and it lies between 1 and the row's length.
    logarithms = np.log2(np.arange(length + 1).clip(1))
    magnitude = _entries(logarithms, (total >> 31 - _SUM_BITS).astype("int32"))
    half = total * (1 << _SUM_BITS - 1) >> magnitude
    halves = _high_product(_entries(exponentials, distances), _reciprocal(half)) >> magnitude + 22
    return ((halves + 1) >> 1).astype("int32")


def _entries(table: np.ndarray, indices: Tensor) -> Tensor:
    return emit(relay.take, Tensor.of(table, "int64"), indices, axis=0)


def _exponentials(step: float) -> np.ndarray:
    """`exp(-step * distance)` with 31 fraction bits, for each distance from the maximum."""
    one = 2 ** (31 - _DIFFERENCE_BITS)
    mantissa, exponent = fixed_point.split_multiplier(min(step * one, 2**31 - 1))
    reach = (2**_DIFFERENCE_BITS - 1) * one >> exponent
    distances = np.arange(256)
    arguments = fixed_point.high_product(-np.minimum(distances, reach) << exponent, mantissa)
    values = fixed_point.exp_of_negative(arguments, _DIFFERENCE_BITS, 32)
    return np.where(distances <= reach, values, 0)


def _high_product(a: Tensor, b: Tensor) -> Tensor:
    return (a * b + (1 << 30)) >> 31


def _reciprocal(half: Tensor) -> Tensor:
    """`1 / (2 * half)` for `half` in [0.5, 1): the Newton steps of `fixed_point`, at run time."""
    start, slope = (half.like(fixed_point.literal(c / 17, 2, 32)) for c in (48, -32))
    guess = start + _high_product(half, slope)
    for _ in range(3):
        guess += _high_product(guess, (1 << 29) - _high_product(half, guess)) * 4
    return elementwise("minimum", guess * 2, 2**31 - 1)
