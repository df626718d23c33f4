"""Reading the operators that only move data as moves of a view."""

import math
import re

import numpy as np

from tvm_ext.ir.graph import Kind, Node, TensorType
from tvm_ext.kernels.emit.view import Broadcasting, Move, Shape, Slicing, Transposing

Moves = tuple[Move, ...]
RESHAPES = {"reshape", "squeeze", "expand_dims", "nn.batch_flatten", "reshape_like", "copy"}


def read_moves(node: Node) -> tuple[Node, Moves] | None:
    """The tensor that a node rearranges, and how; None if strides cannot say it."""
    is_part = node.kind is Kind.ITEM and node.inputs[0].op == "split"
    call = node.inputs[0] if is_part else node
    if call.op is None or not call.inputs:
        return None
    source = call.inputs[0]
    if not all(isinstance(n.type, TensorType) and n.type.elements for n in (node, source)):
        return None
    shape, result = source.tensor.shape, node.tensor.shape
    moves: Moves | None = None
    if is_part:
        axis = call.attrs["axis"] % len(shape)
        start = sum(part.shape[axis] for part in call.type[: node.index])  # type: ignore[index, union-attr]
        moves = _along(shape, {axis: range(start, start + result[axis])})
    elif call.op in RESHAPES:
        moves = ()
    elif call.op == "transpose":
        order = call.attrs["axes"] or range(len(shape))[::-1]
        moves = (Transposing(shape, tuple(axis % len(shape) for axis in order)),)
    elif call.op == "layout_transform" and math.prod(shape) == math.prod(result):
        moves = relayout(shape, call.attrs["src_layout"], result, call.attrs["dst_layout"])
    elif call.op == "broadcast_to":
        moves = (Broadcasting(shape, result),)
    elif call.op == "strided_slice":
        moves = _slice(call, shape, result)
    elif call.op == "take" and call.inputs[1].kind is Kind.CONSTANT:
        moves = _take(call, shape)
    return None if moves is None else (source, moves)


def relayout(shape: Shape, layout: str, result: Shape, result_layout: str) -> Moves | None:
    """Gather the parts of each axis side by side, then cut and order them as the result wants."""
    old, new = re.findall("[A-Za-z]", layout), re.findall("[A-Za-z]", result_layout)
    if (len(old), len(new)) != (len(shape), len(result)):
        return None

    def by_axis(letters: list[str]) -> list[int]:
        return sorted(range(len(letters)), key=lambda i: (letters[i].upper(), letters[i].islower()))

    parts = by_axis(new)
    order = tuple(parts.index(i) for i in range(len(new)))
    return Transposing(shape, tuple(by_axis(old))), Transposing(
        tuple(result[i] for i in parts), order
    )


def _along(shape: Shape, taken: dict[int, range]) -> Moves | None:
    if not all(0 <= part[end] < shape[axis] for axis, part in taken.items() for end in (0, -1)):
        return None
    return (Slicing(shape, tuple(taken.get(a, range(extent)) for a, extent in enumerate(shape))),)


def _slice(call: Node, shape: Shape, result: Shape) -> Moves | None:
    attrs = call.attrs
    begin, strides = attrs["begin"], attrs["strides"] if attrs["slice_mode"] == "end" else ()
    taken = {}
    for i, axis in enumerate(attrs["axes"] or range(min(len(begin), len(shape)))):
        step = strides[i] if strides and i < len(strides) else 1
        if begin[i] is None or step is None or step <= 0:
            return None
        start = max(begin[i] + shape[axis], 0) if begin[i] < 0 else begin[i]
        taken[axis % len(shape)] = range(start, start + result[axis] * step, step)
    untouched = all(shape[a] == result[a] for a in range(len(shape)) if a not in taken)
    return _along(shape, taken) if untouched and len(strides or ()) <= len(begin) else None


def _take(call: Node, shape: Shape) -> Moves | None:
    indices = call.inputs[1].value.reshape(-1)
    if call.attrs["axis"] is None or call.attrs["batch_dims"] or (np.diff(indices) != 1).any():
        return None
    return _along(shape, {call.attrs["axis"] % len(shape): range(indices[0], indices[-1] + 1)})
