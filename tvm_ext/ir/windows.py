"""The geometry of a window that slides over an image, as plain data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tvm_ext.ir.sizes import greatest


@dataclass(frozen=True)
class Axis:
    """`outputs` positions of a window along one axis, which has `size` inputs."""

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0  # as stated: the last window may end before it or, with `ceil_mode`, past it

    def span(self, outputs: int = 1) -> int:
        """The inputs under this many neighbouring outputs."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def source(self, output: Any, tap: Any = 0) -> Any:
        """The input under a tap. The arguments may be numbers or expressions."""
        return output * self.stride + tap * self.dilation - self.before

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input; negative if it leaves some unread."""
        return self.span(self.outputs) - self.before - self.size

    @property
    def is_padded(self) -> bool:
        return self.before != 0 or self.span(self.outputs) > self.size

    @property
    def is_pointwise(self) -> bool:
        return self.taps == self.stride == 1 and not self.is_padded and self.size == self.outputs

    def padded(self, before: int, after: int) -> Axis:
        """With this padding, and as many outputs as then fit."""
        outputs = (before + self.size + after - self.span()) // self.stride + 1
        return replace(self, outputs=outputs, before=before, after=after)

    def same(self, *, odd_pad_first: bool = False) -> Axis:
        """Padded so that the outputs are the inputs over the stride, rounded up."""
        outputs = (self.size + self.stride - 1) // self.stride
        total = greatest(self.span(outputs) - self.size, 0)
        before = (total + odd_pad_first) // 2
        return replace(self, outputs=outputs, before=before, after=total - before)

    def staged(self, outputs: int) -> Axis:
        """The same window on a copy that holds the padding, for this many outputs."""
        return replace(self, size=self.span(outputs), outputs=outputs, before=0, after=0)


class Window(tuple[Axis, ...]):
    """An `Axis` for each spatial axis: depth, rows and columns, as far as they exist."""

    @staticmethod
    def over(
        sizes: Sequence[int],
        taps: Sequence[int],
        strides: Sequence[int] = (1,),
        dilations: Sequence[int] = (1,),
        padding: Sequence[int] = (0,),
    ) -> Window:
        """From attributes as Relay writes them, where one number may stand for all axes."""
        rank = len(sizes)
        fields = (_repeated(field, rank) for field in (taps, strides, dilations))
        return Window(
            Axis(size, 0, *steps).padded(*sides)
            for size, *steps, sides in zip(sizes, *fields, sides_of(padding, rank), strict=True)
        )

    @property
    def rows(self) -> Axis:
        return self[-2]

    @property
    def columns(self) -> Axis:
        return self[-1]

    @cached_property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self)

    @cached_property
    def pixels(self) -> int:
        return math.prod(axis.outputs for axis in self)

    @property
    def is_pointwise(self) -> bool:
        return all(axis.is_pointwise for axis in self)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(axis.taps for axis in self)

    @property
    def padding(self) -> tuple[int, ...]:
        """In Relay's order: before each axis, then after each."""
        return (*(axis.before for axis in self), *(axis.after for axis in self))

    def attrs(self, kernel_key: str) -> dict[str, tuple[int, ...]]:
        """For Relay's constructors, which call the kernel "kernel_size" or "pool_size"."""
        return {
            kernel_key: self.kernel,
            "strides": tuple(axis.stride for axis in self),
            "dilation": tuple(axis.dilation for axis in self),
            "padding": self.padding,
        }

    def as_2d(self) -> Window:
        """A 1-D window as one of height 1, for which there are fast kernels."""
        return Window((Axis(1, 1), *self)) if len(self) == 1 else self


def sides_of(padding: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """(before, after) for each axis, from one number for all, one an axis, or one a side."""
    sides = _repeated(padding, 2 * rank)
    return list(zip(sides[:rank], sides[rank:], strict=True))


def _repeated(values: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(values) * (count // len(values))
