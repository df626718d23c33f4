"""Resize and Upsample. Where each output pixel reads from is worked out at import."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays, limits, resampling
from tvm_ext.frontend.from_onnx import integer_resizing
from tvm_ext.frontend.from_onnx.interpolation import cubic_pieces
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import (
    Tensor,
    emit,
    empty,
    where,
)
from tvm_ext.ir.sizes import FreeExtent, exact_quotient, is_free
from tvm_ext.support.errors import Error, Unsupported

_TIE = np.float32(1e-6)  # ONNX Runtime takes a coordinate this near to a half for one


def _rounded(at: np.ndarray, at_ties: np.ufunc) -> np.ndarray:
    fraction = at - np.floor(at)
    return np.where(abs(fraction - np.float32(0.5)) <= _TIE, at_ties(at), np.rint(at))


_ROUNDINGS = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": functools.partial(_rounded, at_ties=np.ceil),
    "round_prefer_floor": functools.partial(_rounded, at_ties=np.floor),
}
_MODE = "coordinate_transformation_mode"
_BY_SIZE = ("align_corners", "tf_crop_and_resize")  # where a pixel reads depends on the length
_LONG = 2**16


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: float
    region: tuple[float, float] = (0, 1)

    def sources(self, node: Node) -> np.ndarray:
        """In ONNX Runtime's precision and order of operations: the last bit can pick the pixel."""
        old, new, scale, start, end, one, half = np.array(
            [self.old, self.new, self.scale, *self.region, 1, 0.5], "float32"
        )
        at = arrays.arange(self.new).astype("float32")
        centres = (at + half) / scale
        if self.new > 1:
            aligned = at * (old - one) / (new - one)
            cropped = start * (old - one) + at * (end - start) * (old - one) / (new - one)
        else:
            aligned, cropped = at, at + half * (start + end) * (old - one)
        shift = old * half * (one - new / (scale * old))
        options = {
            "align_corners": aligned,
            "asymmetric": at / scale,
            "half_pixel": centres - half,
            "half_pixel_symmetric": shift + (at.astype("float64") + 0.5) / scale - 0.5,
            "pytorch_half_pixel": centres - half if self.new > 1 else at,
            "tf_crop_and_resize": cropped,
            "tf_half_pixel_for_nn": centres,
        }
        return node.choice(_MODE, options, "asymmetric").astype("float32")


@converts("Resize", "Upsample")
def resize(
    node: Node,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
) -> Tensor:
    if node.version < 11:
        roi, scales = None, roi
    if node.version == 1:
        scales = Tensor.of([1, 1, node["height_scale"], node["width_scale"]], "float32")
    axes = _axes(node, x, *(y if y and y.size else None for y in (roi, scales, sizes)))
    method = node.choice("mode", {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2})
    for number in [number for number in axes if is_free(x.shape[number])]:
        x = _repeated(node, x, number, axes.pop(number), method)
    shape = [axes[a].new if a in axes else n for a, n in enumerate(x.shape)]
    limits.check_shape(shape)
    if 0 in shape:
        return empty(shape, x.dtype)
    if method == 0 or not axes:
        result = resampling.nearest(x, {a: _nearest(node, axis) for a, axis in axes.items()})
    elif method == 1 and (mode := _relay_mode(node, x, axes)):
        result = resampling.bilinear(x, [axes[2].new, axes[3].new], "NCHW", mode)
    elif not x.is_float:
        result = _of_integers(node, x, axes, method)
    else:
        result = x
        for number, axis in axes.items():
            result = _blended(result, number, *_taps(node, axis, radius=method))
    if node.get(_MODE) == "tf_crop_and_resize":
        for number, axis in axes.items():
            at = axis.sources(node)
            inside = Tensor.of((at >= 0) & (at <= axis.old - 1)).along(number, x)
            result = where(inside, result, node["extrapolation_value"])
    return result


def _repeated(node: Node, x: Tensor, number: int, axis: _Axis, method: int) -> Tensor:
    """A free axis can only have each of its pixels repeated alike."""
    count, shape = axis.new // axis.old, x.shape
    is_whole = method == 0 and axis.scale == count and node.get(_MODE) not in _BY_SIZE
    if not (is_whole and np.array_equal(_nearest(node, axis), np.arange(axis.new) // count)):
        raise FreeExtent(shape[number])
    spread = arrays.unsqueeze(x, [number + 1])
    spread = arrays.broadcast(spread, (count, *shape[number + 1 :]))
    return spread.reshape(*shape[:number], shape[number] * count, *shape[number + 1 :])


def _stand_ins(x: Tensor, numbers: list[int], sizes: Tensor | None) -> tuple[list[int], list[int]]:
    """The old and the new extents, with a long axis in place of each free one."""
    olds, news = [x.shape[number] for number in numbers], sizes.ints() if sizes else []
    for at, (old, new) in enumerate(zip(olds, news, strict=False)):
        if is_free(old, new):
            if (count := exact_quotient(new, old)) is None or is_free(count):
                raise FreeExtent(old, new)
            news[at] = count * _LONG
    return [_LONG if is_free(old) else old for old in olds], news


def _of_integers(node: Node, x: Tensor, axes: dict[int, _Axis], method: int) -> Tensor:
    if method == 1 and not node.get("antialias") and np.dtype(x.dtype).itemsize <= 4:
        return integer_resizing.linear(x, {n: axis.sources(node) for n, axis in axes.items()})
    if x.dtype != "uint8" or not node.get("antialias"):
        raise Unsupported(f"this kind of interpolation is not supported on {x.dtype}")
    for number in sorted(axes, reverse=True):
        x = integer_resizing.filtered(x, number, *_taps(node, axes[number], radius=method))
    return x


def _axes(
    node: Node, x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None
) -> dict[int, _Axis]:
    """The axes that change."""
    numbers = [x.axis(axis) for axis in node.get("axes") or range(x.rank)]
    olds, news = _stand_ins(x, numbers, sizes)
    old = np.array(olds, "float32")
    cropping = roi is not None and node.get(_MODE) == "tf_crop_and_resize"
    regions = roi.value.reshape(2, -1).T.tolist() if roi and cropping else [(0, 1)] * len(old)
    if sizes is None:
        factors = np.array(scales.value if scales else node["scales"], "float32")
        new = np.floor(old * factors)
    else:
        new, factors = np.array(news), np.array(news, "float32") / old
        policies = {"stretch": None, "not_larger": min, "not_smaller": max}
        if pick := node.choice("keep_aspect_ratio_policy", policies, "stretch"):
            if is_free(*(extents := [x.shape[number] for number in numbers])):
                raise FreeExtent(*extents)
            factors = np.full(len(old), pick(factors))
            new = np.floor((old * factors).astype("float64") + 0.5)
    if not (new >= 0).all():
        raise Error(f"it cannot resize {x.shape} to {new.tolist()}")
    axes = {
        number: _Axis(before, int(after), float(factor), (start, end))
        for number, before, after, factor, (start, end) in zip(
            numbers, olds, new, factors, regions, strict=True
        )
    }
    # Like ONNX Runtime and PyTorch, copy where a scale is too near to 1 to change the size.
    same = {n for n, a in axes.items() if a.old == a.new and a.region == (0, 1)}
    same -= {n for n, a in axes.items() if is_free(x.shape[n]) and a.scale != 1}
    if len(same) < len(axes) and not node.get("antialias"):
        same = {n for n in same if axes[n].scale == 1}
    return {n: a for n, a in axes.items() if n not in same}


def _nearest(node: Node, axis: _Axis) -> np.ndarray:
    rounding = node.choice("nearest_mode", _ROUNDINGS, "floor" if axis.scale >= 1 else "ceil")
    return rounding(axis.sources(node)).clip(0, axis.old - 1)


def _relay_mode(node: Node, x: Tensor, axes: dict[int, _Axis]) -> str | None:
    """The mode in which Relay's bilinear resize does the same, if there is one."""
    mode = node.get(_MODE, "asymmetric").removeprefix("pytorch_")
    whole = all(
        a.new > 1 and math.isclose(a.old * a.scale, a.new, rel_tol=2**-22) for a in axes.values()
    )
    plain = x.rank == 4 and x.is_float and axes.keys() == {2, 3} and not node.get("antialias")
    known = mode in ("align_corners", "asymmetric", "half_pixel")
    return mode if whole and plain and known else None


def _taps(node: Node, axis: _Axis, *, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output pixel, the input pixels that it reads and their weights, in float32."""
    squeeze = 1 / (1 / np.float32(min(axis.scale, 1) if node.get("antialias") else 1))
    reach, at = math.ceil(radius / squeeze), axis.sources(node)[:, None]
    limits.check_shape([axis.new, 16 * reach], elements=limits.MADE_ELEMENTS)
    taps = np.floor(at) + np.arange(1 - reach, reach + 1, dtype="float32")
    distance = abs(taps - (at + 0.5) + 0.5) * squeeze if node.get("antialias") else abs(taps - at)
    weights = np.maximum(1 - distance, 0)
    if radius == 2:
        weights = np.select(
            [distance < 1, distance < 2], cubic_pieces(distance, node["cubic_coeff_a"])
        )
    if node.get("exclude_outside"):
        weights = weights * ((taps >= 0) & (taps < axis.old))
    total, pixels = weights.cumsum(1)[:, -1:], taps.clip(0, axis.old - 1)
    for tap in range(1, 2 * reach):  # a pixel at the edge gets one weight for all its repeats
        repeats = pixels[:, tap] == pixels[:, tap - 1]
        weights[repeats, tap] += weights[repeats, tap - 1]
        weights[repeats, tap - 1] = 0
    return pixels, np.nan_to_num(weights * (1 / total))


def _blended(x: Tensor, axis: int, taps: np.ndarray, weights: np.ndarray) -> Tensor:
    shaped = weights.reshape(*weights.shape, *[1] * (x.rank - 1 - axis))
    return emit(relay.sum, arrays.take(x, taps, axis) * shaped, axis + 1)
