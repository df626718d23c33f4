"""Elementwise operators, softmax and reductions."""

import functools
import operator

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_tflite import scales
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import (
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
from tvm_ext.support.errors import Error, Unsupported
from tvm_ext.support.fixed_point import round_half_away

_UNARY = {"LOGISTIC": "sigmoid"} | {
    name: name.lower()
    for name in (
        *("ABS", "CEIL", "COS", "EXP", "FLOOR", "LOG", "LOGICAL_NOT", "RSQRT", "SIGN", "SIN"),
        *("SQRT", "TANH"),
    )
}
BINARY = {
    "MUL": "multiply",
    "SUB": "subtract",
} | {
    name: name.lower()
    for name in (
        *("ADD", "BITWISE_XOR", "EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"),
        *("LOGICAL_AND", "LOGICAL_OR", "MAXIMUM", "MINIMUM", "NOT_EQUAL"),
    )
}
RELUS = {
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
converts_plainly(SELECTING, {"NEG": operator.neg})


@converts(REAL, *BINARY)
@converts(SELECTING, "BITWISE_XOR", "MAXIMUM", "MINIMUM")
def binary(op: Operator, a: Tensor, b: Tensor) -> Tensor:
    return scales.fused(op, elementwise(BINARY[op.name], a, b))


@converts(REAL, "POW")
def power(op: Operator, x: Tensor, exponent: Tensor) -> Tensor:
    wide = x.dtype if x.is_float else "float64"
    return elementwise("power", x.astype(wide), exponent.astype(wide)).astype(x.dtype)


@converts(REAL, "DIV")
@converts(SELECTING, "FLOOR_DIV", "FLOOR_MOD")
def divide(op: Operator, a: Tensor, b: Tensor) -> Tensor:
    a, b = arrays.harmless_division(a, b)
    if op.name == "FLOOR_MOD":
        return arrays.floor_mod(a, b)
    return scales.fused(op, elementwise("divide" if op.name == "DIV" else "floor_divide", a, b))


@converts(REAL, "SQUARE", "SQUARED_DIFFERENCE")
def square(op: Operator, a: Tensor, b: Tensor | None = None) -> Tensor:
    base = a - b if b else a
    return base * base


@converts(REAL, *RELUS)
def relu(op: Operator, x: Tensor) -> Tensor:
    return elementwise("nn.relu", x) if op.name == "RELU" else x.clip(*RELUS[op.name])


@converts(REAL, "LEAKY_RELU")
def leaky_relu(op: Operator, x: Tensor) -> Tensor:
    return emit(relay.nn.leaky_relu, x, op.option("Alpha", 0.0))


@converts(REAL, "ELU")
def elu(op: Operator, x: Tensor) -> Tensor:
    return where(x < 0, elementwise("exp", x) - 1, x)


@converts(REAL, "FAKE_QUANT")
def fake_quantize(op: Operator, x: Tensor) -> Tensor:
    """The range is moved, in float32, so that zero lies on the grid."""
    low, high = np.float32(op.option("Min")), np.float32(op.option("Max"))
    if not (low < high and 1 <= (bits := op.option("NumBits")) <= 16):
        raise Error("it needs a range that is not empty, and 1 to 16 bits")
    last = np.float32(2**bits - 1 - op.option("NarrowRange"))
    step = (high - low) / last
    zero = round_half_away(np.clip(-low / step, 0, last))
    low, high = -zero * step, (last - zero) * step
    levels = elementwise("round", scales.unfused(x.clip(low, high) - low) * (1 / step))
    return scales.unfused(levels * step) + low


@converts(REAL, "L2_NORMALIZATION")
def l2_normalization(op: Operator, x: Tensor) -> Tensor:
    length = elementwise("sqrt", emit(relay.sum, x * x, x.axis(-1), keepdims=True))
    return scales.fused(op, x / elementwise("maximum", length, 1e-6))


@converts(REAL, "LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(op: Operator, x: Tensor) -> Tensor:
    size = 2 * min(op.option("Radius"), x.shape[-1]) + 1
    alpha = op.option("Alpha") * size  # which Relay divides by the size
    return emit(relay.nn.lrn, x, size, x.axis(-1), op.option("Bias"), alpha, op.option("Beta"))


@converts(REAL, "ATAN2")
def angle(op: Operator, y: Tensor, x: Tensor) -> Tensor:
    def is_negative(t: Tensor) -> Tensor:  # as -0.0 is
        return where(t.equals(0), t.like(1) / t, t) < 0

    rise, run = abs(y), abs(x)
    slope = where(rise.equals(run), (run > 0).astype(x.dtype), rise / run)  # 0/0 and inf/inf
    first = elementwise("atan", slope)
    upper = where(is_negative(x), np.pi - first, first)
    return where(is_negative(y), upper * -1, upper)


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


@converts(SELECTING, "CAST")
def cast(op: Operator, x: Tensor) -> Tensor:
    return x.astype(supported(op.outputs[0].dtype))


@converts(REAL, *_REDUCTIONS)
@converts(SELECTING, "REDUCE_MAX", "REDUCE_MIN")
def reduce(op: Operator, x: Tensor, axes: Tensor) -> Tensor:
    reduced, keep = reduced_axes(x, axes), bool(op.option("KeepDims"))
    if 0 in x.dims:
        raise Unsupported("an empty input is not supported")
    return emit(_REDUCTIONS[op.name], x, reduced, keepdims=keep) if reduced else x


def reduced_axes(x: Tensor, axes: Tensor) -> list[int]:
    return sorted({x.axis(axis) for axis in axes.ints()})


@converts(SELECTING, "ARG_MAX", "ARG_MIN")
def arg_extreme(op: Operator, x: Tensor, axis: Tensor) -> Tensor:
    find = relay.argmax if op.name == "ARG_MAX" else relay.argmin
    if x.is_float:  # LiteRT passes over a NaN
        x = where(elementwise("isnan", x), x.like(-np.inf if find is relay.argmax else np.inf), x)
    return emit(find, x, x.axis(axis.value.item())).astype(op.outputs[0].dtype)


@converts(SELECTING, "TOPK_V2")
def top_k(op: Operator, x: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    values, indices = arrays.top_k(x, count.value.item(), -1, largest=True)
    return values, indices.astype(op.outputs[1].dtype)


@converts(REAL, "CUMSUM")
def cumsum(op: Operator, x: Tensor, axis: Tensor) -> Tensor:
    exclusive, reverse = bool(op.option("Exclusive")), bool(op.option("Reverse"))
    return arrays.cumulate(relay.cumsum, x, axis.value.item(), exclusive=exclusive, reverse=reverse)
