"""Functions of one quantized tensor, with LiteRT's bits."""

import math

import numpy as np
from tvm import relay

from tvm_ext.frontend.from_tflite import scales
from tvm_ext.frontend.from_tflite.converters.arithmetic import RELUS
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import QUANTIZED, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, where
from tvm_ext.quantized import elementary, softmax, tables
from tvm_ext.quantized.integers import rescaled, scaled
from tvm_ext.support import fixed_point

_QNN = {"HARD_SWISH": relay.qnn.hardswish, "LOGISTIC": relay.qnn.sigmoid, "TANH": relay.qnn.tanh}
_ROOT_BITS = 20  # fraction bits of the inverse root of an 8-bit value


@converts(QUANTIZED, *_QNN)
def gate(op: Operator, x: Tensor) -> Tensor | None:
    source, result = op.operand(0), op.outputs[0]
    if scales.is_8_bit(source, result):
        return emit(_QNN[op.name], x, *scales.operands(source, result))
    if scales.common_dtype(source, result) and op.name != "HARD_SWISH":
        return tables.wide_logistic(x, float(source.scale), as_tanh=op.name == "TANH")
    return None


@converts(QUANTIZED, *RELUS)
def relu(op: Operator, x: Tensor) -> Tensor | None:
    source, result = op.operand(0), op.outputs[0]
    if not scales.common_dtype(source, result):
        return None
    if (source.scale, source.zero_point) != (result.scale, result.zero_point):
        x = scales.requantize(x, source.scale, source.zero_point, result)
    return scales.clamp(x, RELUS[op.name], result)


@converts(QUANTIZED, "LEAKY_RELU")
def leaky_relu(op: Operator, x: Tensor) -> Tensor | None:
    source, result, alpha = op.operand(0), op.outputs[0], op.option("Alpha", 0.0)
    if scales.is_8_bit(source, result):
        return emit(relay.qnn.leaky_relu, x, alpha, *scales.operands(source, result))
    if not scales.common_dtype(source, result):
        return None
    steps = scales.steps(x, source)
    below = _times(steps, scales.gain(result, source) * abs(alpha))
    return _with_negatives(op, steps, -below if alpha < 0 else below)


@converts(QUANTIZED, "PRELU")
def prelu(op: Operator, x: Tensor, alpha: Tensor) -> Tensor | None:
    source, slopes, result = op.operand(0), op.operand(1), op.outputs[0]
    if not scales.common_dtype(source, result) or not slopes.quantization or slopes.scale.ndim:
        return None
    steps, gain = scales.steps(x, source), scales.gain(result, source, slopes)
    return _with_negatives(op, steps, _times(steps * scales.steps(alpha, slopes), gain))


def _with_negatives(op: Operator, steps: Tensor, below: Tensor) -> Tensor:
    result = op.outputs[0]
    above = _times(steps, scales.gain(result, op.operand(0)))
    return (where(steps < 0, below, above) + result.zero_point).saturated(result.dtype)


def _times(x: Tensor, real: np.ndarray) -> Tensor:
    return scaled(x, *fixed_point.split_multiplier(real))


@converts(QUANTIZED, "QUANTIZE")
def requantize(op: Operator, x: Tensor) -> Tensor | None:
    source = op.operand(0)
    if x.is_float:
        return None
    return scales.requantize(x, source.scale, source.zero_point, op.outputs[0])


@converts(QUANTIZED, "ABS")
def magnitude(op: Operator, x: Tensor) -> Tensor | None:
    source, result = op.operand(0), op.outputs[0]
    if not scales.common_dtype(source, result):
        return None
    gain = scales.gain(result, source)
    return rescaled(abs(scales.steps(x, source)), gain, result.zero_point, result.dtype)


@converts(QUANTIZED, "SQRT")
def root(op: Operator, x: Tensor) -> Tensor | None:
    """LiteRT truncates this one. It fails on a negative value, which counts as zero here."""
    source, result = op.operand(0), op.outputs[0]
    if not scales.common_dtype(source, result):
        return None
    real = elementwise("maximum", scales.steps(x, source), 0).astype("float32") * source.scale
    steps = elementwise("floor", elementwise("sqrt", real) / result.scale)
    return (steps + result.zero_point).saturated(result.dtype)


@converts(QUANTIZED, "ELU", "EXP", "GELU", "LOG", "RSQRT")
def tabulated(op: Operator, x: Tensor) -> Tensor | None:
    source, result = op.operand(0), op.outputs[0]
    if not scales.common_dtype(source, result):
        return None
    if x.dtype == "int16":
        knots = tables.knots(_real_function(op), source.scale, result.scale)
        return tables.interpolated(x.astype("int32"), knots).astype(x.dtype)
    function = _inverse_root if op.name == "RSQRT" else tables.sampled(_real_function(op))
    return tables.look_up(x, function, [part.value for part in scales.operands(source, result)])


def _real_function(op: Operator) -> tables.Real:
    """In float32, step by step as LiteRT samples it."""
    result, double = op.outputs[0], tables.in_double
    lowest = np.float32(np.iinfo(result.dtype).min - result.zero_point) * result.scale
    if op.name == "GELU" and op.option("Approximate"):
        gain, tanh = np.float32(math.sqrt(2 / math.pi)), double(np.tanh)
        return lambda x: 0.5 * x * (1 + tanh(gain * (x + 0.044715 * x * x * x)))
    functions: dict[str, tables.Real] = {
        "ELU": lambda x: np.where(x < 0, double(np.expm1)(x), x),
        "EXP": double(np.exp),
        "GELU": lambda x: 0.5 * x * double(np.vectorize(math.erfc))(x * -math.sqrt(0.5)),
        "LOG": lambda x: np.where(x > 0, double(np.log)(x), lowest),
        "RSQRT": lambda x: np.where(x > 0, 1 / np.sqrt(x), 32767 * result.scale),
    }
    return functions[op.name]


def _inverse_root(q: np.ndarray, zero: int, scale: np.ndarray, out_scale: np.ndarray) -> np.ndarray:
    squares = Tensor.of((q - zero).clip(1), "int64")
    roots = elementary.divided_by_root(squares.like(2**_ROOT_BITS), squares).value
    gain = 1 / (math.sqrt(scale) * float(out_scale)) / 2**_ROOT_BITS
    return np.where(q > zero, fixed_point.scale(roots, gain), 255)


@converts(QUANTIZED, "LOG_SOFTMAX")
def log_softmax(op: Operator, x: Tensor) -> Tensor | None:
    source, result = op.operand(0), op.outputs[0]
    if not scales.is_8_bit(source, result) or result.scale != 1 / 16:
        return None
    return (softmax.log_levels(x, float(source.scale)) + result.zero_point).saturated(x.dtype)


@converts(QUANTIZED, "L2_NORMALIZATION")
def l2_normalization(op: Operator, x: Tensor) -> Tensor | None:
    source, result = op.operand(0), op.outputs[0]
    if not scales.is_8_bit(source, result) or result.scale != 1 / 128:
        return None
    steps = scales.steps(x, source)
    squares = emit(relay.sum, steps * steps, x.axis(-1), keepdims=True).astype("int64")
    early, late = (0, 7) if x.dtype == "int8" else (7, 0)  # the two kernels round differently
    unit = elementary.divided_by_root(steps.astype("int64") * 2**early, squares, late)
    return (unit.astype("int32") + result.zero_point).saturated(x.dtype)
