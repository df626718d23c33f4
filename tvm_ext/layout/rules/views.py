"""Operators that only rename or regroup axes. In the right layouts they move nothing."""

from collections.abc import Callable

from tvm import relay

from tvm_ext.ir.graph import DYNAMIC
from tvm_ext.ir.index_map import Shape, inverse
from tvm_ext.ir.layouts import Layout, read_repacking
from tvm_ext.ir.operators import RESHAPES
from tvm_ext.ir.operators.numpy_moves import permutation
from tvm_ext.layout.dataflow import Operation
from tvm_ext.layout.placed import Placed
from tvm_ext.layout.variants import (
    Emitted,
    Expansion,
    Refusal,
    Relation,
    Variant,
    framed,
    rule,
    with_attributes,
)

_Carry = Callable[[Layout], Layout | None]


def _view(op: Operation, down: _Carry, up: _Carry) -> Relation:
    """`down` and `up` give the layout in which the same bytes are the other side's tensor."""
    unread = [None] * (len(op.operands) - 1)

    def relate(port: int, layout: Layout) -> Variant | Refusal:
        given = op.operands[0].plain if port else layout
        before, after = (up(layout), layout) if port == len(op.operands) else (given, down(given))
        if before is None or after is None:
            return "it cuts or merges the blocks of a packed axis"
        physical = after.physical(op.results[0].shape)

        def emit(data: Placed) -> Emitted:
            return Emitted(data.tensor.reshape(*physical), data.padding)

        return Variant((before, *unread, after), emit)

    return relate


@rule(*RESHAPES, family="Reshapes", computes=False, packed="free while the blocks stay whole")
def reshape(op: Operation) -> Relation:
    old, new = op.operands[0].shape, op.results[0].shape
    return _view(op, lambda held: held.reshaped(old, new), lambda held: held.reshaped(new, old))


@rule("transpose", family="Transforms", computes=False, dynamic=True, packed="merges or vanishes")
def transpose(op: Operation) -> Relation:
    axes = permutation(op.attrs, op.operands[0].rank)
    return _view(op, lambda held: held.select(axes), lambda held: held.select(inverse(axes)))


@rule(
    "layout_transform",
    family="Transforms",
    computes=False,
    dynamic=True,
    packed="merges or vanishes",
)
def layout_transform(op: Operation) -> Relation | Refusal:
    held = op.operands[0].shape
    if (layouts := read_repacking(op.attrs["src_layout"], op.attrs["dst_layout"], held)) is None:
        return "its layouts are not of the usual form"
    old, new = layouts
    if DYNAMIC in held and (old.is_packed or new.is_packed):
        return "it packs a tensor of unknown shape"
    shape = old.logical(held)
    if new.padded_axes(shape):
        return "it adds padding"
    return _view(op, _through(old, new, shape), _through(new, old, shape))


def _through(old: Layout, new: Layout, shape: Shape) -> _Carry:
    """Carry a layout of the tensor packed as `old` to the one packed as `new`."""
    order = new.by_axis()
    parts = tuple(new.physical(shape)[position] for position in order)

    def carry(held: Layout) -> Layout | None:
        whole = held.beneath(old, shape)
        if whole == new:
            return Layout.plain(len(new.pieces))
        split = whole and Layout(whole.pieces, old.names).reshaped(shape, parts)
        return split and split.select(inverse(order))

    return carry


@rule(
    "nn.depth_to_space",
    "nn.space_to_depth",
    family="Sub-pixel moves",
    computes=False,
    packed="one transform in place of the operator",
)
def sub_pixel(op: Operation) -> Relation | Refusal:
    names, size = op.attrs["layout"], op.attrs["block_size"]
    if names not in ("NCHW", "NHWC"):
        return "its layout is neither NCHW nor NHWC"
    if op.node.is_free:
        return "its shape is free"
    deep, wide = op.operands[0].shape, op.results[0].shape
    if to_depth := op.name == "nn.space_to_depth":
        deep, wide = wide, deep
    extents = {**dict(zip(names, deep, strict=True)), "y": size, "x": size}
    extents["C"] = wide[names.index("C")]
    if any(extents[x] * size != wide[names.index(x)] for x in "HW"):
        return "it drops the edge of the image"
    deep_axes = names.replace("C", "Cyx" if op.attrs["mode"] == "CRD" else "yxC")
    wide_axes = names.replace("H", "Hy").replace("W", "Wx")
    before, after = (wide_axes, deep_axes) if to_depth else (deep_axes, wide_axes)

    def shuffle(data: relay.Expr) -> list[relay.Expr]:
        tiles = relay.reshape(data, [extents[x] for x in before])
        moved = relay.transpose(tiles, [before.index(x) for x in after])
        return [relay.reshape(moved, op.results[0].shape)]

    def plan(frame: Layout) -> Callable[..., Emitted] | Expansion | Refusal:
        text = frame.spell(names)
        if text in ("NCHW", "NHWC"):
            return with_attributes(op, layout=text)
        if frame.padded_axes(wide):
            return "its channels are not whole blocks"
        return Expansion(shuffle)

    return framed(op, plan)
