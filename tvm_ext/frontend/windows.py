"""The geometry of convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm_ext.frontend import limits
from tvm_ext.support.errors import Error


@dataclass(frozen=True)
class Window:
    """A window that slides over the spatial axes of `image`. Every field has one entry an axis."""

    image: Sequence[int]
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]

    def __post_init__(self) -> None:
        if len({len(field) for field in vars(self).values()}) != 1:
            raise Error("its kernel, strides, dilations and pads differ in their number of axes")
        if min(*self.kernel, *self.strides, *self.dilations) < 1:
            raise Error("its kernel, strides and dilations must be positive")
        for field in (self.reach, self.strides, self.padded):
            limits.check_shape(field)

    @property
    def reach(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def padded(self) -> list[int]:
        return [sum(parts) for parts in zip(self.image, self.before, self.after, strict=True)]

    @property
    def _sliding_attrs(self) -> dict[str, Sequence[int]]:
        if min(*self.before, *self.after) < 0:
            raise Error("its pads must not be negative")
        if any(reach > extent for reach, extent in zip(self.reach, self.padded, strict=True)):
            raise Error(f"its window {self.reach} is larger than its padded input {self.padded}")
        padding = [*self.before, *self.after]
        return {"strides": self.strides, "dilation": self.dilations, "padding": padding}

    @property
    def convolution_attrs(self) -> dict[str, Sequence[int]]:
        return {"kernel_size": self.kernel, **self._sliding_attrs}

    @property
    def pool_attrs(self) -> dict[str, Sequence[int]]:
        return {"pool_size": self.kernel, **self._sliding_attrs}

    def as_2d(self) -> "Window":
        """A 1-D window as a 2-D one of height 1, for which there are fast kernels."""
        units = (1, 1, 1, 1, 0, 0)
        return Window(*([unit, *f] for unit, f in zip(units, vars(self).values(), strict=True)))

    def same(self, *, odd_pad_first: bool = False) -> "Window":
        """Padded so that the output is the input over the stride, rounded up."""
        totals = [
            max((-(-extent // stride) - 1) * stride + reach - extent, 0)
            for extent, stride, reach in zip(self.image, self.strides, self.reach, strict=True)
        ]
        before = [(total + odd_pad_first) // 2 for total in totals]
        after = [total - first for total, first in zip(totals, before, strict=True)]
        return replace(self, before=before, after=after)

    def ceiled(self) -> "Window":
        """Padded further, for a last partial window unless that would start in the padding."""
        after = list(self.after)
        for axis, stride in enumerate(self.strides):
            start = -(-(self.padded[axis] - self.reach[axis]) // stride) * stride
            if start >= self.image[axis] + self.before[axis]:
                start -= stride
            after[axis] = max(start + self.reach[axis] - self.image[axis] - self.before[axis], 0)
        return replace(self, after=after)
