"""Reading chains of qnn operators as the TFLite operators that Vela maps to the NPU.

This serves what came with no source layer: graphs written by hand, and ONNX models.
The limits here are those of `vela --supported-ops-report`. Vela itself has the last word.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import tflite

from tvm_ext.backends.backend import RESHAPES, Chain, Unsupported, in_layout, require, static_tensor
from tvm_ext.ir.convolutions import Convolution, Pool, read_convolution, read_pool
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.operators.axes import named_axes
from tvm_ext.ir.source_layers import Quantization

Pads = tuple[tuple[int, int], ...]
FULL_RANGE = (-128, 127)
_RANKS = range(1, 5)
_MAX_WEIGHT_SUM = 127 * 65536


@dataclass(frozen=True)
class Operand:
    source: Node | np.ndarray
    quantization: Quantization | None = None  # None if the operator takes any


@dataclass(frozen=True)
class Layer:
    operator: str | None  # TFLite's name; None for a mere clip or pad
    operands: tuple[Operand, ...]
    result: Quantization | None = None  # None for that of the first operand
    options: Mapping[str, int | float] = field(default_factory=dict)
    bounds: tuple[int, int] = FULL_RANGE
    padding: Pads = ()  # for each axis, by a PAD in front of the operator
    padding_value: int | None = None  # must be the zero point, if given


def read_layer(node: Node, taken: Collection[Node] = ()) -> tuple[Layer, list[Node]]:
    """The layer that starts at an operator, and all the operators that it covers."""
    if (reader := _READERS.get(str(node.op))) is None:
        raise Unsupported("unsupported operator, or part of a chain that was declined")
    static_tensor(node.inputs[0], "int8", ranks=_RANKS)
    chain = Chain(node, taken)
    layer = reader(node, chain)
    static_tensor(chain.last, "int8", ranks=_RANKS)
    clip = chain.next("clip") if layer.operator else None
    if clip and (bounds := _bounds(clip)):
        layer = replace(layer, bounds=bounds)
        chain.nodes.append(clip)
    return layer, chain.nodes


def _convolution(node: Node, chain: Chain) -> Layer:
    found = in_layout(read_convolution(node), "NHWC")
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
    operands, result = _product(node, chain, weight, axis)
    return Layer(operator, operands, result, options, padding=padding)


def _dense(node: Node, chain: Chain) -> Layer:
    require(len(node.shape) == 2, "its input is no matrix")
    return Layer("FULLY_CONNECTED", *_product(node, chain, _weight(node), 0))


def _weight(node: Node) -> np.ndarray:
    static_tensor(node.inputs[1], "int8", ranks=_RANKS)
    return _constant(node.inputs[1], "its weight")


def _product(
    node: Node, chain: Chain, weight: np.ndarray, axis: int
) -> tuple[tuple[Operand, ...], Quantization]:
    """The operands and the result of product -> [bias] -> requantize."""
    data, _, data_zero, weight_zero, data_scale, weight_scale = node.inputs
    static_tensor(node, "int32", ranks=_RANKS)
    require(not _constant(weight_zero, "a zero point").any(), "its weights are not symmetric")
    sums = np.abs(np.moveaxis(weight, axis, 0).astype("int64")).reshape(weight.shape[axis], -1)
    require(sums.sum(axis=1).max() <= _MAX_WEIGHT_SUM, "the sum of its weights is too large")
    rank, channels = len(node.shape), node.shape[-1]

    bias = np.zeros(channels, "int32")
    if add := chain.next("nn.bias_add", "add"):
        bias = _constant(chain.other_operand(add), "its bias").ravel()
        is_scalar = bias.size == 1 and add.type == node.type
        require(is_scalar or chain.is_bias(add, rank - 1), "its bias is not along the channels")
        bias = np.broadcast_to(bias, channels)
        chain.nodes.append(add)

    requantize = _follow(chain, "qnn.requantize")
    product_scales = _constant(requantize.inputs[1], "a scale").ravel()
    on_channels = product_scales.size == 1 or requantize.attrs["axis"] % rank == rank - 1
    require(on_channels, "its scales are not along the channels")
    require(not _constant(requantize.inputs[2], "a zero point").any(), "its sums have an offset")
    source = _quantization(data_scale, data_zero)
    scales = _constant(weight_scale, "a scale").ravel()
    # Relay computes with the scales of requantize alone; TFLite with the input's and the weights'.
    if not np.array_equal(scales * np.float32(source.scales[0]), product_scales):
        scales = product_scales / np.float32(source.scales[0])
    require(np.isfinite(scales).all() and (scales > 0).all(), "a scale is not positive")
    operands = (
        Operand(data, source),
        Operand(weight, Quantization(tuple(scales.tolist()), 0, axis)),
        Operand(bias, Quantization(tuple(product_scales.tolist()), 0)),
    )
    return operands, _quantization(*requantize.inputs[3:])


def _window(found: Convolution | Pool) -> tuple[dict[str, int | float], Pads]:
    """The options of a window, and its padding if that is neither VALID nor SAME."""
    require(found.data.extents[0] == 1, "its batch is not 1")
    window, is_padded = found.window, any(found.window.padding)
    is_same = is_padded and all(axis == axis.same() for axis in window)
    mode = tflite.Padding.SAME if is_same else tflite.Padding.VALID
    options = {"Padding": mode, "StrideH": window.rows.stride, "StrideW": window.columns.stride}
    pads = ((0, 0), *((axis.before, axis.after) for axis in window), (0, 0))
    return options, pads if is_padded and not is_same else ()


def _pool(node: Node, data: Operand) -> Layer:
    found = in_layout(read_pool(node), "NHWC")
    rows, columns = window = found.window
    is_plain = rows.dilation == columns.dilation == 1 and not node.attrs["ceil_mode"]
    require(is_plain, "dilation or ceil_mode")
    require(rows.taps <= 256 and window.taps <= 65536, "its window is too large")
    options, padding = _window(found)
    require(not padding, "its padding is neither SAME nor VALID")
    if found.is_average and any(window.padding):
        require(not found.counts_padding, "it counts its padding")
        require(max(window.kernel) <= 8, "a padded average has at most 8x8 taps")
    options |= {"FilterHeight": rows.taps, "FilterWidth": columns.taps}
    return Layer("AVERAGE_POOL_2D" if found.is_average else "MAX_POOL_2D", (data,), options=options)


def _average_pool(node: Node, _: Chain) -> Layer:
    source = _quantization(*node.inputs[1:3])
    require(source == _quantization(*node.inputs[3:5]), "it changes the scale")
    return _pool(node, Operand(node.inputs[0], source))


def _widened(node: Node, chain: Chain) -> Layer:
    """A mean or an average that importers compute on int32."""
    data, inner = node.inputs[0], chain.next("mean", "nn.avg_pool2d")
    if inner is None or node.tensor.dtype != "int32":
        raise Unsupported("unsupported operator")
    chain.nodes.append(inner)
    if inner.op == "nn.avg_pool2d":
        _follow(chain, "cast")
        return _pool(inner, Operand(data))
    axes = named_axes(inner)
    require(inner.attrs["axis"] and not inner.attrs["exclude"], "its axes are not listed")
    rescale = _follow(chain, "qnn.requantize")
    operands = Operand(data, _quantization(*rescale.inputs[1:3])), Operand(np.array(axes, "int32"))
    result = _quantization(*rescale.inputs[3:])
    return Layer("MEAN", operands, result, {"KeepDims": bool(inner.attrs["keepdims"])})


def _binary(node: Node, _: Chain) -> Layer:
    left, right, *parameters = node.inputs
    static_tensor(right, "int8", ranks=range(_RANKS.stop))
    first, second, result = (_quantization(*parameters[i : i + 2]) for i in (0, 2, 4))
    return Layer(_BINARY[str(node.op)], (Operand(left, first), Operand(right, second)), result)


def _softmax(node: Node, chain: Chain) -> Layer:
    beta, softmax, end = 1.0, node, node
    if node.op == "qnn.dequantize":
        if scaling := chain.next("multiply"):
            factor = _constant(chain.other_operand(scaling), "its factor")
            require(factor.size == 1 and factor > 0 and scaling.type == node.type, "no softmax")
            beta = float(factor.item())
            chain.nodes.append(scaling)
        softmax, end = _follow(chain, "nn.softmax"), _follow(chain, "qnn.quantize")
    rank = len(node.shape)
    require(softmax.attrs["axis"] % rank == rank - 1, "its softmax is not over the last axis")
    result = _quantization(*end.inputs[-2:])
    require(result == Quantization((1 / 256,), -128), "its softmax is not scaled by 1/256")
    data = Operand(node.inputs[0], _quantization(*node.inputs[1:3]))
    return Layer("SOFTMAX", (data,), result, {"Beta": beta})


def _requantize(node: Node, _: Chain) -> Layer:
    data = Operand(node.inputs[0], _quantization(*node.inputs[1:3]))
    return Layer("QUANTIZE", (data,), _quantization(*node.inputs[3:]))


def _reshape(node: Node, _: Chain) -> Layer:
    shape = np.array(node.shape, "int32")
    return Layer("RESHAPE", (Operand(node.inputs[0]), Operand(shape)))


def _pad(node: Node, _: Chain) -> Layer:
    widths, value = node.attrs["pad_width"], _constant(node.inputs[1], "its value").item()
    require(node.attrs["pad_mode"] == "constant", "it does not pad with a constant")
    require(np.min(widths) >= 0, "it crops")
    require(FULL_RANGE[0] <= value <= FULL_RANGE[1] and value % 1 == 0, "its value is no int8")
    return Layer(None, (Operand(node.inputs[0]),), padding=widths, padding_value=int(value))


def _clip(node: Node, _: Chain) -> Layer:
    if (bounds := _bounds(node)) is None:
        raise Unsupported("its bounds are no int8 values in order")
    require(bounds != FULL_RANGE, "it changes nothing")
    return Layer(None, (Operand(node.inputs[0]),), bounds=bounds)


def _bounds(clip: Node) -> tuple[int, int] | None:
    low, high = clip.attrs["a_min"], clip.attrs["a_max"]
    is_valid = FULL_RANGE[0] <= low <= high <= FULL_RANGE[1] and low % 1 == high % 1 == 0
    return (int(low), int(high)) if is_valid else None


def _follow(chain: Chain, op: str) -> Node:
    user = chain.next(op)
    if user is None or user.inputs[0] is not chain.last:
        raise Unsupported(f"its result does not go to {op} alone")
    chain.nodes.append(user)
    return user


def _constant(node: Node, what: str) -> np.ndarray:
    require(node.kind is Kind.CONSTANT, f"{what} is no constant")
    return node.value


def _quantization(scale_node: Node, zero_node: Node) -> Quantization:
    scale, zero_point = _constant(scale_node, "a scale"), _constant(zero_node, "a zero point")
    require(scale.size == zero_point.size == 1, "an activation is quantized per channel")
    require(0 < scale.item() < np.inf, "a scale is not positive")
    require(FULL_RANGE[0] <= zero_point.item() <= FULL_RANGE[1], "a zero point is no int8")
    return Quantization((scale.item(),), zero_point.item())


_BINARY = {"qnn.add": "ADD", "qnn.subtract": "SUB", "qnn.mul": "MUL"}
_READERS: dict[str, Callable[[Node, Chain], Layer]] = {
    "qnn.conv2d": _convolution,
    "qnn.dense": _dense,
    "qnn.avg_pool2d": _average_pool,
    "nn.max_pool2d": lambda node, _: _pool(node, Operand(node.inputs[0])),
    "cast": _widened,
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(("qnn.dequantize", "qnn.softmax"), _softmax),
    "qnn.requantize": _requantize,
    **dict.fromkeys(RESHAPES, _reshape),
    "nn.pad": _pad,
    "clip": _clip,
}
