"""LiteRT's integer softmax, for `quantize(softmax(dequantize(x) * beta))`, and its logarithm."""

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, elementwise, emit
from tvm_ext.ir.graph import Kind, TensorType
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.ir.sizes import most
from tvm_ext.quantized import elementary, tables
from tvm_ext.quantized.calls import QnnCall, dtype_of, scalars
from tvm_ext.quantized.integers import high_product, raised, rounding_shift, scaled
from tvm_ext.support import fixed_point

_DIFFERENCE_BITS = 5  # integer bits of the scaled distance from a row's maximum
_SUM_BITS = 12  # integer bits of the sum of the exponentials
_WIDE_STEP = 10 / 65535  # of the argument of the 16-bit exponential


def lower(call: QnnCall) -> Tensor | None:
    """The chain that ends in this quantize call, if it is one that LiteRT has a kernel for."""
    softmax = call.node.inputs[0]
    if softmax.op != "nn.softmax" or not isinstance(softmax.type, TensorType):
        return None
    logits, factors = softmax.inputs[0], []
    if logits.op == "multiply":
        logits, *factors = sorted(logits.inputs, key=lambda node: node.kind is Kind.CONSTANT)
    if logits.op != "qnn.dequantize":
        return None
    x, scale, _ = logits.inputs
    parameters = scalars(*call.node.inputs[1:], scale, *factors)
    if parameters is None or call.dtype not in (dtype_of(x), "int16"):
        return None
    info, axis = np.iinfo(call.dtype), softmax.attrs["axis"]
    step = float(np.prod(parameters[2:], dtype="float64"))

    def has_grid(levels: int, zero_point: int) -> bool:
        return abs(parameters[0] * levels - 1) <= 1e-3 and parameters[1] == zero_point

    if dtype_of(x) == "int16" and has_grid(2**15, 0) and step > 0:
        return _wide_levels(call.lowered(x), step, axis)
    is_resolved = step * 2 ** (31 - _DIFFERENCE_BITS) > 1
    if dtype_of(x) in BYTE_DTYPES and has_grid(2**info.bits, info.min) and is_resolved:
        return (_levels(call.lowered(x), step, axis, info.bits) + info.min).saturated(call.dtype)
    return None


def log_levels(x: Tensor, step: float) -> Tensor:
    """The logarithms of the probabilities along the last axis of 8-bit values, in 16ths."""
    distances, total = _distances_and_total(x, step, x.rank - 1)
    exact = _entries(_arguments(step), distances) - elementary.logarithm(total, _SUM_BITS)
    return rounding_shift(exact, 31 - _DIFFERENCE_BITS - 4).astype("int32")


def _levels(x: Tensor, step: float, axis: int, bits: int) -> Tensor:
    """The probabilities with `bits` fraction bits, as int32."""
    distances, total = _distances_and_total(x, step, axis)
    # total = (1 + fraction) * 2**magnitude, and it lies between 1 and the row's length.
    magnitude = _magnitude(total >> 31 - _SUM_BITS, x.shape[axis])
    inverse = elementary.reciprocal(total * (1 << _SUM_BITS - 1) >> magnitude)
    exponentials = _entries(_exponentials(step), distances)
    halves = high_product(exponentials, inverse) >> magnitude + (30 - bits)
    return ((halves + 1) >> 1).astype("int32")


def _wide_levels(x: Tensor, step: float, axis: int) -> Tensor:
    """Of 16-bit values. The exponential and the reciprocal are interpolated."""
    unit, wide = np.float64(2 / 65535), x.astype("int32")
    below = wide - emit(relay.max, wide, axis, keepdims=True)
    arguments = scaled(below, *fixed_point.split_multiplier(step / _WIDE_STEP)) + 32767
    knots = tables.knots(np.exp, np.float64(_WIDE_STEP), unit, 32767)
    exponentials = tables.interpolated(elementwise("maximum", arguments, -32768), knots)
    total = emit(relay.sum, exponentials, axis, keepdims=True).astype("int64")
    amount = _magnitude(total >> 14, 2 * x.shape[axis]) + 14
    fraction = (raised(total, 30 - amount) + 2**13 >> 14) - 3 * 2**15
    knots = tables.knots(lambda v: 1 / (1 + v), unit / 2, unit, -32768)
    inverse = tables.interpolated(fraction.astype("int32").clip(-32768, 32767), knots)
    halves = exponentials * inverse >> amount.astype("int32") - 1
    return ((halves + 1) >> 1).saturated("int16")


def _distances_and_total(x: Tensor, step: float, axis: int) -> tuple[Tensor, Tensor]:
    wide = x.astype("int32")
    distances = emit(relay.max, wide, axis, keepdims=True) - wide
    terms = _entries(fixed_point.rounding_shift(_exponentials(step), _SUM_BITS), distances)
    return distances, emit(relay.sum, terms, axis, keepdims=True)


def _magnitude(x: Tensor, largest: int) -> Tensor:
    return _entries(np.log2(np.arange(most(largest) + 1).clip(1)), x.astype("int32"))


def _entries(table: np.ndarray, indices: Tensor) -> Tensor:
    return emit(relay.take, Tensor.of(table, "int64"), indices, axis=0)


def _arguments(step: float) -> np.ndarray:
    """`-step * distance` for each distance from the maximum; -32 for those that LiteRT skips."""
    one = 2 ** (31 - _DIFFERENCE_BITS)
    mantissa, exponent = fixed_point.split_multiplier(min(step * one, 2**31 - 1))
    reach = (2**_DIFFERENCE_BITS - 1) * one >> exponent
    distances = np.arange(256)
    arguments = fixed_point.high_product(-np.minimum(distances, reach) << exponent, mantissa)
    return np.where(distances <= reach, arguments, -(2**31))


def _exponentials(step: float) -> np.ndarray:
    """With 31 fraction bits. That of -32 is zero."""
    return fixed_point.exp_of_negative(_arguments(step), _DIFFERENCE_BITS, 32)
