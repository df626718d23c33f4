"""What the stages ask about an operator. The answers come from its row in `table.py`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.ir import free_calls
from tvm_ext.ir.graph import Expression, Kind, TensorType, Type
from tvm_ext.ir.index_map import Moves, Shape
from tvm_ext.ir.operators.axes import Reduction
from tvm_ext.ir.operators.table import TABLE, Family

Value = np.ndarray | tuple[Any, ...]

NUMPY_DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)
_MOVING = (
    Family.RESHAPE,
    Family.TRANSFORM,
    Family.BROADCAST,
    Family.SLICE,
    Family.JOIN,
    Family.MOVE,
)
# These mark a place in the graph or act on the machine; their values are beside the point.
_MARKERS = ("annotation.", "memory.", "vm.", "on_device", "device_copy", "call_lowered", "debug")


def named(*families: Family) -> tuple[str, ...]:
    return tuple(name for name, row in TABLE.items() if row.family in families)


RESHAPES, TRANSFORMS = named(Family.RESHAPE), named(Family.TRANSFORM)
DIVISIONS = tuple(name for name in named(Family.ELEMENTWISE) if TABLE[name].may_trap)


def family_of(call: Expression) -> Family | None:
    return TABLE[call.op].family if call.op in TABLE else None


@functools.cache
def is_stateful(op: str) -> bool:
    return bool(relay.op.get(op).get_attr("TOpIsStateful"))


def is_pure(op: str) -> bool:
    """Whether calls of the operator may be merged, or evaluated ahead of time."""
    return op in free_calls.OPS or (not op.startswith(_MARKERS) and not is_stateful(op))


def read_moves(part: Expression) -> Moves | None:
    """How a call, or an item of a split, rearranges `data_of` it; None if strides cannot say."""
    row = TABLE.get((part.inputs[0] if part.kind is Kind.ITEM else part).op or "")
    if row is None or row.moves is None or not has_elements(part, data_of(part)):
        return None
    return row.moves(part)


def data_of(part: Any) -> Any:
    """The first input of a call, or of the call whose item this is."""
    return (part.inputs[0] if part.kind is Kind.ITEM else part).inputs[0]


def read_reduction(call: Expression) -> Reduction | None:
    row = TABLE.get(call.op or "")
    if row is None or row.reduces is None or not has_elements(call, *call.inputs):
        return None
    axes = row.reduces(call)
    return None if axes is None else Reduction(call.inputs[0].shape, axes)


def has_steps(call: Expression) -> bool:
    """Whether the row's `steps` spell this call."""
    row = TABLE.get(call.op or "")
    return bool(row and row.steps and has_elements(call, *call.inputs) and row.fuses(call))


def input_shape(call: Expression, position: int) -> Shape:
    """The shape as which an input broadcasts against the call's own."""
    shape, rank = call.inputs[position].shape, len(call.shape)
    if position and family_of(call) in (Family.PER_CHANNEL, Family.NORMALIZATION):
        return shape + (1,) * (rank - 1 - call.attrs["axis"] % rank)
    return shape


def has_elements(*values: Expression) -> bool:
    return all(isinstance(value.type, TensorType) and value.type.elements for value in values)


def evaluate_call(
    op: str, attrs: dict[str, Any], arguments: Sequence[Value], result: Type
) -> Value | None:
    """The value of a call whose attributes are `Node.attrs` and whose type is `result`.

    None if the operator is not covered, or if TVM leaves the value undefined, as it does for an
    integer division by zero. The value may be a read-only or strided view of an argument.

    Operators that only move data keep their argument's dtype and take just the shape from
    `result`, so running them on an array of indices shows where each element goes.
    """
    row = TABLE.get(op)
    if row is None or row.numpy is None or not fits_numpy(result):
        return None
    with np.errstate(all="ignore"):
        value = row.numpy(attrs, result, *arguments)
    if (
        value is not None
        and row.family not in _MOVING
        and not row.moves
        and isinstance(result, TensorType)
    ):
        value = np.asarray(value).astype(result.dtype, copy=False)  # NumPy 1 widens scalars
    return _checked(value, result)


def fits_numpy(value_type: Type) -> bool:
    """Whether all shapes are fixed and NumPy has all the dtypes."""
    if isinstance(value_type, tuple):
        return all(fits_numpy(member) for member in value_type)
    return value_type is not None and value_type.dtype in NUMPY_DTYPES and not value_type.is_free


def _checked(value: Any, result: Type) -> Value | None:
    """Where NumPy and TVM disagree on a shape, they would on the values too."""
    if value is None:
        return None
    if isinstance(result, TensorType):
        return np.asarray(value) if np.shape(value) == result.shape else None
    assert result is not None
    fields = tuple(_checked(*pair) for pair in zip(value, result, strict=True))
    return None if any(member is None for member in fields) else fields
