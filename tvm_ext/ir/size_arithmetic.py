"""Folding a model's arithmetic on shapes, where arrays hold sizes of free dimensions."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.ir.assumptions import greatest, is_negative, least
from tvm_ext.ir.graph import Graph, Kind, Node, TensorType, address, read_type
from tvm_ext.ir.index_map import Run
from tvm_ext.ir.operators import TABLE
from tvm_ext.ir.operators.axes import reduced_axes
from tvm_ext.ir.sizes import Size, is_free

_MOST_ELEMENTS = 64  # more than that are no shape
_ENDLESS = 2**31 - 1  # exporters write this, or more, for "to the end"
_MOVES = ("concatenate", "take", "broadcast_to", "tile")


def as_sizes(value: Any) -> np.ndarray | None:
    """A number, a flat list or an array as an array of objects, if it holds a size."""
    if isinstance(value, np.ndarray):
        return value if value.dtype == object and is_free(*value.flat) else None
    is_list = isinstance(value, list | tuple)
    return (
        np.array(value, object)
        if isinstance(value, Size) or (is_list and is_free(*value))
        else None
    )


def _is_positive(size: int) -> int:
    """A truth is a size that is 0 or 1."""
    return least(greatest(size, 0), 1)


def _differ(a: int, b: int) -> int:
    return _is_positive(greatest(a - b, b - a))


def _truncated(a: int, b: int) -> int:
    above, below = (-1 if is_negative(x) else 1 for x in (a, b))
    return above * below * (a * above // (b * below))


_ELEMENTWISE: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "abs": operator.abs,
    "divide": _truncated,
    "mod": lambda a, b: a - _truncated(a, b) * b,
    "floor_divide": operator.floordiv,
    "floor_mod": operator.mod,
    "minimum": least,
    "maximum": greatest,
    "greater": lambda a, b: _is_positive(a - b),
    "greater_equal": lambda a, b: _is_positive(a - b + 1),
    "less": lambda a, b: _is_positive(b - a),
    "less_equal": lambda a, b: _is_positive(b - a + 1),
    "equal": lambda a, b: 1 - _differ(a, b),
    "not_equal": _differ,
    "logical_not": lambda a: 1 - a,
    "logical_and": least,
    "logical_or": greatest,
    "where": lambda truth, a, b: truth * a + (1 - truth) * b,
}


def elementwise(op: str, operands: Sequence[Any]) -> np.ndarray | None:
    """None if an operand is None or no integer, or if sizes cannot express the result."""
    if op not in _ELEMENTWISE or any(x is None or x.dtype.kind not in "Obi" for x in operands):
        return None
    together = np.broadcast(*operands)
    if together.size > _MOST_ELEMENTS:
        return None
    values = [_ELEMENTWISE[op](*(x if is_free(x) else int(x) for x in xs)) for xs in together]
    return np.array(values, object).reshape(together.shape)


def folded(fragment: Graph, given: Mapping[int, Any], result_type: relay.Type) -> Any:
    """The value of one operator on constants and on variables, whose sizes are `given`."""
    call, result = fragment.result, read_type(result_type)
    if len(fragment.calls()) != 1 or not isinstance(result, TensorType) or result.is_free:
        return None
    if result.elements > _MOST_ELEMENTS or any(
        n.kind is not Kind.CONSTANT for n in call.inputs[1:]
    ):
        return None

    def value(node: Node) -> Any:
        if node.kind is Kind.TUPLE:
            return tuple(map(value, node.inputs))
        return given[address(node.expr)] if node.kind is Kind.VAR else node.value.astype(object)

    if call.op in ("sum", "prod"):
        data = value(call.inputs[0])
        axes = reduced_axes(call.attrs, data.ndim)
        return axes and np.array(getattr(np, call.op)(data, axes), object).reshape(result.shape)
    if call.op not in _MOVES or (move := TABLE[call.op].numpy) is None:
        return None
    moved = move(call.attrs, result, value(call.inputs[0]), *(n.value for n in call.inputs[1:]))
    return None if moved is None else np.array(moved, object)


def run_of(part: slice, extent: int) -> Run:
    """What Python's slice takes from an axis, where either may be free."""
    step = 1 if part.step is None else operator.index(part.step)
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(index: int | None, default: int) -> int:
        if index is None:
            return default
        if not is_free(index) and abs(index) >= _ENDLESS:
            return last if index > 0 else first
        return greatest(index + extent, first) if is_negative(index) else least(index, last)

    ends = (first, last) if step > 0 else (last, first)
    start, stop = map(clamped, (part.start, part.stop), ends)
    count = greatest(-((start - stop) // step), 0)
    return Run(start, count, 1 if count == 1 else step)
