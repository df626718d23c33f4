"""Convolutions, dense layers and pools, float and hybrid."""

import struct
from typing import Any

import numpy as np
import tflite
from tvm import relay

from tvm_ext.frontend import arrays, unfolding
from tvm_ext.frontend.convolutions import (
    convolve,
    convolve_transposed,
    sliding_attrs,
    stated_window,
    with_bias,
)
from tvm_ext.frontend.from_tflite import hybrid, scales
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import REAL, SELECTING, converts
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    emit,
    emit_typed,
)
from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.quantized_arrays import as_stored
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.support.errors import Error, Unsupported


def window_of(op: Operator, sizes: tuple[int, ...], kernel: tuple[int, ...]) -> Window:
    axes = "DHW"[-len(sizes) :]
    strides = [op.option(f"Stride{axis}") for axis in axes]
    dilations = [op.option(f"Dilation{axis}Factor", 1) for axis in axes]
    window = stated_window(sizes, kernel, strides, dilations, [0, 0] * len(axes))
    return Window(map(Axis.same, window)) if op.option("Padding") == tflite.Padding.SAME else window


def convolution_operands(op: Operator, x: Tensor, weight: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """The weight and the attributes as Relay's convolutions take them."""
    window = window_of(op, x.shape[1:-1], weight.shape[1:-1])
    attrs = {**sliding_attrs(window, "kernel_size"), "data_layout": "NHWC"}
    depth = x.shape[3]
    if op.name == "CONV_2D":
        channels, groups = weight.shape[0], depth // weight.shape[3]
        fits = groups * weight.shape[3] == depth and channels % groups == 0
        weight, layout = weight.transpose(1, 2, 3, 0), "HWIO"
    else:
        channels, groups = weight.shape[3], depth
        fits = weight.shape[0] == 1 and channels % depth == 0
        weight = weight.reshape(*weight.shape[1:3], depth, -1) if fits else weight
        layout = "HWOI" if depth > 1 else "HWIO"
    if not fits:
        raise Error(f"weights of shape {op.operand(1).shape} do not fit the input {x.shape}")
    if groups == depth > 1 and layout == "HWIO":
        weight, layout = weight.reshape(*weight.shape[:2], depth, -1), "HWOI"
    return weight, {**attrs, "channels": channels, "groups": groups, "kernel_layout": layout}


@converts(REAL, "CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(op: Operator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if hybrid.is_hybrid(op):
        per_channel = op.name != "CONV_2D" or np.ptp(op.operand(1).scale) > 0
        x = hybrid.snapped(x, symmetric=not per_channel)
    if unfolding.is_unfolded(window := window_of(op, x.shape[1:-1], weight.shape[1:-1])):
        weight = weight.transpose(0, 3, 1, 2) if op.name == "CONV_2D" else weight.moveaxis(3, 0)
        y = convolve(x.moveaxis(3, 1), weight, window, x.shape[3] // weight.shape[1])
        return scales.fused(op, with_bias(y.moveaxis(1, 3), bias, 3))
    weight, attrs = convolution_operands(op, x, weight)
    result = TensorType((x.shape[0], *(a.outputs for a in window), attrs["channels"]), x.dtype)
    y = emit_typed(result, relay.nn.conv2d, x, as_stored(weight, x), **attrs)
    return scales.fused(op, with_bias(y, bias, 3))


@converts(REAL, "CONV_3D")
def convolution_3d(op: Operator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window = window_of(op, x.shape[1:-1], weight.shape[:3])
    y = convolve(x.moveaxis(4, 1), weight.transpose(4, 3, 0, 1, 2), window, 1).moveaxis(1, 4)
    return scales.fused(op, with_bias(y, bias, 4))


@converts(REAL, "CONV_3D_TRANSPOSE")
def transpose_convolution_3d(
    op: Operator, shape: Tensor, weight: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    forward = window_of(op, tuple(shape.ints()[1:-1]), weight.shape[:3])
    y = convolve_transposed(x.moveaxis(4, 1), weight.transpose(4, 3, 0, 1, 2), forward)
    return scales.fused(op, with_bias(y.moveaxis(1, 4), bias, 4))


@converts(REAL, "FULLY_CONNECTED")
def fully_connected(op: Operator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = hybrid.snapped_rows(op, rows_of(op, x, weight))
    return unflattened(op, x, scales.fused(op, with_bias(arrays.dense(rows, weight), bias)))


def rows_of(op: Operator, x: Tensor, weight: Tensor) -> Tensor:
    if op.option("WeightsFormat"):
        raise Unsupported("shuffled weights are not supported")
    _, depth = weight.shape
    return x.reshape(-1, depth)


def unflattened(op: Operator, x: Tensor, rows: Tensor) -> Tensor:
    return rows.reshape(*x.shape[:-1], rows.shape[1]) if op.option("KeepNumDims") else rows


@converts(REAL, "BATCH_MATMUL")
def batch_matmul(op: Operator, a: Tensor, b: Tensor) -> Tensor:
    a, b = matrices(op, a, b)
    return arrays.matmul(hybrid.snapped_rows(op, a), b)


def matrices(op: Operator, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return (
        a.moveaxis(-1, -2) if op.option("AdjX") else a,
        b.moveaxis(-1, -2) if op.option("AdjY") else b,
    )


@converts(REAL, "TRANSPOSE_CONV")
def transpose_convolution(
    op: Operator, shape: Tensor, weight: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    _, height, width, _ = shape.ints()
    forward = window_of(op, (height, width), weight.shape[1:-1])
    x = hybrid.snapped(x, symmetric=False) if hybrid.is_hybrid(op) else x
    return scales.fused(op, _transposed(x, weight, bias, forward))


@converts(REAL, "Convolution2DTransposeBias (custom)")
def mediapipe_transpose_convolution(
    op: Operator, x: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    padding, stride_w, stride_h = struct.unpack_from("<3i", op.custom_options)
    image, kernel = np.array(x.shape[1:3]), np.array(weight.shape[1:3])
    strides = np.array([stride_h, stride_w])
    same = padding == 1  # this enumeration starts with "unknown"
    cut = np.maximum(kernel - (image - 1) % strides - 1, 0) if same else 0 * image
    size = strides * (image - 1) + kernel - cut
    fields = size, kernel, strides, np.ones(2, int), np.append(cut // 2, cut - cut // 2)
    return _transposed(x, weight, bias, stated_window(*(field.tolist() for field in fields)))


def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None, forward: Window) -> Tensor:
    result = convolve_transposed(x.transpose(0, 3, 1, 2), weight.transpose(3, 0, 1, 2), forward)
    return with_bias(result.transpose(0, 2, 3, 1), bias, 3)


def _pool_window(op: Operator, x: Tensor) -> Window:
    return window_of(op, x.shape[1:-1], (op.option("FilterHeight"), op.option("FilterWidth")))


def pool_attrs(op: Operator, x: Tensor) -> dict[str, Any]:
    return {**sliding_attrs(_pool_window(op, x), "pool_size"), "layout": "NHWC"}


def _pooled(kind: str, op: Operator, x: Tensor) -> Tensor:
    if unfolding.is_unfolded(window := _pool_window(op, x)):
        return unfolding.pool(kind, x, window)
    return emit(getattr(relay.nn, f"{kind}_pool2d"), x, **pool_attrs(op, x))


@converts(SELECTING, "MAX_POOL_2D")
def max_pool(op: Operator, x: Tensor) -> Tensor:
    return scales.fused(op, _pooled("max", op, x))


@converts(REAL, "AVERAGE_POOL_2D", "L2_POOL_2D")
def average_pool(op: Operator, x: Tensor) -> Tensor:
    squared = op.name == "L2_POOL_2D"
    mean = _pooled("avg", op, x * x if squared else x)
    return scales.fused(op, elementwise("sqrt", mean) if squared else mean)
