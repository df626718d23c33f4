"""Resizing images."""

from collections.abc import Mapping, Sequence

import numpy as np
from tvm import relay

from tvm_ext.frontend.arrays import arange, take
from tvm_ext.ir.builder import (
    Tensor,
    emit,
)

_LAYOUTS: dict[tuple[int, ...], str] = {(1, 2): "NHWC", (2, 3): "NCHW"}  # by the image's axes


def nearest(x: Tensor, sources: Mapping[int, np.ndarray]) -> Tensor:
    """`take` along several axes; as an image resize where that repeats each pixel alike."""
    moved = {a: s for a, s in sources.items() if not np.array_equal(s, arange(x.shape[a]))}
    layout = _LAYOUTS.get(tuple(sorted(moved))) if x.rank == 4 else None
    if layout and all(
        np.array_equal(source, arange(x.shape[axis]).repeat(len(source) // x.shape[axis]))
        for axis, source in moved.items()
    ):
        return emit(
            relay.image.resize2d,
            x,
            [len(moved[axis]) for axis in sorted(moved)],
            layout=layout,
            method="nearest_neighbor",
            coordinate_transformation_mode="asymmetric",
            rounding_method="floor",
        )
    for axis, source in moved.items():
        x = take(x, source, axis)
    return x


def bilinear(x: Tensor, size: Sequence[int], layout: str, mode: str) -> Tensor:
    # With aligned corners TVM divides by the size less one. The first of two pixels is the same.
    wide = [max(count, 2) if mode == "align_corners" else count for count in size]
    result = emit(relay.image.resize2d, x, wide, layout=layout, coordinate_transformation_mode=mode)
    return result.sliced({layout.index(a): slice(n) for a, n in zip("HW", size, strict=True)})
