"""Elementwise operators, softmax and reductions."""

import functools

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_tflite import scales
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import (
    QUANTIZED,
    REAL,
    SELECTING,
    converts,
    converts_plainly,
)
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    emit,
    round_half_even,
    supported,
    where,
)
from tvm_ext.support.errors import Unsupported

_UNARY = {"LOGISTIC": "sigmoid", "NEG": "negative"} | {
    name: name.lower()
    for name in (
        *("ABS", "CEIL", "COS", "EXP", "FLOOR", "LOG", "LOGICAL_NOT", "RSQRT", "SIGN", "SIN"),
        *("SQRT", "TANH"),
    )
}
_BINARY = {
    "MUL": "multiply",
    "POW": "power",
    "SUB": "subtract",
} | {
    name: name.lower()
    for name in (
        *("ADD", "BITWISE_XOR", "EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"),
        *("LOGICAL_AND", "LOGICAL_OR", "MAXIMUM", "MINIMUM", "NOT_EQUAL"),
    )
}
_QUANTIZED_BINARY = {"ADD": relay.qnn.add, "MUL": relay.qnn.mul, "SUB": relay.qnn.subtract}
_QUANTIZED_UNARY = {
    "HARD_SWISH": relay.qnn.hardswish,
    "LOGISTIC": relay.qnn.sigmoid,
    "TANH": relay.qnn.tanh,
}
_RELUS = {
    "RELU": scales.BOUNDS[scales.RELU],
    "RELU6": scales.BOUNDS[scales.RELU6],
    "RELU_N1_TO_1": scales.BOUNDS[scales.RELU_N1_TO_1],
    "RELU_0_TO_1": (0, 1),
}
_REDUCTIONS = {"MEAN": relay.mean, "SUM": relay.sum} | {
    f"REDUCE_{kind.upper()}": getattr(relay, kind) for kind in ("all", "any", "max", "min", "prod")
}

converts_plainly(REAL, {name: functools.partial(elementwise, op) for name, op in _UNARY.items()})
converts_plainly(
    REAL,
    {
        "ADD_N": lambda first, *others: sum(others, first),
        "HARD_SWISH": arrays.hard_swish,
        "LOG_SOFTMAX": lambda x: arrays.log_softmax(x, x.axis(-1)),
        "PRELU": arrays.prelu,
        "ROUND": round_half_even,
    },
)


@converts(QUANTIZED, *_QUANTIZED_UNARY, "LEAKY_RELU")
def quantized_unary(op: Operator, x: Tensor) -> Tensor | None:
    if not scales.is_8_bit(*op.inputs, *op.outputs):
        return None
    parameters = scales.operands(op.operand(0), op.outputs[0])
    if op.name == "LEAKY_RELU":
        return emit(relay.qnn.leaky_relu, x, op.option("Alpha", 0.0), *parameters)
    return emit(_QUANTIZED_UNARY[op.name], x, *parameters)


@converts(REAL, *_BINARY)
@converts(SELECTING, "MAXIMUM", "MINIMUM")
def binary(op: Operator, a: Tensor, b: Tensor) -> Tensor:
    return scales.fused(op, elementwise(_BINARY[op.name], a, b))


@converts(REAL, "DIV")
@converts(SELECTING, "FLOOR_DIV", "FLOOR_MOD")
def divide(op: Operator, a: Tensor, b: Tensor) -> Tensor:
    """LiteRT fails on an integer divisor of zero. Here it counts as one, so nothing traps."""
    if not b.is_float and (b.array is None or np.isin(b.array, (0, -1)).any()):
        negates = b.equals(-1)  # which would trap on the lowest integer
        a = where(negates, -a, a)
        b = where(elementwise("logical_or", negates, b.equals(0)), b.like(1), b)
    if op.name == "FLOOR_MOD":
        return arrays.floor_mod(a, b)
    return scales.fused(op, elementwise("divide" if op.name == "DIV" else "floor_divide", a, b))


@converts(QUANTIZED, *_QUANTIZED_BINARY)
def quantized_binary(op: Operator, a: Tensor, b: Tensor) -> Tensor | None:
    if not scales.is_8_bit(*op.inputs, *op.outputs):
        return None
    parameters = scales.operands(op.operand(0), op.operand(1), op.outputs[0])
    return scales.fused(op, emit(_QUANTIZED_BINARY[op.name], a, b, *parameters))


@converts(REAL, "SQUARE", "SQUARED_DIFFERENCE")
def square(op: Operator, a: Tensor, b: Tensor | None = None) -> Tensor:
    base = a - b if b else a
    return base * base


@converts(REAL, *_RELUS)
def relu(op: Operator, x: Tensor) -> Tensor:
    return elementwise("nn.relu", x) if op.name == "RELU" else x.clip(*_RELUS[op.name])


@converts(QUANTIZED, *_RELUS)
def quantized_relu(op: Operator, x: Tensor) -> Tensor | None:
    source, result = op.operand(0), op.outputs[0]
    if not scales.is_8_bit(source, result):
        return None
    if (source.scale, source.zero_point) != (result.scale, result.zero_point):
        # Here alone, LiteRT divides the scales in float32.
        ratio, one = Tensor.of(source.scale / result.scale), Tensor.of(1, "float32")
        zeros = Tensor.of(source.zero_point), Tensor.of(result.zero_point)
        x = emit(relay.qnn.requantize, x, ratio, zeros[0], one, zeros[1], out_dtype=x.dtype)
    return scales.clamp(x, _RELUS[op.name], result)


@converts(REAL, "LEAKY_RELU")
def leaky_relu(op: Operator, x: Tensor) -> Tensor:
    return emit(relay.nn.leaky_relu, x, op.option("Alpha", 0.0))


@converts(REAL, "GELU")
def gelu(op: Operator, x: Tensor) -> Tensor:
    return arrays.gelu(x, approximate=bool(op.option("Approximate")))


@converts(REAL, "SOFTMAX")
def softmax(op: Operator, x: Tensor) -> Tensor:
    beta = op.option("Beta", 0.0)
    return emit(relay.nn.softmax, x if beta == 1 else x * beta, x.axis(-1))


@converts(REAL, "QUANTIZE", "DEQUANTIZE")
def real(op: Operator, x: Tensor) -> Tensor:
    """The work is that of dequantizing the operands and quantizing the results of any operator."""
    return x.astype("float32") if x.is_float else x


@converts(QUANTIZED, "QUANTIZE")
def requantize(op: Operator, x: Tensor) -> Tensor | None:
    source = op.operand(0)
    if x.is_float:
        return None
    return scales.requantize(x, source.scale, source.zero_point, op.outputs[0])


@converts(SELECTING, "CAST")
def cast(op: Operator, x: Tensor) -> Tensor:
    return x.astype(supported(op.outputs[0].dtype))


@converts(REAL, *_REDUCTIONS)
@converts(SELECTING, "REDUCE_MAX", "REDUCE_MIN")
def reduce(op: Operator, x: Tensor, axes: Tensor) -> Tensor:
    reduced, keep = sorted({x.axis(axis) for axis in axes.ints()}), bool(op.option("KeepDims"))
    if 0 in x.dims:
        raise Unsupported("an empty input is not supported")
    return emit(_REDUCTIONS[op.name], x, reduced, keepdims=keep) if reduced else x


@converts(QUANTIZED, "MEAN")
def quantized_mean(op: Operator, x: Tensor, axes: Tensor) -> Tensor | None:
    source, result = op.operand(0), op.outputs[0]
    if not scales.is_8_bit(source, result):
        return None
    mean = reduce(op, x.astype("int32"), axes)
    return scales.requantize(mean, source.scale, source.zero_point, result)


@converts(SELECTING, "ARG_MAX", "ARG_MIN")
def arg_extreme(op: Operator, x: Tensor, axis: Tensor) -> Tensor:
    find = relay.argmax if op.name == "ARG_MAX" else relay.argmin
    return emit(find, x, x.axis(axis.value.item())).astype(op.outputs[0].dtype)


@converts(SELECTING, "TOPK_V2")
def top_k(op: Operator, x: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    values, indices = arrays.top_k(x, count.value.item(), -1, largest=True)
    return values, indices.astype(op.outputs[1].dtype)


@converts(REAL, "CUMSUM")
def cumsum(op: Operator, x: Tensor, axis: Tensor) -> Tensor:
    exclusive, reverse = bool(op.option("Exclusive")), bool(op.option("Reverse"))
    return arrays.cumulate(relay.cumsum, x, axis.value.item(), exclusive=exclusive, reverse=reverse)
