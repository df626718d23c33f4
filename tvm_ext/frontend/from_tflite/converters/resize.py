"""Resizing images. Positions are computed in LiteRT's own precision."""

import numpy as np

from tvm_ext.frontend import arrays, resampling
from tvm_ext.frontend.from_tflite import scales
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import SELECTING, converts
from tvm_ext.ir.builder import Tensor
from tvm_ext.quantized.integers import rounding_shift
from tvm_ext.support.errors import Error
from tvm_ext.support.fixed_point import round_half_away

# The reference kernel's step between pixels has 10 fraction bits. Over this many pixels its error
# can add up to 1/32 of one.
_SHORT_AXIS = 64


@converts(SELECTING, "RESIZE_NEAREST_NEIGHBOR")
def nearest(op: Operator, x: Tensor, size: Tensor) -> Tensor:
    sources = {}
    for axis, count in _counts(size).items():
        at = _pixels(op, count) * _step(op, x.shape[axis], count)
        rounded = round_half_away(at) if op.option("AlignCorners") else at // 1
        sources[axis] = np.minimum(rounded, x.shape[axis] - 1)
    return resampling.nearest(x, sources)


@converts(SELECTING, "RESIZE_BILINEAR")
def bilinear(op: Operator, x: Tensor, size: Tensor) -> Tensor:
    counts = _counts(size)
    if x.dtype == "uint8":
        return _in_floats(op, x, counts)
    if x.is_float:
        mode = "half_pixel" if op.option("HalfPixelCenters") else "asymmetric"
        mode = "align_corners" if op.option("AlignCorners") else mode
        return resampling.bilinear(x, size.ints(), "NHWC", mode)
    ratios = [_ratio(op, x.shape[axis], count) for axis, count in counts.items()]
    drifts = any(count > _SHORT_AXIS and extent * 1024 % count for extent, count in ratios)
    return (_as_xnnpack if drifts and x.dtype == "int8" else _as_reference)(op, x, counts)


def _as_reference(op: Operator, x: Tensor, counts: dict[int, int]) -> Tensor:
    y = x
    for axis, count in counts.items():
        extent, parts = _ratio(op, x.shape[axis], count)
        step = (1024 * extent + parts // 2) // parts
        at = arrays.arange(count) * step + (step // 2 - 512) * op.option("HalfPixelCenters")
        y = _blended(y, axis, at, 10, "int64" if x.dtype == "int16" else "int32")
    return rounding_shift(y, 20).astype(x.dtype)


def _as_xnnpack(op: Operator, x: Tensor, counts: dict[int, int]) -> Tensor:
    y = x
    for axis, count in counts.items():
        step = _step(op, x.shape[axis], count)
        start = (step / 2 - 0.5) * op.option("HalfPixelCenters")
        at = arrays.arange(count).astype("float32") * step + start
        y = _blended(y, axis, np.rint(at * 2048).astype("int64"), 11, "int32")
    return ((y + 2**21) >> 22).astype(x.dtype)


def _blended(x: Tensor, axis: int, at: np.ndarray, bits: int, dtype: str) -> Tensor:
    """The values at these positions. Both have `bits` more fraction bits than pixels have."""
    last = x.shape[axis] - 1
    index, weight = np.divmod(at.clip(0, last << bits), 1 << bits)
    low, high = (arrays.take(x, i, axis).astype(dtype) for i in (index, (index + 1).clip(0, last)))
    return low * 2**bits + (high - low) * low.like(weight).along(axis, low)


def _in_floats(op: Operator, x: Tensor, counts: dict[int, int]) -> Tensor:
    """With each rounding of float32 where LiteRT has it, since many results lie on a half."""
    sides = {}
    for axis, count in counts.items():
        at = _pixels(op, count) * _step(op, x.shape[axis], count)
        at -= 0.5 * op.option("HalfPixelCenters")
        low, high = (edge(at).clip(0, x.shape[axis] - 1) for edge in (np.floor, np.ceil))
        sides[axis] = (low, 1 - (at - low)), (high, at - low)
    total = None
    for columns, across in sides[2]:
        for rows, down in sides[1]:
            term = arrays.take(arrays.take(x, rows, 1), columns, 2).astype("float32")
            for axis, weight in ((1, down), (2, across)):
                term = scales.unfused(term * Tensor.of(weight).along(axis, x))
            total = term if total is None else scales.unfused(total + term)
    assert total is not None
    return (total + 0.5).astype(x.dtype)


def _counts(size: Tensor) -> dict[int, int]:
    if min(size.ints()) < 1:
        raise Error(f"it cannot resize to {size.ints()}")
    return dict(zip((1, 2), size.ints(), strict=True))


def _ratio(op: Operator, extent: int, count: int) -> tuple[int, int]:
    shorter = int(op.option("AlignCorners") and count > 1)
    return extent - shorter, count - shorter


def _step(op: Operator, extent: int, count: int) -> np.float32:
    return np.divide(*np.array(_ratio(op, extent, count), "float32"))


def _pixels(op: Operator, count: int) -> np.ndarray:
    return (arrays.arange(count) + 0.5 * op.option("HalfPixelCenters")).astype("float32")
