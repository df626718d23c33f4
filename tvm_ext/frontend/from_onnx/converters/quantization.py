"""QDQ operators, and the operators on quantized integers."""

from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.convolutions import convolve, with_bias
from tvm_ext.frontend.from_onnx.converters.convolution import window_of
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.frontend.from_onnx.storage import dtype_name
from tvm_ext.ir.builder import Tensor, elementwise, emit, round_half_even, supported, where
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.support.errors import Unsupported


def _spread(parameter: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point, shaped to broadcast over `x`."""
    if parameter.size == 1:
        return parameter.reshape()
    if block:
        return arrays.take(parameter, arrays.arange(x.shape[axis]) // block, axis)
    return parameter.along(axis, x) if parameter.rank == 1 else parameter


def _fits_qnn(dtype: str, scale: Tensor, zero: Tensor) -> bool:
    constant = scale.array is not None and zero.array is not None
    return constant and dtype in BYTE_DTYPES and scale.size == zero.size == 1


def quantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, dtype: str, axis: int = 1, block: int = 0
) -> Tensor:
    if "int" not in supported(dtype):
        raise Unsupported(f"quantizing to {dtype} is not supported")
    zero = (zero or Tensor.of(0)).astype("int32")
    if _fits_qnn(dtype, scale, zero) and x.dtype == scale.dtype == "float32":
        return emit(relay.qnn.quantize, x, scale.reshape(), zero.reshape(), out_dtype=dtype)
    steps = (x.astype(scale.dtype) / _spread(scale, x, axis, block)).astype("float32")
    steps = round_half_even(steps) + _spread(zero, x, axis, block).astype("float32")
    return steps.saturated(dtype)


def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 1, block: int = 0
) -> Tensor:
    scale, zero = scale.astype("float32"), (zero or Tensor.of(0)).astype("float32")
    if x.array is None and _fits_qnn(x.dtype, scale, zero):
        return emit(relay.qnn.dequantize, x, scale.reshape(), zero.astype("int32").reshape())
    scale, zero = (_spread(parameter, x, axis, block) for parameter in (scale, zero))
    return (x.astype("float32") - zero) * scale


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


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    low = elementwise("minimum", emit(relay.min, x), 0)
    span = elementwise("maximum", emit(relay.max, x), 0) - low
    scale = where(span > 0, span / 255, 1)
    zero = quantize(-low, scale, None, "uint8")
    return quantize(x, scale, zero, "uint8"), scale, zero


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    if x.dtype not in BYTE_DTYPES:
        raise Unsupported(f"operands of type {x.dtype} are not supported")
    wide = x.astype("int16")
    return wide - _spread(zero.astype("int16"), x, axis) if zero else wide


@converts("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a, b = _centred(a, a_zero, -2), _centred(b, b_zero, -1)
    if b.rank == 2:
        return arrays.dense(a, b.transpose(1, 0), out_dtype="int32")
    return arrays.matmul(a.astype("int32"), b.astype("int32"))


@converts("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    window = window_of(node, x, w.shape[2:])
    return convolve(_centred(x, x_zero, 1), _centred(w, w_zero, 0), window, node["group"], "int32")


def _requantized(sums: Tensor, gain: Tensor, zero: Tensor) -> Tensor:
    return quantize(sums.astype("float32") * gain, gain.like(1), zero, zero.dtype)


@converts("QLinearMatMul")
def qlinear_matmul(node: Node, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    sums = matmul_integer(node, a, b, a_zero, b_zero)
    return _requantized(sums, _spread(a_scale, a, -2) * b_scale / scale.reshape(), zero)


@converts("QLinearConv")
def qlinear_conv(node: Node, *operands: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
    sums = with_bias(conv_integer(node, x, w, x_zero, w_zero), bias[0] if bias else None)
    return _requantized(sums, x_scale.reshape() * _spread(w_scale, sums, 1) / scale.reshape(), zero)
