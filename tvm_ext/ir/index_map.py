"""Where the elements of a reshaped, transposed, sliced or broadcast tensor lie in its source."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Digit = tuple[int, int]  # extent, stride
Shape = tuple[int, ...]


@dataclass(frozen=True)
class View:
    """Maps a flat index to an element of the source. It has no shape, so reshapes are free."""

    digits: tuple[Digit, ...]  # of the flat index, outermost first, merged where possible
    offset: int = 0

    @staticmethod
    def of(digits: Iterable[Digit], offset: int = 0) -> View:
        merged: list[Digit] = []
        for extent, stride in digits:
            if merged and merged[-1][1] == extent * stride:
                merged[-1] = (merged[-1][0] * extent, stride)
            elif extent != 1:
                merged.append((extent, stride))
        return View(tuple(merged), offset)

    @staticmethod
    def whole(elements: int) -> View:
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
            while size != 1:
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


@dataclass(frozen=True)
class Transposing:
    shape: Shape
    order: tuple[int, ...]

    def apply(self, axes: list[list[Digit]], offset: int) -> View | None:
        return View.of((digit for axis in self.order for digit in axes[axis]), offset)


@dataclass(frozen=True)
class Broadcasting:
    shape: Shape
    result: Shape

    def apply(self, axes: list[list[Digit]], offset: int) -> View | None:
        aligned: list[list[Digit]] = [[] for _ in self.result[len(axes) :]] + axes
        grown = [axis or [(extent, 0)] for axis, extent in zip(aligned, self.result, strict=True)]
        return View.of((digit for axis in grown for digit in axis), offset)


@dataclass(frozen=True)
class Run:
    """A range whose start and count may be free."""

    start: int
    count: int
    step: int = 1


@dataclass(frozen=True)
class Slicing:
    shape: Shape
    ranges: tuple[range | Run, ...]

    def apply(self, axes: list[list[Digit]], offset: int) -> View | None:
        digits = []
        for axis, extent, taken in zip(axes, self.shape, self.ranges, strict=True):
            if isinstance(taken, range):
                taken = Run(taken.start, len(taken), taken.step if len(taken) > 1 else 1)
            if taken == Run(0, extent):
                digits += axis
            elif len(axis) == 1:
                offset += taken.start * axis[0][1]
                digits.append((taken.count, taken.step * axis[0][1]))
            else:
                return None
        return View.of(digits, offset)


Move = Transposing | Broadcasting | Slicing  # each sees its source as a tensor of `shape`
Moves = tuple[Move, ...]


def moved(elements: int, moves: Iterable[Move]) -> View | None:
    """The view of a whole tensor after these moves, if strides can describe it."""
    view = View.whole(elements)
    for move in moves:
        axes = view.axes(move.shape)
        if axes is None or (result := move.apply(axes, view.offset)) is None:
            return None
        view = result
    return view


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes this one."""
    return tuple(map(order.index, range(len(order))))
