"""Convolutions, dense layers and pools of 8-bit and 16-bit tensors, with LiteRT's bits."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.convolutions import with_bias
from tvm_ext.frontend.from_tflite import scales
from tvm_ext.frontend.from_tflite.converters import layers
from tvm_ext.frontend.from_tflite.storage import Operator, Slot
from tvm_ext.frontend.from_tflite.table import QUANTIZED, converts
from tvm_ext.ir.builder import Tensor, emit
from tvm_ext.quantized import sums
from tvm_ext.quantized.integers import rescaled, rescaled_in_double, rescaled_wide, rounding_shift
from tvm_ext.support.errors import Error, Unsupported


@dataclasses.dataclass(frozen=True)
class _Layer:
    """The grids of an operator that multiplies a tensor with weights."""

    op: Operator
    source: Slot
    filters: Slot
    copies: int = 1  # of each output channel

    def is_integer(self, channel_axis: int) -> bool:
        grid, result = self.filters.quantization, self.op.outputs[0]
        if not (grid and scales.common_dtype(self.source) and scales.common_dtype(result)):
            return False
        if grid.scale.ndim and grid.axis != channel_axis:
            raise Unsupported("only scales along the output channels are supported")
        return not grid.zero_point.ndim and not self.source.scale.ndim

    @property
    def weight_scale(self) -> np.ndarray:
        scale = self.filters.scale
        return np.tile(scale, self.copies) if scale.ndim else scale

    def convolved(self, x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any) -> Tensor:
        if scales.is_8_bit(self.source):
            return self._narrow(emit(relay.qnn.conv2d, x, weight, *self._grids(), **attrs), bias)
        kernel = scales.steps(weight, self.filters, "int16")
        kernels = kernel.reshape(-1, attrs["channels"])
        total = self._wide(
            lambda part: emit(relay.nn.conv2d, part, kernel, **attrs, out_dtype="int32"),
            x,
            sums.reach_of(kernels, 1),
            bias,
        )
        in_32_bits = self.op.option("QuantizedBiasType") == tflite.TensorType.INT32
        return self._multiplied(total, in_32_bits=in_32_bits)

    def dense(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if scales.is_8_bit(self.source):
            total = emit(relay.qnn.dense, rows, weight, *self._grids(), weight.shape[0])
            return self._narrow(total, bias)
        kernel, result = scales.steps(weight, self.filters, "int16"), self.op.outputs[0]
        total = self._wide(
            lambda part: arrays.dense(part, kernel, out_dtype="int32"),
            rows,
            sums.reach_of(kernel, 0),
            bias,
        )
        if weight.dtype == "int16":
            return self._multiplied(total)
        y = rescaled_in_double(total, self._gain(), result.zero_point, result.dtype)
        return scales.fused(self.op, y)

    def _grids(self) -> list[Tensor]:
        zeros = self.source.zero_point, self.filters.zero_point
        return [Tensor.of(part) for part in (*zeros, self.source.scale, self.weight_scale)]

    def _gain(self) -> np.ndarray:
        return self.weight_scale.astype("float64") * self.source.scale / self.op.outputs[0].scale

    def _narrow(self, total: Tensor, bias: Tensor | None) -> Tensor:
        total, scale = with_bias(total, bias, total.rank - 1), self.source.scale * self.weight_scale
        return scales.fused(self.op, scales.requantize(total, scale, 0, self.op.outputs[0]))

    def _wide(
        self, product: Callable[[Tensor], Tensor], x: Tensor, reach: int, bias: Tensor | None
    ) -> Tensor:
        if self.source.zero_point:
            raise Unsupported("16-bit values with a zero point are not supported")
        total = sums.with_wide_input(product, x, reach)
        return total if bias is None else total + bias.astype("int64")

    def _multiplied(self, total: Tensor, *, in_32_bits: bool = False) -> Tensor:
        result, gain = self.op.outputs[0], self._gain()
        if in_32_bits:
            y = rescaled(total.astype("int32"), gain, result.zero_point, result.dtype)
        else:
            y = (rescaled_wide(total, gain) + result.zero_point).saturated(result.dtype)
        return scales.fused(self.op, y)


@converts(QUANTIZED, "CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(
    op: Operator, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    layer = _Layer(op, op.operand(0), op.operand(1))
    if not layer.is_integer(0 if op.name == "CONV_2D" else 3):
        return None
    weight, attrs = layers.convolution_operands(op, x, weight)
    return layer.convolved(x, weight, bias, **attrs)


@converts(QUANTIZED, "FULLY_CONNECTED")
def fully_connected(
    op: Operator, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    layer = _Layer(op, op.operand(0), op.operand(1))
    if not layer.is_integer(0):
        return None
    return layers.unflattened(op, x, layer.dense(layers.rows_of(op, x, weight), weight, bias))


@converts(QUANTIZED, "TRANSPOSE_CONV")
def transposed_convolution(
    op: Operator, shape: Tensor, weight: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    """One plain convolution gives all the pixels of a stride as channels; then they are spread."""
    rows, columns = axes = tuple(layers.window_of(op, tuple(shape.ints()[1:3]), weight.shape[1:3]))
    layer = _Layer(op, op.operand(2), op.operand(1), rows.stride * columns.stride)
    if not layer.is_integer(0):
        return None
    if (rows.outputs, columns.outputs, weight.shape[3]) != x.shape[1:]:
        raise Error(f"weights {weight.shape} and the result {shape.ints()} do not fit {x.shape}")
    channels, taps = weight.shape[0], [math.ceil(a.taps / a.stride) for a in axes]
    filling = [(0, n * a.stride - a.taps) for n, a in zip(taps, axes, strict=True)]
    weight = arrays.pad(weight, [(0, 0), *filling, (0, 0)], layer.filters.zero_point)
    weight = weight.reshape(channels, taps[0], rows.stride, taps[1], columns.stride, -1)
    weight = weight.flip(1, 3).transpose(1, 3, 5, 2, 4, 0).reshape(*taps, x.shape[3], -1)
    before = [n - 1 - a.before // a.stride for n, a in zip(taps, axes, strict=True)]
    after = [math.ceil((a.before + a.size) / a.stride) - a.outputs for a in axes]
    y = layer.convolved(
        x,
        weight,
        bias and arrays.tile(bias, [layer.copies]),
        padding=(*before, *after),
        kernel_size=taps,
        channels=weight.shape[3],
        data_layout="NHWC",
        kernel_layout="HWIO",
    )
    batch, height, width, _ = y.shape
    y = y.reshape(batch, height, width, rows.stride, -1).transpose(0, 1, 3, 2, 4)
    y = y.reshape(batch, height * rows.stride, -1, channels)
    begin = 0, rows.before % rows.stride, columns.before % columns.stride, 0
    return y.resize((batch, rows.size, columns.size, channels), begin)


@converts(QUANTIZED, "BATCH_MATMUL")
def batch_matmul(op: Operator, a: Tensor, b: Tensor) -> Tensor | None:
    left, right, result = op.operand(0), op.operand(1), op.outputs[0]
    if not (scales.common_dtype(left) and scales.common_dtype(right)) or right.scale.ndim:
        return None
    is_raw = result.dtype == "int32"  # LiteRT then gives the sums of the stored integers
    a, b = (
        x.astype("int16") if is_raw else scales.steps(x, slot, "int16")
        for x, slot in zip(layers.matrices(op, a, b), (left, right), strict=True)
    )
    wide = left.dtype == "int16", right.dtype == "int16"
    if b.array is None or math.prod(b.shape[:-2]) > 1:
        total = sums.in_floats(arrays.matmul, a, b, wide=wide)
    else:
        kernel = b.reshape(*b.shape[-2:]).transpose(1, 0)

        def product(part: Tensor) -> Tensor:
            return arrays.dense(part, kernel, out_dtype="int32")

        total = (
            sums.with_wide_input(product, a, sums.reach_of(kernel, 0)) if wide[0] else product(a)
        )
        total = total.reshape(*[1] * (b.rank - a.rank), *total.shape)
    if is_raw:
        return total.astype("int32")
    gain = scales.gain(result, left, right)
    if total.dtype == "int64":
        return (rescaled_wide(total, gain) + result.zero_point).saturated(result.dtype)
    return rescaled(total, gain, result.zero_point, result.dtype)


@converts(QUANTIZED, "AVERAGE_POOL_2D")
def average_pool(op: Operator, x: Tensor) -> Tensor | None:
    if not scales.common_dtype(*op.inputs, *op.outputs):
        return None
    attrs = {**layers.pool_attrs(op, x), "count_include_pad": False}
    if x.dtype == "int16":  # which Relay's quantized pool refuses
        twice = emit(relay.nn.avg_pool2d, x.astype("int32") * 2, **attrs)
        return scales.fused(op, rounding_shift(twice, 1).astype(x.dtype))
    parameters = scales.operands(op.outputs[0], op.outputs[0])  # LiteRT does not rescale
    return scales.fused(op, emit(relay.qnn.avg_pool2d, x, *parameters, **attrs))
