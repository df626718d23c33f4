"""Convolutions, and the windows that they share with pools."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.convolutions import (
    convolve,
    convolve_transposed,
    stated_window,
    with_bias,
)
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir import assumptions
from tvm_ext.ir.builder import (
    Tensor,
    emit,
)
from tvm_ext.ir.windows import Window
from tvm_ext.support.errors import Error, Unsupported

_HAS_PADS = {"": True, "NOTSET": True, "VALID": False, "SAME_UPPER": False, "SAME_LOWER": False}


def _plain_window(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> Window:
    rank = len(sizes)
    if not rank:
        raise Error("its input has no spatial axis")
    pads = (node.choice("auto_pad", _HAS_PADS, "") and node.get("pads")) or [0] * 2 * rank
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    return stated_window(sizes, kernel, strides, dilations, pads)


def window_of(node: Node, x: Tensor, kernel: Sequence[int]) -> Window:
    window = _plain_window(node, x.shape[2:], kernel)
    if node.get("auto_pad", "").startswith("SAME"):
        return Window(axis.same(odd_pad_first=node["auto_pad"] == "SAME_LOWER") for axis in window)
    return window


def tap_coordinates(window: Window) -> list[np.ndarray]:
    """For each axis, where each tap reads for each output, as (tap, output)."""
    limits.check_shape([len(window), window.taps, window.pixels], elements=limits.MADE_ELEMENTS)
    taps = np.indices(window.kernel).reshape(len(window), -1, 1)
    outputs = np.indices([axis.outputs for axis in window]).reshape(len(window), 1, -1)
    return [axis.source(*at) for axis, *at in zip(window, outputs, taps, strict=True)]


def tap_positions(window: Window) -> np.ndarray:
    """The same in the flattened image. The padding lies one past its end."""
    coordinates, sizes = tap_coordinates(window), [axis.size for axis in window]
    inside = [(at >= 0) & (at < size) for at, size in zip(coordinates, sizes, strict=True)]
    positions = np.ravel_multi_index(coordinates, sizes, "clip")
    return np.where(np.all(inside, 0), positions, math.prod(sizes)).astype("int32")


@converts("Conv")
def conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window = window_of(node, x, weight.shape[2:])
    return with_bias(_convolved(x, weight, window, node["group"]), bias)


def _convolved(x: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    """Past three axes, the first joins the batch, and each of its taps is a convolution."""
    if len(window) <= 3:
        return convolve(x, weight, window, groups)
    first, rest = window[0], Window(window[1:])
    padded = arrays.pad(x, [(0, 0), (0, 0), (first.before, first.after), *[(0, 0)] * len(rest)])
    parts = []
    for tap, kernel in enumerate(arrays.unstack(weight, 2)):
        rows = arrays.arange(first.outputs) * first.stride + tap * first.dilation
        batch = arrays.take(padded, rows, 2).moveaxis(2, 1).reshape(-1, x.shape[1], *x.shape[3:])
        parts.append(_convolved(batch, kernel, rest, groups))
    total = sum(parts[1:], parts[0])
    return total.reshape(x.shape[0], first.outputs, *total.shape[1:]).moveaxis(1, 2)


@converts("ConvTranspose")
def conv_transpose(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.rank > 5:
        raise Unsupported(f"{x.rank - 2} spatial axes are not supported")
    window, forward = _plain_window(node, x.shape[2:], weight.shape[2:]), []
    extras = node.get("output_padding") or [0] * len(window)
    stated = node.get("output_shape", [None] * len(window))[-len(window) :]
    for axis, extra, size in zip(window, extras, stated, strict=True):
        whole = axis.span(axis.size) + extra
        if size is None and node["auto_pad"].startswith("SAME"):
            size = assumptions.least(axis.size * axis.stride, whole)
        if size is None:
            forward.append(replace(axis, size=whole - axis.before - axis.after))
        elif size < axis.span(axis.size + 1):  # what lies past the whole is at the end, and zero
            before = max(whole - size + (node["auto_pad"] != "SAME_UPPER"), 0) // 2
            forward.append(replace(axis, size=size, before=before))
        else:
            raise Error(
                f"its output_shape {stated} is a stride or more past what its input reaches"
            )
    return with_bias(convolve_transposed(x, weight, Window(forward), node["group"]), bias)


@converts("Col2Im")
def columns_to_image(node: Node, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    sizes, (batch, rows, _) = image.ints(), x.shape
    window = _plain_window(node, sizes, block.ints())
    positions, pixels = tap_positions(window), math.prod(sizes)
    updates = x.reshape(batch * rows // window.taps, positions.size).transpose(1, 0)
    zeros = arrays.broadcast(x.like(0), (pixels + 1, updates.shape[1]))
    sums = emit(relay.scatter_nd, zeros, Tensor.of(positions.reshape(1, -1)), updates, "add")
    return sums.sliced({0: slice(pixels)}).transpose(1, 0).reshape(batch, -1, *sizes)
