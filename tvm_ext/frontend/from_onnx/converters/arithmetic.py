"""Elementwise operators and matrix products."""

import functools
import operator

import numpy as np
import onnx
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import Node, converts, converts_plainly
from tvm_ext.frontend.from_onnx.storage import dtype_name
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    emit,
    round_half_even,
    supported,
    where,
)
from tvm_ext.support.errors import Unsupported

_UNARY = {
    "BitwiseNot": "bitwise_not",
    "Neg": "negative",
    "Not": "logical_not",
    "Relu": "nn.relu",
    "IsNaN": "isnan",
} | {
    op: op.lower()
    for op in (
        *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf"),
        *("Exp", "Floor", "Log", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
    )
}
_BINARY = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Div": "divide",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Or": "logical_or",
    "Sub": "subtract",
    "Sum": "add",
    "Xor": "logical_xor",
}

converts_plainly({op: functools.partial(elementwise, name) for op, name in _UNARY.items()})
converts_plainly(
    {
        "HardSwish": arrays.hard_swish,
        "MatMul": arrays.matmul,
        "Mean": lambda first, *others: sum(others, first) / (1 + len(others)),
        "Reciprocal": lambda x: x.like(1) / x,
        "Round": round_half_even,
        "Where": where,
    }
)


@converts(*_BINARY)
def binary(node: Node, *operands: Tensor) -> Tensor:
    operands = operands[0], *(_aligned(node, operands[0], x) for x in operands[1:])
    if node.op == "Div":
        operands = arrays.harmless_division(*operands)
    return functools.reduce(functools.partial(elementwise, _BINARY[node.op]), operands)


def _aligned(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """Before opset 7, broadcasting could start at any axis."""
    if "axis" not in node.attrs:
        return b
    return b.reshape(*b.shape, *[1] * (a.rank - a.axis(node["axis"]) - b.rank))


@converts("Pow")
def power(node: Node, x: Tensor, exponent: Tensor) -> Tensor:
    exponent = _aligned(node, x, exponent)
    scalar = exponent.array is not None and exponent.size == 1 and exponent.rank <= x.rank
    if scalar and (count := exponent.value.item()) in (1, 2, 3):  # pow() does not vectorise
        return functools.reduce(operator.mul, [x] * int(count))
    if x.is_float:
        return elementwise("power", x, exponent.astype(x.dtype))
    return elementwise("power", x.astype("float64"), exponent.astype("float64")).astype(x.dtype)


@converts("Mod")
def modulo(node: Node, a: Tensor, b: Tensor) -> Tensor:
    a, b = arrays.harmless_division(a, b)
    truncated = node["fmod"] or a.dtype.startswith("uint")
    return elementwise("mod", a, b) if truncated else arrays.floor_mod(a, b)


@converts("BitShift")
def bit_shift(node: Node, x: Tensor, amount: Tensor) -> Tensor:
    shift = node.choice("direction", {"LEFT": "left_shift", "RIGHT": "right_shift"})
    last = 8 * np.dtype(x.dtype).itemsize - 1
    too_far = elementwise("logical_or", amount < 0, amount > last)  # undefined in LLVM
    signed_right = shift == "right_shift" and x.dtype.startswith("int")
    emptied = x >> last if signed_right else x.like(0)
    return where(too_far, emptied, elementwise(shift, x, elementwise("bitwise_and", amount, last)))


@converts("IsInf")
def is_inf(node: Node, x: Tensor) -> Tensor:
    largest = np.finfo(x.dtype).max
    high = x > (largest if node["detect_positive"] else np.inf)
    return elementwise("logical_or", high, x < (-largest if node["detect_negative"] else -np.inf))


@converts("Cast", exact_types=True)
def cast(node: Node, x: Tensor) -> Tensor:
    to = node["to"] if node.version >= 6 else onnx.TensorProto.DataType.Value(node["to"])
    return x.astype(supported(dtype_name(to)))


@converts("BitCast", exact_types=True)
def bit_cast(node: Node, x: Tensor) -> Tensor:
    dtype = supported(dtype_name(node["to"]))
    if np.dtype(dtype).itemsize != np.dtype(x.dtype).itemsize:
        raise Unsupported(f"reading {x.dtype} as {dtype} is not supported")
    return x.astype(dtype) if "bool" in (dtype, x.dtype) else emit(relay.reinterpret, x, dtype)


@converts("CastLike", exact_types=True)
def cast_like(node: Node, x: Tensor, like: Tensor) -> Tensor:
    return x.astype(supported(like.dtype))


@converts("Clip")
def clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if node.version < 11:
        low, high = (x.like(node[end]) if end in node.attrs else None for end in ("min", "max"))
    if x.dtype == "float32" and low and high and low.array is not None and high.array is not None:
        bounds = low.array.item(), high.array.item()
        if np.isfinite(bounds).all() and bounds[0] <= bounds[1]:
            return x.clip(*bounds)
    x = elementwise("maximum", x, low.reshape()) if low else x
    return elementwise("minimum", x, high.reshape()) if high else x


@converts("LeakyRelu")
def leaky_relu(node: Node, x: Tensor) -> Tensor:
    return emit(relay.nn.leaky_relu, x, node["alpha"])


@converts("PRelu")
def prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    per_channel = node.version < 7 and slope.rank == 1 and x.rank > 1
    return arrays.prelu(x, slope.along(1, x) if per_channel else slope)


@converts("HardSigmoid")
def hard_sigmoid(node: Node, x: Tensor) -> Tensor:
    return (x * node["alpha"] + node["beta"]).clip(0, 1)


@converts("Gelu")
def gelu(node: Node, x: Tensor) -> Tensor:
    return arrays.gelu(x, approximate=node.choice("approximate", {"none": False, "tanh": True}))


@converts("Softplus")
def softplus(node: Node, x: Tensor) -> Tensor:
    """In a form whose exponential cannot overflow."""
    return elementwise("nn.relu", x) + log1p(node, elementwise("exp", -abs(x)))


@converts("Log1p")
def log1p(node: Node, x: Tensor) -> Tensor:
    series = x * (1 - x * (0.5 - x * (1 / 3 - x * 0.25)))
    return where(_is_tiny(x), series, elementwise("log", x + 1))


@converts("Expm1")
def expm1(node: Node, x: Tensor) -> Tensor:
    series = x * ((x * ((x * (1 / 24) + 1 / 6) * x + 0.5)) + 1)
    return where(_is_tiny(x), series, elementwise("exp", x) - 1)


def _is_tiny(x: Tensor) -> Tensor:
    """Where four terms of a power series lose less than adding one does."""
    return abs(x) < np.finfo(x.dtype).eps ** 0.2


@converts("Gemm")
def gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a = a.moveaxis(-1, -2) if node["transA"] and a.rank > 1 else a
    product = arrays.dense(a, b if node["transB"] else b.transpose(1, 0))
    if not a.is_float and (node["alpha"] % 1 or node["beta"] % 1):
        raise Unsupported("fractional factors on integers are not supported")
    if node["alpha"] != 1:
        product *= node["alpha"]
    if c is None or node["beta"] == 0:
        return product
    return product + (c if node["beta"] == 1 else c * node["beta"])
