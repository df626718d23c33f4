"""Elementwise operators and matrix products."""

import functools
import operator

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.arrays import where
from tvm_ext.frontend.errors import Unsupported
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.frontend.from_onnx.storage import dtype_name
from tvm_ext.frontend.tensor import Tensor, emit, supported
from tvm_ext.support.errors import Error

_UNARY = {
    "BitwiseNot": relay.bitwise_not,
    "Neg": relay.negative,
    "Not": relay.logical_not,
    "Relu": relay.nn.relu,
    "IsNaN": relay.isnan,
} | {
    op: getattr(relay, op.lower())
    for op in (
        *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf"),
        *("Exp", "Floor", "Log", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
    )
}
_BINARY = {
    "Add": relay.add,
    "And": relay.logical_and,
    "BitwiseAnd": relay.bitwise_and,
    "BitwiseOr": relay.bitwise_or,
    "BitwiseXor": relay.bitwise_xor,
    "Div": relay.divide,
    "Equal": relay.equal,
    "Greater": relay.greater,
    "GreaterOrEqual": relay.greater_equal,
    "Less": relay.less,
    "LessOrEqual": relay.less_equal,
    "Max": relay.maximum,
    "Min": relay.minimum,
    "Mul": relay.multiply,
    "Or": relay.logical_or,
    "Sub": relay.subtract,
    "Sum": relay.add,
    "Xor": relay.logical_xor,
}


@converts(*_UNARY)
def unary(node: Node, x: Tensor) -> Tensor:
    return emit(_UNARY[node.op], x)


@converts(*_BINARY)
def binary(node: Node, *operands: Tensor) -> Tensor:
    if "axis" in node.attrs:  # before opset 7, broadcasting could start at any axis
        a, b = operands
        operands = a, b.reshape(*b.shape, *[1] * (a.rank - a.axis(node["axis"]) - b.rank))
    if node.op == "Div":
        _check_divisor(operands[1])
    return functools.reduce(functools.partial(emit, _BINARY[node.op]), operands)


def _check_divisor(divisor: Tensor) -> None:
    if not divisor.is_float and divisor.array is not None and not divisor.array.all():
        raise Error("it divides integers by zero")


@converts("Mean")
def mean(node: Node, first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first) / (1 + len(others))


@converts("Reciprocal")
def reciprocal(node: Node, x: Tensor) -> Tensor:
    return x.like(1) / x


@converts("Round")
def round_(node: Node, x: Tensor) -> Tensor:
    return arrays.round_half_even(x)


@converts("Pow", since=7)
def power(node: Node, x: Tensor, exponent: Tensor) -> Tensor:
    scalar = exponent.array is not None and exponent.size == 1 and exponent.rank <= x.rank
    if scalar and (count := exponent.value.item()) in (1, 2, 3):  # pow() does not vectorise
        return functools.reduce(operator.mul, [x] * int(count))
    if x.is_float:
        return emit(relay.power, x, exponent.astype(x.dtype))
    return emit(relay.power, x.astype("float64"), exponent.astype("float64")).astype(x.dtype)


@converts("Mod")
def modulo(node: Node, a: Tensor, b: Tensor) -> Tensor:
    _check_divisor(b)
    truncated = node["fmod"] or a.dtype.startswith("uint")
    return emit(relay.mod, a, b) if truncated else arrays.floor_mod(a, b)


@converts("BitShift")
def bit_shift(node: Node, x: Tensor, amount: Tensor) -> Tensor:
    shift = node.choice("direction", {"LEFT": relay.left_shift, "RIGHT": relay.right_shift})
    last = 8 * np.dtype(x.dtype).itemsize - 1
    too_far = emit(relay.logical_or, amount < 0, amount > last)  # undefined in LLVM
    signed_right = shift is relay.right_shift and x.dtype.startswith("int")
    emptied = emit(shift, x, x.like(last)) if signed_right else x.like(0)
    return where(too_far, emptied, emit(shift, x, emit(relay.bitwise_and, amount, x.like(last))))


@converts("IsInf")
def is_inf(node: Node, x: Tensor) -> Tensor:
    largest = np.finfo(x.dtype).max
    high = x > (largest if node["detect_positive"] else np.inf)
    return emit(relay.logical_or, high, x < (-largest if node["detect_negative"] else -np.inf))


@converts("Where")
def select(node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return where(condition, x, y)


@converts("Cast", since=6, exact_types=True)
def cast(node: Node, x: Tensor) -> Tensor:
    return x.astype(supported(dtype_name(node["to"])))


@converts("BitCast", exact_types=True)
def bit_cast(node: Node, x: Tensor) -> Tensor:
    dtype = supported(dtype_name(node["to"]))
    if np.dtype(dtype).itemsize != np.dtype(x.dtype).itemsize or "bool" in (dtype, x.dtype):
        raise Unsupported(f"reading {x.dtype} as {dtype} is not supported")
    return emit(relay.reinterpret, x, dtype)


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
            return arrays.clip(x, *bounds)
    x = emit(relay.maximum, x, low.reshape()) if low else x
    return emit(relay.minimum, x, high.reshape()) if high else x


@converts("LeakyRelu")
def leaky_relu(node: Node, x: Tensor) -> Tensor:
    return emit(relay.nn.leaky_relu, x, node["alpha"])


@converts("PRelu")
def prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    per_channel = node.version < 7 and slope.rank == 1 and x.rank > 1
    return arrays.prelu(x, arrays.along(slope, 1, x) if per_channel else slope)


@converts("HardSigmoid")
def hard_sigmoid(node: Node, x: Tensor) -> Tensor:
    return arrays.clip(x * node["alpha"] + node["beta"], 0, 1)


@converts("HardSwish")
def hard_swish(node: Node, x: Tensor) -> Tensor:
    return arrays.hard_swish(x)


@converts("Gelu")
def gelu(node: Node, x: Tensor) -> Tensor:
    return arrays.gelu(x, approximate=node.choice("approximate", {"none": False, "tanh": True}))


@converts("Softplus")
def softplus(node: Node, x: Tensor) -> Tensor:
    """In a form whose exponential cannot overflow."""
    return emit(relay.nn.relu, x) + _log1p(emit(relay.exp, -emit(relay.abs, x)))


@converts("Log1p")
def log1p(node: Node, x: Tensor) -> Tensor:
    return _log1p(x)


def _log1p(x: Tensor) -> Tensor:
    series = x * (1 - x * (0.5 - x * (1 / 3 - x * 0.25)))
    return where(_is_tiny(x), series, emit(relay.log, x + 1))


@converts("Expm1")
def expm1(node: Node, x: Tensor) -> Tensor:
    series = x * ((x * ((x * (1 / 24) + 1 / 6) * x + 0.5)) + 1)
    return where(_is_tiny(x), series, emit(relay.exp, x) - 1)


def _is_tiny(x: Tensor) -> Tensor:
    """Where four terms of a power series lose less than adding one does."""
    return emit(relay.abs, x) < np.finfo(x.dtype).eps ** 0.2


@converts("MatMul")
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return arrays.matmul(a, b)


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
