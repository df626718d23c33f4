"""Reading an image at coordinates that the data set, and making such coordinates."""

import math

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.convolutions import convolve, with_bias
from tvm_ext.frontend.from_onnx.converters.convolution import tap_coordinates, window_of
from tvm_ext.frontend.from_onnx.interpolation import (
    Taps,
    as_index,
    interpolated,
    taps_around,
    unfused,
)
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, round_half_even
from tvm_ext.ir.windows import Window
from tvm_ext.support.errors import Error, Unsupported

_RADII = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}


@converts("GridSample", "com.microsoft.GridSample")
def grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    if not x.is_float:
        raise Unsupported("sampling integers is not supported")
    if grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.rank - 2):
        raise Error(f"a grid of shape {grid.shape} does not fit a tensor of shape {x.shape}")
    points = grid.astype(x.dtype).reshape(x.shape[0], -1, x.rank - 2)
    pairs = zip(arrays.unstack(points, 2)[::-1], x.shape[2:], strict=True)
    y = interpolated(x, [_grid_taps(node, *pair) for pair in pairs])
    return y.reshape(*x.shape[:2], *grid.shape[1:-1])


def _grid_taps(node: Node, relative: Tensor, size: int) -> Taps:
    aligned, radius = bool(node.get("align_corners")), node.choice("mode", _RADII, "linear")
    if aligned:
        at = unfused(unfused(relative + 1) * ((size - 1) / 2))
    else:
        at = (unfused(unfused(relative + 1) * size) - 1) * 0.5
    if radius:
        taps = taps_around(at, radius)
    else:
        taps = Taps(arrays.unsqueeze(as_index(round_half_even(at)), [0]), at.like([[[1]]]))
    paddings = {
        "zeros": lambda: taps.pixels,
        "border": lambda: taps.pixels.clip(0, size - 1),
        "reflection": lambda: _reflected(taps.pixels, size, aligned=aligned),
    }
    return Taps(node.choice("padding_mode", paddings, "zeros")(), taps.weights)


def _reflected(pixels: Tensor, size: int, *, aligned: bool) -> Tensor:
    """The mirrors stand on the outer pixels if the corners are aligned, and else beside them."""
    period = max(2 * (size - aligned), 1)
    phase = arrays.floor_mod(pixels, pixels.like(period))
    return elementwise("minimum", phase, (period - (not aligned)) - phase)


@converts("AffineGrid")
def affine_grid(node: Node, theta: Tensor, size: Tensor) -> Tensor:
    """The standard's definition fails on a batch of one."""
    batch, _, *sizes = size.ints()
    limits.check_shape([*sizes, len(sizes) + 1], elements=limits.MADE_ELEMENTS)
    ends = [1 if node["align_corners"] else 1 - 1 / count for count in sizes]
    axes = [np.linspace(-end, end, count) for end, count in zip(ends, sizes, strict=True)]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(sizes)])
    terms = arrays.unsqueeze(theta, [1]) * points.reshape(len(points), -1).T[:, None]
    return emit(relay.sum, terms, 3).reshape(batch, *sizes, len(sizes))


@converts("DeformConv")
def deform_conv(
    node: Node,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Each tap's samples become channels, and a pointwise convolution weighs them."""
    window, (batch, channels, *sizes) = window_of(node, x, weight.shape[2:]), x.shape
    images = batch * node["offset_group"]
    moves = offsets.reshape(images, window.taps, len(window), window.pixels)
    pairs = zip(arrays.unstack(moves, 2), tap_coordinates(window), strict=True)
    axes = [taps_around(move + start, 1) for move, start in pairs]
    samples = interpolated(x.reshape(images, -1, *sizes), axes)
    if mask:
        samples *= mask.reshape(images, 1, window.taps, window.pixels)
    outputs = [axis.outputs for axis in window]
    plane = outputs[0], math.prod(outputs[1:])
    columns = samples.reshape(batch, channels * window.taps, *plane)
    weight = weight.reshape(weight.shape[0], -1, 1, 1)
    y = with_bias(convolve(columns, weight, Window.over(plane, [1]), node["group"]), bias)
    return y.reshape(batch, -1, *outputs)
