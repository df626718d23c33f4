"""Positions in a tensor, and where a view finds them in its source."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tvm_ext.ir.index_map import Shape, View
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.indices import Index, digits_of, ramp
from tvm_ext.kernels.emit.vectors import Value


@dataclass(frozen=True)
class Place:
    """`lanes` neighbours along one axis of a shape."""

    shape: Shape
    position: tuple[Index, ...]
    lanes: int
    axis: int = -1

    @property
    def flat(self) -> Index:
        return _flat_index(self.shape, self.position)

    def load(self, array: Array, view: View) -> Value:
        stride = view.stride(self.shape, self.axis) if self.lanes > 1 else 1
        if stride is not None:
            return array.load(locate(view, self.shape, self.position), self.lanes, stride)
        position = list(self.position)
        position[self.axis] = ramp(position[self.axis], self.lanes)
        return array.load(locate(view, self.shape, position))


def locate(view: View, shape: Shape, position: Sequence[Index]) -> Index:
    axes = view.axes(shape)
    if axes is None:
        axes, position = [list(view.digits)], [_flat_index(shape, position)]
    offset: Index = 0
    for axis, index in zip(axes, position, strict=True):
        parts = digits_of(index, [extent for extent, _ in axis])
        for part, (_, stride) in zip(parts, axis, strict=True):
            if stride:
                offset = offset + (part if stride == 1 else part * stride)
    return offset + view.offset if view.offset else offset


def _flat_index(shape: Shape, position: Sequence[Index]) -> Index:
    return sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(position))


def common_shape(views: Iterable[View], elements: int) -> Shape:
    """A shape in whose axes as many of the views as possible have one stride. Earlier ones win."""
    cuts = {1, elements}
    for view in views:
        for axis in range(1, len(view.digits)):
            cut = math.prod(extent for extent, _ in view.digits[axis:])
            if all(cut % other == 0 or other % cut == 0 for other in cuts):
                cuts.add(cut)
    sizes = sorted(cuts, reverse=True)
    return tuple(a // b for a, b in itertools.pairwise(sizes)) or (1,)
