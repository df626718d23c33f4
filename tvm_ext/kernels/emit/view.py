"""Where the elements of a reshaped, transposed, sliced or broadcast tensor lie in its source."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.indices import Index, digits_of, ramp
from tvm_ext.kernels.emit.vectors import Value

Digit = tuple[int, int]  # extent, stride
Shape = tuple[int, ...]


@dataclass(frozen=True)
class View:
    """Maps a flat index to an element of the source. It has no shape, so reshapes are free."""

    digits: tuple[Digit, ...]  # of the flat index, outermost first, merged where possible
    offset: int = 0

    @staticmethod
    def of(digits: Iterable[Digit], offset: int = 0) -> "View":
        merged: list[Digit] = []
        for extent, stride in digits:
            if merged and merged[-1][1] == extent * stride:
                merged[-1] = (merged[-1][0] * extent, stride)
            elif extent != 1:
                merged.append((extent, stride))
        return View(tuple(merged), offset)

    @staticmethod
    def whole(elements: int) -> "View":
        return View.of([(elements, 1)])

    @property
    def is_contiguous(self) -> bool:
        return all(stride == 1 for _, stride in self.digits) and len(self.digits) <= 1

    def axes(self, shape: Sequence[int]) -> list[list[Digit]] | None:
        """The digits of each axis of this shape; None if an axis ends inside a digit."""
        left = list(self.digits)
        axes = []
        for size in reversed(shape):
            axis: list[Digit] = []
            while size > 1:
                extent, stride = left.pop()
                if size % extent:
                    if extent % size:
                        return None
                    left.append((extent // size, stride * size))
                    extent = size
                axis.insert(0, (extent, stride))
                size //= extent
            axes.append(axis)
        return axes[::-1]

    def stride(self, shape: Sequence[int], axis: int) -> int | None:
        """The one step along an axis, if it has one."""
        axes = self.axes(shape)
        if axes is None or len(axes[axis]) > 1:
            return None
        return axes[axis][0][1] if axes[axis] else 0

    def locate(self, shape: Sequence[int], position: Sequence[Index]) -> Index:
        axes = self.axes(shape)
        if axes is None:
            axes, position = [list(self.digits)], [flat_index(shape, position)]
        offset: Index = 0
        for axis, index in zip(axes, position, strict=True):
            parts = digits_of(index, [extent for extent, _ in axis])
            for part, (_, stride) in zip(parts, axis, strict=True):
                if stride:
                    offset = offset + (part if stride == 1 else part * stride)
        return offset + self.offset if self.offset else offset

    def load(self, array: Array, place: "Place") -> Value:
        stride = self.stride(place.shape, place.axis) if place.lanes > 1 else 1
        if stride is not None:
            return array.load(self.locate(place.shape, place.position), place.lanes, stride)
        position = list(place.position)
        position[place.axis] = ramp(position[place.axis], place.lanes)
        return array.load(self.locate(place.shape, position))


@dataclass(frozen=True)
class Place:
    """`lanes` neighbours along one axis of a shape."""

    shape: Shape
    position: tuple[Index, ...]
    lanes: int
    axis: int = -1

    @property
    def flat(self) -> Index:
        return flat_index(self.shape, self.position)


def flat_index(shape: Sequence[int], position: Sequence[Index]) -> Index:
    return sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(position))


@dataclass(frozen=True)
class Transposing:
    shape: Shape
    order: tuple[int, ...]

    def apply(self, view: View) -> View | None:
        axes = view.axes(self.shape)
        if axes is None:
            return None
        return View.of((digit for axis in self.order for digit in axes[axis]), view.offset)


@dataclass(frozen=True)
class Broadcasting:
    shape: Shape
    result: Shape

    def apply(self, view: View) -> View | None:
        shape = (1,) * (len(self.result) - len(self.shape)) + self.shape
        axes = view.axes(shape)
        if axes is None:
            return None
        grown = [axis or [(extent, 0)] for axis, extent in zip(axes, self.result, strict=True)]
        return View.of((digit for axis in grown for digit in axis), view.offset)


@dataclass(frozen=True)
class Slicing:
    shape: Shape
    ranges: tuple[range, ...]

    def apply(self, view: View) -> View | None:
        axes = view.axes(self.shape)
        if axes is None:
            return None
        digits, offset = [], view.offset
        for axis, extent, taken in zip(axes, self.shape, self.ranges, strict=True):
            if taken == range(extent):
                digits += axis
            elif len(axis) == 1:
                offset += taken.start * axis[0][1]
                digits.append((len(taken), taken.step * axis[0][1]))
            else:
                return None
        return View.of(digits, offset)


Move = Transposing | Broadcasting | Slicing


def moved(elements: int, moves: Iterable[Move]) -> View | None:
    """The view of a whole tensor after these moves, if strides can describe it."""
    view: View | None = View.whole(elements)
    for move in moves:
        view = move.apply(view) if view is not None else None
    return view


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
