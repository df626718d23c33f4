"""Evaluating Relay operators in NumPy, with TVM's semantics and without compiling anything."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_ext.ir import numpy_math, numpy_moves
from tvm_ext.ir.graph import TensorType, Type

Value = np.ndarray | tuple[Any, ...]

NUMPY_DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)
_EVALUATORS = {**numpy_moves.EVALUATORS, **numpy_math.EVALUATORS}


def evaluate_call(
    op: str, attrs: dict[str, Any], arguments: Sequence[Value], result: Type
) -> Value | None:
    """The value of a call whose attributes are `Node.attrs` and whose type is `result`.

    None if the operator is not covered, or if TVM leaves the value undefined, as it does for an
    integer division by zero. The value may be a read-only or strided view of an argument.

    Operators that only move data keep their argument's dtype and take just the shape from
    `result`, so running them on an array of indices shows where each element goes.
    """
    evaluator = _EVALUATORS.get(op)
    if evaluator is None or not fits_numpy(result):
        return None
    with np.errstate(all="ignore"):
        value = evaluator(attrs, result, *arguments)
    if value is not None and op in numpy_math.EVALUATORS and isinstance(result, TensorType):
        value = np.asarray(value).astype(result.dtype, copy=False)  # NumPy 1 widens scalars
    return _checked(value, result)


def fits_numpy(value_type: Type) -> bool:
    """Whether all shapes are fixed and NumPy has all the dtypes."""
    if isinstance(value_type, tuple):
        return all(fits_numpy(member) for member in value_type)
    return value_type is not None and value_type.dtype in NUMPY_DTYPES


def _checked(value: Any, result: Type) -> Value | None:
    """Where NumPy and TVM disagree on a shape, they would on the values too."""
    if value is None:
        return None
    if isinstance(result, TensorType):
        return np.asarray(value) if np.shape(value) == result.shape else None
    assert result is not None
    fields = tuple(_checked(*pair) for pair in zip(value, result, strict=True))
    return None if any(member is None for member in fields) else fields
