"""NumPy versions of Relay's arithmetic.

As in TVM's code, integers wrap, `divide` and `mod` truncate, and `round` takes halves away from
zero. NaN is as in NumPy, which `ir/extremes.py` holds TVM to. Evaluators are called as those of
numpy_moves are.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.operators.axes import reduced_axes
from tvm_ext.ir.operators.numpy_moves import Array, Attrs

Evaluator = Callable[..., Any]


def truth(data: Array) -> Array:
    """A condition of `where`, which TVM takes for false if it is NaN."""
    return (data < 0) | (data > 0)


def cast(data: Array, dtype: str) -> Array | None:
    """None where a float does not fit the integer type: the machine decides that result."""
    target = np.dtype(dtype)
    if data.dtype.kind == "f" and target.kind in "iu" and data.size:
        limits = np.iinfo(target)
        if not limits.min - 1 < float(data.min()) <= float(data.max()) < limits.max + 1:
            return None
    return data.astype(target, copy=False)


def on(kinds: str, function: Callable[..., Any]) -> Evaluator:
    """An operator without attributes, for arguments of these NumPy dtype kinds."""
    return lambda _, __, *args: function(*args) if args[0].dtype.kind in kinds else None


def in_double(function: Callable[..., Any]) -> Evaluator:
    """Rounding once from float64 keeps the result independent of NumPy's vector code."""
    return on("f", lambda *xs: function(*(x.astype(np.float64) for x in xs)).astype(xs[0].dtype))


def division(integers: Callable[..., Any], floats: Callable[..., Any]) -> Evaluator:
    def divide(a: Array, b: Array) -> Array | None:
        if a.dtype.kind == "f":
            return floats(a, b)
        overflows = a.dtype.kind == "i" and ((a == np.iinfo(a.dtype).min) & (b == -1)).any()
        return None if overflows or not b.all() else integers(a, b)

    return on("iuf", divide)


def truncated_quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def shift(function: Callable[..., Any]) -> Evaluator:
    def shifted(a: Array, by: Array) -> Array | None:
        return function(a, by) if ((by >= 0) & (by < 8 * a.itemsize)).all() else None

    return on("iu", shifted)


def maximum(a: Array, b: Array) -> Array:
    return np.where((a > b) | np.isnan(a), a, b)


def minimum(a: Array, b: Array) -> Array:
    return np.where((a < b) | np.isnan(a), a, b)


def round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def rounding(function: Callable[..., Any]) -> Evaluator:
    return on("iuf", lambda x: function(x) if x.dtype.kind == "f" else x)


def clip(attrs: Attrs, result: TensorType, x: Array) -> Array | None:
    low, high = (cast(np.asarray(attrs[end], float), result.dtype) for end in ("a_min", "a_max"))
    return None if low is None or high is None else maximum(low, minimum(high, x))


def leaky_relu(attrs: Attrs, _: TensorType, x: Array) -> Array | None:
    return np.where(x > 0, x, x * x.dtype.type(attrs["alpha"])) if x.dtype.kind == "f" else None


def reinterpret(_: Attrs, result: TensorType, x: Array) -> Array | None:
    fits = np.dtype(result.dtype).itemsize == x.itemsize and "bool" not in (result.dtype, x.dtype)
    return x.view(result.dtype) if fits else None


def bias_add(attrs: Attrs, _: TensorType, x: Array, bias: Array) -> Array:
    return x + bias.reshape(-1, *[1] * (x.ndim - 1 - attrs["axis"] % x.ndim))


def reduction(kinds: str, function: Callable[[Array, tuple[int, ...]], Any]) -> Evaluator:
    def reduce(attrs: Attrs, result: TensorType, x: Array) -> Array | None:
        if (
            x.dtype.kind not in kinds
            or x.size == 0
            or (axes := reduced_axes(attrs, x.ndim)) is None
        ):
            return None
        return np.reshape(function(x, axes), result.shape).astype(x.dtype)

    return reduce


def full(result: TensorType, value: Any) -> Array | None:
    element = cast(np.asarray(value), result.dtype)
    return None if element is None else np.broadcast_to(element, result.shape)


def arange(_: Attrs, result: TensorType, start: Array, stop: Array, step: Array) -> Array | None:
    if start.dtype != result.dtype or step.dtype != result.dtype:
        return None
    return start + step * np.arange(result.elements).astype(result.dtype)
