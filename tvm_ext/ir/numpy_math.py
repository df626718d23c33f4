"""NumPy versions of Relay's arithmetic, following the code that TVM generates.

Integers wrap, `divide` and `mod` truncate, `round` takes halves away from zero, and every
comparison with NaN is false, `not_equal` too. Evaluators are called as those of numpy_moves are.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.numpy_moves import Array, Attrs

Evaluator = Callable[..., Any]

DIVISIONS = ("divide", "mod", "floor_divide", "floor_mod", "trunc_divide", "trunc_mod")


def _truth(data: Array) -> Array:
    return _differ(data, np.zeros((), data.dtype))


def cast(data: Array, dtype: str) -> Array | None:
    """None where a float does not fit the integer type: the machine decides that result."""
    target = np.dtype(dtype)
    if target.kind == "b":
        return _truth(data)
    if data.dtype.kind == "f" and target.kind in "iu" and data.size:
        limits = np.iinfo(target)
        if not limits.min - 1 < float(data.min()) <= float(data.max()) < limits.max + 1:
            return None
    return data.astype(target, copy=False)


def reduced_axes(attrs: Attrs, rank: int) -> tuple[int, ...]:
    """The axes that a reduction removes, in ascending order."""
    if attrs["axis"] is None:
        return tuple(range(rank))
    named = {axis % rank for axis in attrs["axis"]}
    return tuple(axis for axis in range(rank) if (axis in named) != bool(attrs["exclude"]))


def _on(kinds: str, function: Callable[..., Any]) -> Evaluator:
    """An operator without attributes, for arguments of these NumPy dtype kinds."""
    return lambda _, __, *args: function(*args) if args[0].dtype.kind in kinds else None


def _in_double(function: Callable[..., Any]) -> Evaluator:
    """Rounding once from float64 keeps the result independent of NumPy's vector code."""
    return _on("f", lambda *xs: function(*(x.astype(np.float64) for x in xs)).astype(xs[0].dtype))


def _division(integers: Callable[..., Any], floats: Callable[..., Any]) -> Evaluator:
    def divide(a: Array, b: Array) -> Array | None:
        if a.dtype.kind == "f":
            return floats(a, b)
        overflows = a.dtype.kind == "i" and ((a == np.iinfo(a.dtype).min) & (b == -1)).any()
        return None if overflows or not b.all() else integers(a, b)

    return _on("iuf", divide)


def _truncated_quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _shift(function: Callable[..., Any]) -> Evaluator:
    def shift(a: Array, by: Array) -> Array | None:
        return function(a, by) if ((by >= 0) & (by < 8 * a.itemsize)).all() else None

    return _on("iu", shift)


def _maximum(a: Array, b: Array) -> Array:
    return np.where(a > b, a, b)


def _minimum(a: Array, b: Array) -> Array:
    return np.where(a < b, a, b)


def _differ(a: Array, b: Array) -> Array:
    return (a < b) | (a > b)


def _round(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _rounding(function: Callable[..., Any]) -> Evaluator:
    return _on("iuf", lambda x: function(x) if x.dtype.kind == "f" else x)


def _clip(attrs: Attrs, result: TensorType, x: Array) -> Array | None:
    low, high = (cast(np.asarray(attrs[end], float), result.dtype) for end in ("a_min", "a_max"))
    return None if low is None or high is None else _maximum(_minimum(x, high), low)


def _bias_add(attrs: Attrs, _: TensorType, x: Array, bias: Array) -> Array:
    return x + bias.reshape(-1, *[1] * (x.ndim - 1 - attrs["axis"] % x.ndim))


def _reduction(kinds: str, function: Callable[[Array, tuple[int, ...]], Any]) -> Evaluator:
    def reduce(attrs: Attrs, result: TensorType, x: Array) -> Array | None:
        if x.dtype.kind not in kinds or x.size == 0 or attrs["axis"] == () or x.ndim == 0:
            return None
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            return None  # TVM's max and min start from the largest finite number
        return np.reshape(function(x, reduced_axes(attrs, x.ndim)), result.shape).astype(x.dtype)

    return reduce


def _full(result: TensorType, value: Any) -> Array | None:
    element = cast(np.asarray(value), result.dtype)
    return None if element is None else np.broadcast_to(element, result.shape)


def _arange(_: Attrs, result: TensorType, start: Array, stop: Array, step: Array) -> Array | None:
    if start.dtype != result.dtype or step.dtype != result.dtype:
        return None
    return start + step * np.arange(result.elements).astype(result.dtype)


_TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("exp", "log", "log2", "log10", "power")},
    **{op: getattr(np, op) for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{"a" + op: getattr(np, "arc" + op) for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_COMPARISONS = ("equal", "less", "less_equal", "greater", "greater_equal")
_LOGIC = ("and", "or", "xor", "not")

EVALUATORS: dict[str, Evaluator] = {
    **{op: _in_double(function) for op, function in _TRANSCENDENTAL.items()},
    **{op: _on("iuf", getattr(np, op)) for op in ("add", "subtract", "multiply", "abs")},
    **{op: _on("iuf", getattr(np, op)) for op in _COMPARISONS},
    **{op: _on("f", getattr(np, op)) for op in ("sqrt", "isnan", "isinf", "isfinite")},
    **{op: _rounding(getattr(np, op)) for op in ("floor", "ceil", "trunc")},
    **{f"logical_{op}": _on("b", getattr(np, f"logical_{op}")) for op in _LOGIC},
    **{f"bitwise_{op}": _on("biu", getattr(np, f"bitwise_{op}")) for op in _LOGIC},
    "round": _rounding(_round),
    "negative": _on("iuf", lambda x: 0 - x),  # so the negative of 0.0 is 0.0
    "sign": _on("iuf", lambda x: np.asarray(x > 0, x.dtype) - np.asarray(x < 0, x.dtype)),
    "rsqrt": _on("f", lambda x: 1 / np.sqrt(x)),
    "not_equal": _on("biuf", _differ),
    "maximum": _on("iuf", _maximum),
    "minimum": _on("iuf", _minimum),
    "nn.relu": _on("iuf", lambda x: _maximum(x, np.zeros((), x.dtype))),
    "divide": _division(_truncated_quotient, np.divide),
    "mod": _division(np.fmod, np.fmod),
    "trunc_divide": _division(_truncated_quotient, lambda a, b: np.trunc(a / b)),
    "trunc_mod": _division(np.fmod, lambda a, b: a - np.trunc(a / b) * b),
    "floor_divide": _division(np.floor_divide, lambda a, b: np.floor(a / b)),
    "floor_mod": _division(np.mod, lambda a, b: a - np.floor(a / b) * b),
    "left_shift": _shift(np.left_shift),
    "right_shift": _shift(np.right_shift),
    "clip": _clip,
    "nn.bias_add": _bias_add,
    "where": lambda a, t, condition, x, y: np.where(_truth(condition), x, y),
    "cast": lambda a, t, x: cast(x, t.dtype),
    "cast_like": lambda a, t, x, like: cast(x, t.dtype),
    "sum": _reduction("iuf", lambda x, axes: x.sum(axes, x.dtype)),
    "prod": _reduction("iuf", lambda x, axes: x.prod(axes, x.dtype)),
    "mean": _reduction("f", np.mean),
    "max": _reduction("iuf", np.max),
    "min": _reduction("iuf", np.min),
    "all": _reduction("b", np.all),
    "any": _reduction("b", np.any),
    "arange": _arange,
    "full": lambda a, t, value: _full(t, value),
    "full_like": lambda a, t, like, value: _full(t, value),
    "ones": lambda a, t: _full(t, 1),
    "ones_like": lambda a, t, like: _full(t, 1),
    "zeros": lambda a, t: _full(t, 0),
    "zeros_like": lambda a, t, like: _full(t, 0),
}
