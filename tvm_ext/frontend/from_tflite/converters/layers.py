"""Convolutions, dense layers, pools and resizing: float, hybrid and 8-bit."""

import struct
from typing import Any

import numpy as np
import tflite
from tvm import relay

from tvm_ext.frontend import arrays, resampling
from tvm_ext.frontend.convolutions import (
    convolve_transposed,
    sliding_attrs,
    stated_window,
    with_bias,
)
from tvm_ext.frontend.from_tflite import hybrid, scales
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import QUANTIZED, REAL, SELECTING, converts
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    emit,
)
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.support.errors import Error, Unsupported
from tvm_ext.support.fixed_point import round_half_away


def _window(op: Operator, sizes: tuple[int, ...], kernel: tuple[int, ...]) -> Window:
    strides = op.option("StrideH"), op.option("StrideW")
    dilations = op.option("DilationHFactor", 1), op.option("DilationWFactor", 1)
    window = stated_window(sizes, kernel, strides, dilations, (0, 0, 0, 0))
    return Window(map(Axis.same, window)) if op.option("Padding") == tflite.Padding.SAME else window


def _convolution(op: Operator, x: Tensor, weight: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """The weight and the attributes as Relay's convolutions take them."""
    window = _window(op, x.shape[1:-1], weight.shape[1:-1])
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
    weight, attrs = _convolution(op, x, weight)
    return scales.fused(op, with_bias(emit(relay.nn.conv2d, x, weight, **attrs), bias, 3))


@converts(REAL, "FULLY_CONNECTED")
def fully_connected(op: Operator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = hybrid.snapped_rows(op, _rows(op, x, weight))
    return _unflattened(op, x, scales.fused(op, with_bias(arrays.dense(rows, weight), bias)))


def _rows(op: Operator, x: Tensor, weight: Tensor) -> Tensor:
    if op.option("WeightsFormat"):
        raise Unsupported("shuffled weights are not supported")
    _, depth = weight.shape
    return x.reshape(-1, depth)


def _unflattened(op: Operator, x: Tensor, rows: Tensor) -> Tensor:
    return rows.reshape(*x.shape[:-1], rows.shape[1]) if op.option("KeepNumDims") else rows


@converts(QUANTIZED, "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
def quantized_layer(
    op: Operator, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    source, filters, result = op.operand(0), op.operand(1), op.outputs[0]
    if not scales.is_8_bit(source, filters, result) or filters.zero_point.ndim:
        return None
    channel_axis = 3 if op.name == "DEPTHWISE_CONV_2D" else 0
    if filters.scale.ndim and filters.quantization and filters.quantization.axis != channel_axis:
        raise Unsupported("scales along another axis than the output channels are not supported")
    parameters = [
        Tensor.of(part)
        for part in (source.zero_point, filters.zero_point, source.scale, filters.scale)
    ]
    if dense := op.name == "FULLY_CONNECTED":
        sums = emit(relay.qnn.dense, _rows(op, x, weight), weight, *parameters, weight.shape[0])
    else:
        weight, attrs = _convolution(op, x, weight)
        sums = emit(relay.qnn.conv2d, x, weight, *parameters, **attrs)
    sums = with_bias(sums, bias, sums.rank - 1)
    y = scales.fused(op, scales.requantize(sums, source.scale * filters.scale, 0, result))
    return _unflattened(op, x, y) if dense else y


@converts(REAL, "BATCH_MATMUL")
def batch_matmul(op: Operator, a: Tensor, b: Tensor) -> Tensor:
    a = hybrid.snapped_rows(op, a.moveaxis(-1, -2) if op.option("AdjX") else a)
    return arrays.matmul(a, b.moveaxis(-1, -2) if op.option("AdjY") else b)


@converts(REAL, "TRANSPOSE_CONV")
def transpose_convolution(
    op: Operator, shape: Tensor, weight: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    _, height, width, _ = shape.ints()
    forward = _window(op, (height, width), weight.shape[1:-1])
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


def _pool_attrs(op: Operator, x: Tensor) -> dict[str, Any]:
    kernel = op.option("FilterHeight"), op.option("FilterWidth")
    return {**sliding_attrs(_window(op, x.shape[1:-1], kernel), "pool_size"), "layout": "NHWC"}


@converts(SELECTING, "MAX_POOL_2D")
def max_pool(op: Operator, x: Tensor) -> Tensor:
    return scales.fused(op, emit(relay.nn.max_pool2d, x, **_pool_attrs(op, x)))


@converts(REAL, "AVERAGE_POOL_2D", "L2_POOL_2D")
def average_pool(op: Operator, x: Tensor) -> Tensor:
    squared = op.name == "L2_POOL_2D"
    mean = emit(relay.nn.avg_pool2d, x * x if squared else x, **_pool_attrs(op, x))
    return scales.fused(op, elementwise("sqrt", mean) if squared else mean)


@converts(QUANTIZED, "AVERAGE_POOL_2D")
def quantized_average_pool(op: Operator, x: Tensor) -> Tensor | None:
    if not scales.is_8_bit(*op.inputs, *op.outputs):
        return None
    parameters = scales.operands(op.outputs[0], op.outputs[0])  # LiteRT does not rescale
    pooled = emit(
        relay.qnn.avg_pool2d, x, *parameters, **_pool_attrs(op, x), count_include_pad=False
    )
    return scales.fused(op, pooled)


@converts(REAL, "RESIZE_BILINEAR")
def resize_bilinear(op: Operator, x: Tensor, size: Tensor) -> Tensor:
    if min(size.ints()) < 1:
        raise Error(f"it cannot resize to {size.ints()}")
    if op.option("AlignCorners"):
        return resampling.bilinear(x, size.ints(), "NHWC", "align_corners")
    mode = "half_pixel" if op.option("HalfPixelCenters") else "asymmetric"
    return resampling.bilinear(x, size.ints(), "NHWC", mode)


@converts(SELECTING, "RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(op: Operator, x: Tensor, size: Tensor) -> Tensor:
    aligned, sources = op.option("AlignCorners"), {}
    for axis, count in zip((1, 2), size.ints(), strict=True):
        shorter = int(aligned and count > 1)
        step = np.float32(x.shape[axis] - shorter) / np.float32(count - shorter)
        at = (arrays.arange(count) + 0.5 * op.option("HalfPixelCenters")).astype("float32") * step
        sources[axis] = np.minimum(round_half_away(at) if aligned else at // 1, x.shape[axis] - 1)
    return resampling.nearest(x, sources)
