"""Convolutions, dense layers, pools and means."""

from dataclasses import replace

import numpy as np
import tflite

from tvm_ext.backends.backend import Chain, Unsupported, in_layout, require, static_tensor
from tvm_ext.backends.ethos_u.chains.layer import (
    FULL_RANGE,
    RANKS,
    Layer,
    Operand,
    Order,
    Pads,
    Reader,
    constant_of,
    follow,
    offset_of,
    quantization_of,
    require_bytes,
    scaled,
    signed,
)
from tvm_ext.ir.convolutions import Convolution, Pool, read_convolution, read_pool
from tvm_ext.ir.graph import Node
from tvm_ext.ir.operators.axes import named_axes
from tvm_ext.ir.source_layers import Quantization

_MAX_WEIGHT_SUM = 127 * 65536
_ORDERS = {"NHWC": Order.GIVEN, "NCHW": Order.CHANNELS_LAST}


def _convolution(node: Node, chain: Chain) -> Layer:
    found = in_layout(read_convolution(node), *_ORDERS)
    weight = _weight(node).transpose(found.weight.axes).transpose(0, 2, 3, 1)
    (rows, columns), channels = found.window, found.result.channels
    options, padding = _window(found)
    options |= {"DilationHFactor": rows.dilation, "DilationWFactor": columns.dilation}
    if found.groups == 1:
        operator, axis = "CONV_2D", 0
    else:
        require(found.groups == found.data.channels, "it is grouped, and not depthwise")
        operator, axis = "DEPTHWISE_CONV_2D", 3
        weight = weight.transpose(1, 2, 0, 3).reshape(1, rows.taps, columns.taps, channels)
        options["DepthMultiplier"] = channels // found.groups
    layer = _product(operator, chain, weight, axis, found.data.layout.index("C"))
    return replace(layer, options=options, padding=padding, order=_ORDERS[found.data.layout])


def _dense(node: Node, chain: Chain) -> Layer:
    require(len(node.shape) == 2, "its input is no matrix")
    return _product("FULLY_CONNECTED", chain, _weight(node), 0, 1)


def _weight(node: Node) -> np.ndarray:
    require_bytes(node.inputs[1])
    return signed(constant_of(node.inputs[1], "its weight"))


def _product(
    operator: str, chain: Chain, weight: np.ndarray, weight_axis: int, channel_axis: int
) -> Layer:
    """Product -> [bias] -> requantize."""
    node = chain.last
    data, weights, data_zero, weight_zero, data_scale, weight_scale = node.inputs
    static_tensor(node, "int32", ranks=RANKS)
    zero_points = constant_of(weight_zero, "a zero point").ravel() - offset_of(weights.tensor.dtype)
    zero_point, channels = int(zero_points[0]), node.shape[channel_axis]
    is_uniform = not np.ptp(zero_points) and FULL_RANGE[0] <= zero_point <= FULL_RANGE[1]
    require(is_uniform, "its weights are not symmetric")
    sizes = np.abs(np.moveaxis(weight, weight_axis, 0).astype("int64") - zero_point)
    largest = sizes.reshape(channels, -1).sum(axis=1).max()
    require(largest <= _MAX_WEIGHT_SUM, "the sum of its weights is too large")

    bias = np.zeros(channels, "int32")
    if add := chain.next("nn.bias_add", "add"):
        bias = constant_of(chain.other_operand(add), "its bias").ravel()
        is_scalar = bias.size == 1 and add.type == node.type
        require(is_scalar or chain.is_bias(add, channel_axis), "its bias is not along the channels")
        bias = np.broadcast_to(bias, channels)
        chain.nodes.append(add)

    requantize = follow(chain, "qnn.requantize")
    product_scales = constant_of(requantize.inputs[1], "a scale").ravel()
    is_along = requantize.attrs["axis"] % len(node.shape) == channel_axis
    require(product_scales.size == 1 or is_along, "its scales are not along the channels")
    require(not constant_of(requantize.inputs[2], "a zero point").any(), "its sums have an offset")
    # TFLite has asymmetric weights in uint8 alone, and those have one scale.
    require(not zero_point or product_scales.size == 1, "its weights are not symmetric")
    source = quantization_of(data, data_scale, data_zero)
    scales = constant_of(weight_scale, "a scale").ravel()
    # Relay computes with the scales of requantize alone; TFLite with the input's and the weights'.
    if not np.array_equal(scales * np.float32(source.scales[0]), product_scales):
        scales = product_scales / np.float32(source.scales[0])
    require(np.isfinite(scales).all() and (scales > 0).all(), "a scale is not positive")
    operands = (
        Operand(data, source),
        Operand(weight, Quantization(tuple(scales.tolist()), zero_point, weight_axis)),
        Operand(bias, Quantization(tuple(product_scales.tolist()), 0)),
    )
    result = quantization_of(requantize, *requantize.inputs[3:])
    return Layer(operator, operands, result, dtype="uint8" if zero_point else "int8")


def _window(found: Convolution | Pool) -> tuple[dict[str, int | float], Pads]:
    """The options of a window, and its padding if that is neither VALID nor SAME."""
    require(found.data.extents[0] == 1, "its batch is not 1")
    window, is_padded = found.window, any(found.window.padding)
    is_same = is_padded and all(axis == axis.same() for axis in window)
    mode = tflite.Padding.SAME if is_same else tflite.Padding.VALID
    options = {"Padding": mode, "StrideH": window.rows.stride, "StrideW": window.columns.stride}
    widths = {name: (axis.before, axis.after) for name, axis in zip("HW", window, strict=True)}
    pads = tuple(widths.get(name, (0, 0)) for name in found.data.layout)
    return options, pads if is_padded and not is_same else ()


def _pool(node: Node, data: Operand) -> Layer:
    found = in_layout(read_pool(node), *_ORDERS)
    rows, columns = window = found.window
    is_plain = rows.dilation == columns.dilation == 1 and not node.attrs.get("ceil_mode")
    require(is_plain, "dilation or ceil_mode")
    require(rows.taps <= 256 and window.taps <= 65536, "its window is too large")
    options, padding = _window(found)
    if found.is_average and any(window.padding):
        require(not padding, "its padding is neither SAME nor VALID")
        require(not found.counts_padding, "it counts its padding")
        require(max(window.kernel) <= 8, "a padded average has at most 8x8 taps")
    return Layer(
        "AVERAGE_POOL_2D" if found.is_average else "MAX_POOL_2D",
        (data,),
        options=options | {"FilterHeight": rows.taps, "FilterWidth": columns.taps},
        padding=padding,
        padding_value=FULL_RANGE[0],
        order=_ORDERS[found.data.layout],
    )


def _average_pool(node: Node, _: Chain) -> Layer:
    data, result = scaled(*node.inputs[:3]), quantization_of(node, *node.inputs[3:5])
    if data.quantization == result:
        return _pool(node, data)
    found = in_layout(read_pool(node), *_ORDERS)
    require(found.is_global, "it changes the scale")
    operands = data, Operand(np.array([1, 2], "int32"))
    return Layer("MEAN", operands, result, {"KeepDims": True}, order=_ORDERS[found.data.layout])


def _widened(node: Node, chain: Chain) -> Layer:
    """A mean or an average that importers compute on int32."""
    data, inner = node.inputs[0], chain.next("mean", "nn.avg_pool2d")
    if inner is None or node.tensor.dtype != "int32":
        raise Unsupported("unsupported operator")
    chain.nodes.append(inner)
    if inner.op == "nn.avg_pool2d":
        require(follow(chain, "cast").tensor.dtype == data.tensor.dtype, "it changes the dtype")
        return _pool(inner, Operand(data))
    axes = named_axes(inner)
    require(inner.attrs["axis"] and not inner.attrs["exclude"], "its axes are not listed")
    rescale = follow(chain, "qnn.requantize")
    operands = scaled(data, *rescale.inputs[1:3]), Operand(np.array(axes, "int32"))
    result = quantization_of(rescale, *rescale.inputs[3:])
    return Layer("MEAN", operands, result, {"KeepDims": bool(inner.attrs["keepdims"])})


def _maximum(node: Node, _: Chain) -> Layer:
    return _pool(node, Operand(node.inputs[0]))


READERS: dict[str, Reader] = {
    "qnn.conv2d": _convolution,
    "qnn.dense": _dense,
    "qnn.avg_pool2d": _average_pool,
    "nn.max_pool2d": _maximum,
    "nn.global_max_pool2d": _maximum,
    "cast": _widened,
}
