"""How operators map axes: as moves of a view, or as the axes that they reduce."""

import math
from dataclasses import dataclass
from typing import Any

from tvm_ext.ir.convolutions import read_pool
from tvm_ext.ir.graph import Expression
from tvm_ext.ir.index_map import Broadcasting, Moves, Run, Shape, Slicing, Transposing
from tvm_ext.ir.layouts import read_repacking
from tvm_ext.ir.operators.numpy_moves import permutation
from tvm_ext.ir.sizes import is_free
from tvm_ext.ir.slices import read_slice

Axes = tuple[int, ...]


def unmoved(call: Expression) -> Moves | None:
    """Every element keeps its place; so it is too for a tile or a repeat that adds none."""
    return () if call.inputs[0].tensor.elements == call.tensor.elements else None


def transposing(call: Expression) -> Moves:
    shape = call.inputs[0].shape
    return (Transposing(shape, permutation(call.attrs, len(shape))),)


def repacking(call: Expression) -> Moves | None:
    shape = call.inputs[0].shape
    layouts = read_repacking(call.attrs["src_layout"], call.attrs["dst_layout"], shape)
    if layouts is None or unmoved(call) is None:  # it pads
        return None
    return layouts[0].moves_to(layouts[1], shape, call.shape)


def depth_to_space(call: Expression) -> Moves | None:
    parts = "ijc" if call.attrs["mode"] == "DCR" else "cij"
    return _moving_blocks(call, call, f"n{parts}hw", "nchiwj")


def space_to_depth(call: Expression) -> Moves | None:
    return _moving_blocks(call, call.inputs[0], "nchiwj", "nijchw")


def _moving_blocks(call: Expression, wide: Expression, old: str, new: str) -> Moves | None:
    """The orders are spelled for NCHW. `wide` is the side with blocks of i by j pixels."""
    layout, block = call.attrs["layout"], call.attrs["block_size"]
    if layout not in ("NCHW", "NHWC") or is_free(*wide.shape) or unmoved(call) is None:
        return None
    n, c, h, w = (wide.shape[layout.index(axis)] for axis in "NCHW")
    sizes = {"n": n, "c": c, "h": h // block, "w": w // block, "i": block, "j": block}
    if layout == "NHWC":
        old, new = ("n" + o[o.index("h") :] + o[1 : o.index("h")] for o in (old, new))
    return (Transposing(tuple(sizes[axis] for axis in old), tuple(map(old.index, new))),)


def broadcasting(call: Expression) -> Moves:
    return (Broadcasting(call.inputs[0].shape, call.shape),)


def slicing(part: Expression) -> Moves | None:
    ranges = read_slice(part)
    if ranges is None or any(taken.step < 0 and len(taken) > 1 for taken in ranges):
        return None
    return (Slicing((part if part.op else part.inputs[0]).inputs[0].shape, ranges),)


def free_slicing(call: Expression) -> Moves | None:
    runs = tuple(map(Run, call.attrs["begin"], call.shape, call.attrs["steps"]))
    return None if min(call.attrs["steps"]) < 0 else (Slicing(call.inputs[0].shape, runs),)


@dataclass(frozen=True)
class Reduction:
    shape: Shape
    axes: Axes  # in ascending order

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def spreading(self) -> Broadcasting:
        """From the reduced shape back to the whole."""
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))
        return Broadcasting(kept, self.shape)


def reduced_axes(attrs: dict[str, Any], rank: int) -> Axes | None:
    """The axes that a reduction removes; None where TVM's own reading is unclear."""
    if attrs["axis"] == () or not rank:
        return None
    if attrs["axis"] is None:
        return tuple(range(rank))
    named = {axis % rank for axis in attrs["axis"]}
    return tuple(axis for axis in range(rank) if (axis in named) != bool(attrs["exclude"]))


def named_axes(call: Expression) -> Axes | None:
    return reduced_axes(call.attrs, len(call.inputs[0].shape))


def one_axis(call: Expression) -> Axes | None:
    return (call.attrs["axis"] % len(call.shape),) if call.shape else None


def whole_image(call: Expression) -> Axes | None:
    pool = read_pool(call)
    if pool is None or not pool.is_global or pool.data.layout != pool.result.layout:
        return None
    return tuple(sorted(pool.data.axes[2:]))
