"""Operators that cut, join or repeat along axes. On a packed axis they must move whole blocks."""

from collections.abc import Sequence

import numpy as np
from tvm import relay

from tvm_ext.ir.layouts import Layout
from tvm_ext.ir.slices import read_slice, read_split
from tvm_ext.layout.dataflow import Operation
from tvm_ext.layout.placed import Placed
from tvm_ext.layout.variants import (
    AS_WRITTEN,
    UNREAD,
    Axes,
    Emitted,
    Emitter,
    Refusal,
    Relation,
    expressions,
    framed,
    on_first_operand,
    rule,
    with_attributes,
)

CUTS_A_BLOCK = "it cuts a block of the packed axis"
_NEEDS_WHOLE_AXIS = "it needs the packed axis whole"
_WHOLE_BLOCKS = "on a packed axis, where it moves whole blocks"
_OTHER_AXES = "along any axis that is not packed"


def cuts_block(frame: Layout, axis: int, offsets: Sequence[int]) -> bool:
    return any(offset % (frame.block(axis) or 1) for offset in offsets)


def _joining(op: Operation, axis: int) -> Emitter:
    def emit(*fields: Placed) -> Emitted:
        first, *others = [field.padding for field in fields if field.is_padded] or [None]
        padding = first if all(other == first for other in others) else None
        return Emitted(op.call([relay.Tuple(expressions(fields))], axis=axis), padding)

    return emit


@rule("concatenate", family="Joining", computes=False, dynamic=True, packed=_WHOLE_BLOCKS)
def concatenate(op: Operation) -> Relation:
    axis = op.attrs["axis"] % op.results[0].rank

    def plan(frame: Layout) -> Emitter | Refusal:
        if cuts_block(frame, axis, [value.shape[axis] for value in op.operands[:-1]]):
            return CUTS_A_BLOCK
        return _joining(op, frame.outer(axis))

    return framed(op, plan)


@rule("split", family="Joining", computes=False, packed=_WHOLE_BLOCKS)
def split(op: Operation) -> Relation | Refusal:
    data = op.operands[0]
    axis = op.attrs["axis"] % data.rank
    if (parts := read_split(op.node)) is None:
        return "its parts do not add up to the tensor"
    offsets = [part[axis].start for part in parts[1:]]

    def plan(frame: Layout) -> Emitter | Refusal:
        if cuts_block(frame, axis, offsets):
            return CUTS_A_BLOCK
        cuts = [offset // (frame.block(axis) or 1) for offset in offsets] or 1
        return lambda x: Emitted(
            op.spanned(relay.split(x.expr, cuts, frame.outer(axis)).astuple()), x.padding
        )

    return framed(op, plan)


@rule("strided_slice", "slice_like", family="Slices", computes=False, packed="from a block's start")
def strided_slice(op: Operation) -> Relation | Refusal:
    old, new = op.operands[0].shape, op.results[0].shape
    if not (ranges := read_slice(op.node)):
        return "its bounds are unusual"

    def plan(frame: Layout) -> Emitter | Refusal:
        physical = frame.physical(old)
        parts = [range(extent) for extent in physical]
        for axis, part in enumerate(ranges):
            if block := frame.block(axis):
                if part.start % block or part.step != 1:
                    return CUTS_A_BLOCK
                part = range(part.start // block, -(-part.stop // block))
            parts[frame.outer(axis)] = part
        # Channels that are cut off stay behind in the last block, as padding.
        clean = all(ranges[axis].stop == old[axis] for axis in frame.padded_axes(new))

        def emit(x: Placed) -> Emitted:
            padding = x.padding if clean else None
            if parts == [range(extent) for extent in physical]:
                return Emitted(x.tensor, padding)
            ends = [p.stop if p.stop >= 0 else -n - 1 for p, n in zip(parts, physical, strict=True)]
            begins, steps = [p.start for p in parts], [p.step for p in parts]
            return Emitted(op.spanned(relay.strided_slice(x.expr, begins, ends, steps)), padding)

        return emit

    whole = Axes(range(len(old)))
    return framed(op, plan, [whole, *[UNREAD] * (len(op.operands) - 1), whole])


@rule(
    "nn.pad",
    "nn.mirror_pad",
    family="Padding",
    computes=False,
    packed="on a packed axis, a constant: whole blocks before, any number after",
)
def pad(op: Operation) -> Relation | Refusal:
    old, new = op.operands[0].shape, op.results[0].shape
    widths = op.attrs["pad_width"]
    fills = op.attrs.get("pad_mode") == "constant"
    if any(width < 0 for pair in widths for width in pair):
        return "it crops"

    def plan(frame: Layout) -> Emitter | Refusal:
        packed = [axis for axis, pair in enumerate(widths) if frame.block(axis) and any(pair)]
        if packed and not fills:
            return _NEEDS_WHOLE_AXIS
        if any(cuts_block(frame, axis, widths[axis][:1]) for axis in packed):
            return CUTS_A_BLOCK
        array = op.operands[1].array if fills else None
        value = None if array is None else array.astype(op.results[0].dtype).flat[0]
        uncovers = any(axis in frame.padded_axes(old) and widths[axis][1] for axis in packed)
        if uncovers and value is None:
            return "its value is not constant"
        physical = []
        extents = zip(frame.pieces, frame.physical(old), frame.physical(new), strict=True)
        for (axis, block), before, after in extents:
            ahead = 0 if block else widths[axis][0] // (frame.block(axis) or 1)
            physical.append([ahead, after - before - ahead])

        def emit(x: Placed, *fill: Placed) -> Emitted:
            x = x.padded_with(value) if uncovers else x
            if not np.any(physical):
                return Emitted(x.tensor, x.padding)
            padding = x.padding
            if fills and (not x.is_padded or padding != value):
                padding = None if x.is_padded else value
            return Emitted(op.call(expressions([x, *fill]), pad_width=physical), padding)

        return emit

    return framed(op, plan, on_first_operand(op))


@rule("tile", family="Repeating", computes=False, packed=_WHOLE_BLOCKS)
def tile(op: Operation) -> Relation | Refusal:
    old, new = op.operands[0].shape, op.results[0].shape
    if len(old) != len(new):
        return "it adds axes"

    def plan(frame: Layout) -> Emitter | Refusal:
        if any(old[axis] != new[axis] for axis in frame.padded_axes(old)):
            return CUTS_A_BLOCK
        reps = [1 if block else new[axis] // old[axis] for axis, block in frame.pieces]
        return with_attributes(op, keeps_padding=True, reps=reps)

    return framed(op, plan)


@rule("reverse", family="Repeating", computes=False, packed=_WHOLE_BLOCKS)
def reverse(op: Operation) -> Relation:
    data = op.operands[0]
    axis = op.attrs["axis"] % data.rank

    def plan(frame: Layout) -> Emitter | Refusal:
        if axis in frame.padded_axes(data.shape):
            return CUTS_A_BLOCK

        def emit(x: Placed) -> Emitted:
            expr = x.expr
            for position in frame.positions([axis]):
                expr = op.call([expr], axis=position)
            return Emitted(expr, x.padding)

        return emit

    return framed(op, plan)


@rule("repeat", family="Along one axis", computes=False, packed=_OTHER_AXES)
@rule("cumsum", "cumprod", "sort", "argsort", "topk", family="Along one axis", packed=_OTHER_AXES)
def along_axis(op: Operation) -> Relation | Refusal:
    rank = op.operands[0].rank
    if op.attrs["axis"] is None or not rank or op.results[0].rank != rank:
        return "it flattens the tensor"
    axis = op.attrs["axis"] % rank

    def plan(frame: Layout) -> Emitter | Refusal:
        if frame.block(axis):
            return _NEEDS_WHOLE_AXIS
        return with_attributes(op, keeps_padding=op.name == "repeat", axis=frame.outer(axis))

    return framed(op, plan)


@rule("take", family="Along one axis", computes=False, packed=_OTHER_AXES)
def take(op: Operation) -> Relation | Refusal:
    data, indices = op.operands
    if op.attrs["axis"] is None or op.attrs["batch_dims"] or indices.rank > 1:
        return "its indices have several axes, or it flattens the tensor"
    axis = op.attrs["axis"] % data.rank

    def plan(frame: Layout) -> Emitter | Refusal:
        if frame.block(axis):
            return _NEEDS_WHOLE_AXIS
        return with_attributes(op, keeps_padding=True, axis=frame.outer(axis))

    result = Axes([x for x in range(data.rank) if indices.rank or x != axis])
    return framed(op, plan, [Axes(range(data.rank)), AS_WRITTEN, result])


@rule("stack", family="Joining", computes=False, packed=_WHOLE_BLOCKS)
def stack(op: Operation) -> Relation:
    rank = op.results[0].rank
    axis = op.attrs["axis"] % rank

    def plan(frame: Layout) -> Emitter | Refusal:
        return _NEEDS_WHOLE_AXIS if frame.block(axis) else _joining(op, frame.outer(axis))

    field = Axes([x for x in range(rank) if x != axis])
    return framed(op, plan, [*[field] * len(op.operands), Axes(range(rank))])
