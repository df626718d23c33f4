"""QDQ operators, and the standard's operators on quantized integers."""

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.convolutions import convolve, with_bias
from tvm_ext.frontend.from_onnx.converters.convolution import window_of
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.frontend.from_onnx.storage import dtype_name
from tvm_ext.ir.builder import Tensor, elementwise, emit, supported, where
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.ir.quantized_arrays import LEVEL_DTYPES, QuantizedArray, QuantizedConstant
from tvm_ext.quantized.onnx import rounded
from tvm_ext.quantized.products import integer_dense, sums_fit
from tvm_ext.support.errors import Error, Unsupported

_PACKED_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}


def _spread(parameter: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point, shaped to broadcast over `x`."""
    if parameter.size == 1:
        return parameter.reshape()
    if block:
        return arrays.take(parameter, arrays.arange(x.shape[axis]) // block, axis)
    return parameter.along(axis, x) if parameter.rank == 1 else parameter


def _fits_qnn(dtype: str, scale: Tensor, zero: Tensor) -> bool:
    return _are_constant(scale, zero) and dtype in BYTE_DTYPES and scale.size == zero.size == 1


def _are_constant(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.array is not None for tensor in tensors)


def in_bytes(x: Tensor) -> Tensor:
    """A constant of two or four bits, with a byte for each value."""
    return x.astype("int8") if x.dtype in _PACKED_RANGES and x.array is not None else x


def quantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, dtype: str, axis: int = 1, block: int = 0
) -> Tensor:
    is_constant = _are_constant(x, scale, zero)
    if "int" not in (dtype if is_constant and dtype in _PACKED_RANGES else supported(dtype)):
        raise Unsupported(f"quantizing to {dtype} is not supported")
    zero = (zero or Tensor.of(0)).astype("int32")
    if not is_constant and _fits_qnn(dtype, scale, zero) and x.dtype == scale.dtype == "float32":
        return emit(relay.qnn.quantize, x, scale.reshape(), zero.reshape(), out_dtype=dtype)
    steps = (x.astype(scale.dtype) / _spread(scale, x, axis, block)).astype("float32")
    zero = _spread(zero, x, axis, block)
    if not is_constant:
        return rounded(steps, zero, dtype)
    limits = _PACKED_RANGES.get(dtype) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    levels = np.clip(np.rint(np.nan_to_num(steps.value)) + zero.value, *limits)
    return Tensor.of(levels, "int8" if dtype in _PACKED_RANGES else dtype)


def quantized_array(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int = 0
) -> QuantizedArray:
    """For constants."""
    wanted = (x.shape[x.axis(axis)],) if scale.size > 1 else scale.shape
    if block and scale.size > 1:
        wanted = tuple(-(-n // block) if a == x.axis(axis) else n for a, n in enumerate(x.shape))
    zero = in_bytes(zero) if zero else Tensor.of(0)
    if scale.shape != wanted or (zero.size > 1 and zero.shape != wanted):
        shapes = f"{scale.shape} and {zero.shape}"
        raise Error(f"a scale and a zero point of shapes {shapes} do not fit {x.shape}")
    zeros = zero.reshape() if zero.size == 1 else zero
    return QuantizedArray.of(in_bytes(x).value, scale.value, zeros.value, axis, block)


def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 1, block: int = 0
) -> Tensor:
    x, scale = in_bytes(x), scale.astype("float32")
    if _are_constant(x, scale, zero) and x.dtype in LEVEL_DTYPES and x.rank > 1 and x.size:
        return QuantizedConstant(quantized_array(x, scale, zero, axis, block))
    if x.array is None and _fits_qnn(x.dtype, scale, known := zero or Tensor.of(0)):
        return emit(relay.qnn.dequantize, x, scale.reshape(), known.astype("int32").reshape())
    real = x.astype("float32")
    if zero:
        real -= _spread(in_bytes(zero), x, axis, block).astype("float32")
    return real * _spread(scale, x, axis, block)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear", exact_types=True)
def quantize_linear(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    stated = dtype_name(node["output_dtype"]) if node.get("output_dtype") else "uint8"
    if node.get("precision"):
        scale = scale.astype(supported(dtype_name(node["precision"])))
    dtype = zero.dtype if zero else stated
    return quantize(x, scale, zero, dtype, node.get("axis", 1), node.get("block_size", 0))


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear", exact_types=True)
def dequantize_linear(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = dtype_name(node["output_dtype"]) if node.get("output_dtype") else scale.dtype
    real = dequantize(x, scale, zero, node.get("axis", 1), node.get("block_size", 0))
    return real.astype(supported(dtype))


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The uint8 levels, scale and zero point of a grid that spans all values, and zero."""
    low = elementwise("minimum", emit(relay.min, x), 0)
    span = elementwise("maximum", emit(relay.max, x), 0) - low
    scale = where(span.equals(0), x.like(1), span / 255)
    zero = rounded(-low / scale, 0, "uint8")
    return rounded(x / scale, zero, "uint8", reach=255), scale, zero


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    return quantize_dynamically(x)


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    if x.dtype not in BYTE_DTYPES:
        raise Unsupported(f"operands of type {x.dtype} are not supported")
    wide = x.astype("int16")
    return wide - _spread(zero.astype("int16"), x, axis) if zero else wide


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    right = _centred(b, b_zero, -1)
    if b.rank != 2:
        return arrays.matmul(_centred(a, a_zero, -2).astype("int32"), right.astype("int32"))
    depth, units = b.shape
    has_weights = right.array is not None and right.size and a.array is None
    is_plain = (
        a.dtype in BYTE_DTYPES and a.dims[-1:] == (depth,) and not (a_zero and a_zero.size > 1)
    )
    if not (has_weights and is_plain and sums_fit(depth)):
        return arrays.dense(_centred(a, a_zero, -2), right.transpose(1, 0), out_dtype="int32")
    sums = integer_dense(a.reshape(-1, depth), a_zero and a_zero.reshape(), right.value.T)
    return sums.reshape(*a.shape[:-1], units)


@converts("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return integer_matmul(a, b, a_zero, b_zero)


@converts("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    window, groups = window_of(node, x, w.shape[2:]), node.get("group", 1)
    return convolve(_centred(x, x_zero, 1), _centred(w, w_zero, 0), window, groups, "int32")


def _requantized(sums: Tensor, gain: Tensor, zero: Tensor) -> Tensor:
    if zero.dtype not in BYTE_DTYPES:
        raise Unsupported(f"a result of type {zero.dtype} is not supported")
    return rounded(sums.astype("float32") * gain, zero.reshape(), zero.dtype)


def is_qdq_layer(x: Tensor, x_scale: Tensor, weight: Tensor, *others: Tensor | None) -> bool:
    """Whether `FuseQdq` makes an integer layer of the operator's definition in floats."""
    has_bytes = x.dtype in BYTE_DTYPES and weight.dtype in BYTE_DTYPES and weight.rank in (2, 3, 4)
    is_known = _are_constant(x_scale, weight, *others) and x_scale.size == 1 and x.array is None
    return has_bytes and is_known and sums_fit(weight.size // max(weight.shape[0], 1))


@converts("QLinearMatMul")
def qlinear_matmul(node: Node, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    if b.rank == 2 and is_qdq_layer(a, a_scale, b.transpose(1, 0), a_zero, *operands[4:]):
        real = arrays.matmul(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return quantize(real, scale, zero, zero.dtype)
    sums = integer_matmul(a, b, a_zero, b_zero)
    return _requantized(sums, _spread(a_scale, a, -2) * b_scale / scale.reshape(), zero)


@converts("QLinearConv")
def qlinear_conv(node: Node, *operands: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = (*operands, None)[:9]
    assert x and x_scale and w and w_scale and scale and zero
    gain = x_scale.reshape() * w_scale
    if is_qdq_layer(x, x_scale, w, x_zero, *operands[4:]) and is_exact_in_float(bias):
        reals = dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, 0)
        real = node.convert_as("Conv", *reals, bias and bias.astype("float32") * gain)
        return quantize(real, scale, zero, zero.dtype)
    sums = with_bias(conv_integer(node, x, w, x_zero, w_zero), bias)
    return _requantized(sums, _spread(gain, sums, 1) / scale.reshape(), zero)


def is_exact_in_float(bias: Tensor | None) -> bool:
    """Whether a constant's integers can be told from its real numbers."""
    return bias is None or bool((np.abs(bias.value.astype("int64")) < 2**22).all())
