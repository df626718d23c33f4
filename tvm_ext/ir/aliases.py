"""Recognising the Relay operators that move no bytes."""

import math

from tvm_ext.ir.graph import Node, TensorType
from tvm_ext.ir.index_map import Moves, Slicing, View, moved
from tvm_ext.ir.operators import TABLE, Family, family_of, has_elements, read_moves
from tvm_ext.ir.sizes import is_free
from tvm_ext.ir.slices import read_split


def view_offsets(call: Node) -> list[int] | None:
    """Where each result starts in the first argument, in bytes; None if the call moves bytes."""
    if call.op == "cast" or family_of(call) is Family.RETYPE:
        data = call.inputs[0].tensor
        same_size = (data.elements, data.size_bytes) == (
            call.tensor.elements,
            call.tensor.size_bytes,
        )
        return [0] if (same_size if call.op == "reinterpret" else data == call.tensor) else None
    if call.op not in TABLE or TABLE[call.op].moves is None:
        return None
    data = call.inputs[0].tensor
    if call.op != "split":
        offsets = [_offset(data, read_moves(call)) if has_elements(call) else 0]
    elif parts := read_split(call):
        offsets = [_offset(data, (Slicing(data.shape, p),)) if all(p) else 0 for p in parts]
    else:
        return None
    return None if None in offsets else [offset or 0 for offset in offsets]


def _offset(data: TensorType, moves: Moves | None) -> int | None:
    view = None if moves is None else moved(data.elements, moves)
    if view is None or not view.is_contiguous:
        return None
    # Memory is planned at the bounds, where a part with a free end would pass for the whole.
    if is_free(data.elements, view.offset, *(extent for extent, _ in view.digits)):
        return 0 if view == View.whole(data.elements) else None
    return TensorType((view.offset,), data.dtype).size_bytes


def is_join(call: Node) -> bool:
    """Whether the result is the bytes of the pieces, one after the other."""
    if family_of(call) is not Family.JOIN or call.is_free:
        return False
    return math.prod(call.shape[: call.attrs["axis"] % len(call.shape)]) == 1
