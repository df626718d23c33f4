"""Positions in a tensor, and where a view finds them in its source."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tvm_ext.ir.index_map import Shape, View
from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.indices import Index, as_expr, digits_of, least, ramp, scaled, total
from tvm_ext.kernels.emit.vectors import Value, joined, parts, pick, splat


@dataclass(frozen=True)
class Place:
    """`lanes` neighbours along one axis of a shape, at `pixels` neighbours along the one before."""

    shape: Shape
    position: tuple[Index, ...]
    lanes: int
    axis: int = -1
    pixels: int = 1
    last: Index | None = None  # lanes past this position along the axis repeat it

    @property
    def width(self) -> int:
        """The lanes of a value at this place."""
        return self.pixels * self.lanes

    @property
    def flat(self) -> Index:
        return _flat_index(self.shape, self.position)

    def load(self, array: Array, view: View) -> Value:
        if self.pixels > 1:
            if self._is_unbroken(view):
                return array.load(locate(view, self.shape, self.position), self.width)
            if self._is_planar(view):
                return self._interleaved(array, view)
            return joined([place.load(array, view) for place in self._each_pixel()])
        stride = view.stride(self.shape, self.axis) if self.lanes > 1 else 1
        if stride is not None and (self.last is None or stride == 0):
            return array.load(locate(view, self.shape, self.position), self.lanes, stride)
        position = list(self.position)
        position[self.axis] = ramp(position[self.axis], self.lanes)
        if self.last is not None:
            position[self.axis] = least(position[self.axis], splat(as_expr(self.last), self.lanes))
        return array.load(locate(view, self.shape, position))

    def store(self, code: Code, array: Array, value: Value, view: View | None = None) -> None:
        """Into an array that has this shape, or through a view that keeps the lanes together."""
        if self.pixels == 1 or self._is_unbroken(view or View.whole(math.prod(self.shape))):
            code.store(array, locate(view, self.shape, self.position) if view else self.flat, value)
            return
        pieces = parts(code.hold(value), self.lanes)
        for place, piece in zip(self._each_pixel(), pieces, strict=True):
            place.store(code, array, piece, view)

    def _is_unbroken(self, view: View) -> bool:
        strides = [view.stride(self.shape, axis) for axis in (self.axis - 1, self.axis)]
        return strides == [self.lanes, 1]

    def _is_planar(self, view: View) -> bool:
        strides = [view.stride(self.shape, axis) for axis in (self.axis - 1, self.axis)]
        return self.lanes < self.pixels and strides[0] == 1 and strides[1] is not None

    def _interleaved(self, array: Array, view: View) -> Value:
        start, stride = locate(view, self.shape, self.position), view.stride(self.shape, self.axis)
        lanes, pixels = range(self.lanes), range(self.pixels)
        planes = [array.load(start + lane * (stride or 0), self.pixels) for lane in lanes]
        return pick(planes, [lane * self.pixels + pixel for pixel in pixels for lane in lanes])

    def _each_pixel(self) -> Iterator["Place"]:
        position = list(self.position)
        for pixel in range(self.pixels):
            position[self.axis - 1] = self.position[self.axis - 1] + pixel
            yield replace(self, position=tuple(position), pixels=1)


def locate(view: View, shape: Shape, position: Sequence[Index]) -> Index:
    axes = view.axes(shape)
    if axes is None:
        axes, position = [list(view.digits)], [_flat_index(shape, position)]
    terms: list[Index] = []
    for axis, index in zip(axes, position, strict=True):
        parts = digits_of(index, [extent for extent, _ in axis])
        for part, (_, stride) in zip(parts, axis, strict=True):
            if stride:
                terms.append(scaled(part, stride))
    return total([*terms, view.offset])


def _flat_index(shape: Shape, position: Sequence[Index]) -> Index:
    return total(scaled(index, math.prod(shape[axis + 1 :])) for axis, index in enumerate(position))


def common_shape(views: Iterable[View], elements: int) -> Shape:
    """A shape in whose axes as many of the views as possible have one stride. Earlier ones win."""
    cuts = {1, elements}
    for view in views:
        for axis in range(1, len(view.digits)):
            cut = math.prod(extent for extent, _ in view.digits[axis:])
            if all(cut % other == 0 or other % cut == 0 for other in cuts):
                cuts.add(cut)
    sizes = sorted(cuts, key=lambda cut: sum(other % cut == 0 for other in cuts))
    return tuple(a // b for a, b in itertools.pairwise(sizes)) or (1,)
