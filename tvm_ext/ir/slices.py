"""What a slice, a part of a split, or a `take` of neighbours reads from each axis."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tvm_ext.ir.graph import Expression, Kind, TensorType

Ranges = tuple[range, ...]


def read_slice(part: Expression) -> Ranges | None:
    """The positions that a static operator, or an item of a split, takes from its data."""
    call = part.inputs[0] if part.kind is Kind.ITEM else part
    if call.op not in ("strided_slice", "slice_like", "split", "take") or not call.is_static:
        return None
    if call.is_free:
        return None
    if call.op == "split":
        parts = read_split(call) if call is not part else None
        return parts[part.index] if parts else None
    if call.op == "take":
        return _neighbours(call)
    if call.op == "slice_like":
        return tuple(map(range, call.shape))
    ranges = strided_ranges(call.attrs, call.inputs[0].shape)
    # Where TVM's type disagrees with our reading of the bounds, its values would too.
    return ranges if ranges is not None and tuple(map(len, ranges)) == call.shape else None


def read_split(call: Expression) -> list[Ranges] | None:
    """The positions in each part of a static split; None unless they cover the data in order."""
    assert isinstance(call.type, tuple)
    if call.is_free:
        return None
    shape, cuts = call.inputs[0].shape, call.attrs["indices_or_sections"]
    axis = call.attrs["axis"] % len(shape)
    ends = np.cumsum([0, *(t.shape[axis] for t in call.type if isinstance(t, TensorType))])
    in_order = isinstance(cuts, int) or list(cuts) == sorted(map(abs, cuts))
    if ends[-1] != shape[axis] or not in_order:
        return None
    return [_along(shape, axis, range(a, b)) for a, b in pairwise(ends)]


def strided_ranges(attrs: dict[str, Any], shape: Sequence[int]) -> Ranges | None:
    """What a `strided_slice` with these attributes takes from each axis."""
    begins, ends, strides = attrs["begin"], attrs["end"], attrs["strides"] or ()
    if None in (*begins, *ends, *strides):
        return None
    by_size = attrs["slice_mode"] == "size"
    taken = [range(extent) for extent in shape]
    for number, axis in enumerate(attrs["axes"] or range(len(shape))):
        step = 1 if by_size or number >= len(strides) else strides[number]
        begin = begins[number] if number < len(begins) else None
        end = ends[number] if number < len(ends) else None
        if step == 0 or (step < 0 and end is None):
            return None
        if by_size and end is not None:
            end = None if end < 0 else (begin or 0) + end
        taken[axis] = taken[axis][begin:end:step]
    return tuple(taken)


def _neighbours(take: Expression) -> Ranges | None:
    (data, indices), axis = take.inputs, take.attrs["axis"]
    if indices.kind is not Kind.CONSTANT or axis is None or take.attrs["batch_dims"]:
        return None
    values = indices.value.reshape(-1).astype("int64")
    if not values.size or (np.diff(values) != 1).any():
        return None
    taken = range(values[0], values[-1] + 1)
    inside = taken.start >= 0 and taken.stop <= data.shape[axis]
    return _along(data.shape, axis % len(data.shape), taken) if inside else None


def _along(shape: Sequence[int], axis: int, taken: range) -> Ranges:
    return tuple(taken if other == axis else range(extent) for other, extent in enumerate(shape))
