"""The qnn operators with the bits of LiteRT's reference kernels. Scales divide in float64."""

import math

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, elementwise, emit
from tvm_ext.ir.convolutions import read_pool
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.quantized import softmax, tables
from tvm_ext.quantized.calls import (
    QnnCall,
    Rule,
    constants,
    dtype_of,
    is_8_bit,
    scalars,
    with_attrs_of,
)
from tvm_ext.quantized.integers import (
    centred,
    multiplied,
    rescaled,
    rescaled_in_double,
    with_headroom,
)
from tvm_ext.quantized.planes import as_plane
from tvm_ext.support.fixed_point import split_multiplier

# The bits that the operands of an addition gain before they are rescaled.
_ADD_HEADROOM = {"int8": 20, "uint8": 20, "int16": 15}
_STEEPEST = 256  # steps of a sum for one step of its operands


def _quantize(call: QnnCall) -> Tensor | None:
    if (probabilities := softmax.lower(call)) is not None:
        return probabilities
    steps = elementwise("round", call.operand(0) / call.along_axis(1))
    return (steps + call.along_axis(2).astype("float32")).saturated(call.dtype)


def _requantize(call: QnnCall) -> Tensor | None:
    source, result = constants(*call.node.inputs[1:3]), scalars(*call.node.inputs[3:])
    if source is None or result is None or dtype_of(call.node.inputs[0]) == "int64":
        return None
    scale, zero_point = (v.reshape(call.channel_shape) if v.ndim else v for v in source)
    x = call.node.inputs[0]
    layer = _layer_before(x, source[0])
    real = (_product_of_scales(layer).reshape(scale.shape) if layer else scale).astype("float64")
    real = real / float(result[0])
    if x.op == "mean" and dtype_of(x) == "int32" and not real.ndim:
        return _mean(call, x, real, int(zero_point), int(result[1]))
    sums = centred(call.lowered(x), zero_point)
    if layer and layer.op == "qnn.dense":
        return rescaled_in_double(sums, real, result[1], call.dtype)
    return rescaled(sums, real, result[1], call.dtype)


def _layer_before(node: Node, scale: np.ndarray) -> Node | None:
    """The convolution or dense layer whose sums these are, with the bias in between."""
    while node.op in ("nn.bias_add", "add", "reshape"):
        node = next((x for x in node.inputs if x.kind is not Kind.CONSTANT), node.inputs[0])
    if node.op not in ("qnn.conv2d", "qnn.dense") or not (scales := constants(*node.inputs[4:])):
        return None
    return node if np.array_equal(scales[0] * scales[1], scale) else None


def _product_of_scales(layer: Node) -> np.ndarray:
    *_, scale, weight_scale = layer.inputs
    return scale.value.astype("float64") * weight_scale.value


def _mean(call: QnnCall, mean: Node, real: np.ndarray, zero_in: int, zero_out: int) -> Tensor:
    """The count divides the multiplier, not the sum."""
    count = mean.inputs[0].tensor.elements // mean.tensor.elements
    total = centred(with_attrs_of(mean, "sum", call.lowered(mean.inputs[0])), zero_in * count)
    mantissa, exponent = split_multiplier(real)
    room = min(int(math.log2(count)), 31 + int(exponent))
    return multiplied(total, (mantissa << room) // count, exponent - room, zero_out, call.dtype)


def _binary(call: QnnCall) -> Tensor | None:
    parameters = scalars(*call.node.inputs[2:])
    if parameters is None or any(dtype_of(x) not in _ADD_HEADROOM for x in call.node.inputs[:2]):
        return None
    *scales, out_scale = parameters[::2]
    *zero_points, out_zero = parameters[1::2]
    operands = call.operand(0), call.operand(1)
    if call.node.op == "qnn.mul":
        a, b = map(centred, operands, zero_points)
        return rescaled(
            a * b, math.prod(map(float, scales)) / float(out_scale), out_zero, call.dtype
        )
    common, bits = 2 * float(max(scales)), _ADD_HEADROOM[call.dtype]
    adds = call.node.op == "qnn.add"

    def result(*sides: Tensor) -> Tensor:
        a, b = (
            with_headroom(centred(x, zero), float(scale) / common, bits)
            for x, zero, scale in zip(sides, zero_points, scales, strict=True)
        )
        real = common / 2**bits / float(out_scale)
        return rescaled(a + b if adds else a - b, real, out_zero, call.dtype)

    left, right = (float(scale) / float(out_scale) for scale in scales)
    if is_8_bit(call.node, *call.node.inputs[:2]) and 0 < left + right < _STEEPEST:
        return as_plane(result, *operands, (left, right if adds else -right)) or result(*operands)
    return result(*operands)


def _average_pool(call: QnnCall) -> Tensor | None:
    parameters = scalars(*call.node.inputs[1:])
    if parameters is None or parameters[:2] != parameters[2:]:
        return None
    # Integer means truncate. Of twice the values, that leaves the bit which decides the rounding.
    wide, pool = call.operand(0).astype("int32"), read_pool(call.node)
    if pool and pool.is_global:
        twice = emit(relay.sum, wide, pool.data.axes[2:], keepdims=True) * 2 / pool.window.taps
    else:
        twice = with_attrs_of(call.node, "nn.avg_pool2d", wide * 2)
    return ((twice + 1 + (twice >> 31)) >> 1).astype(call.dtype)


def _concatenate(call: QnnCall) -> Tensor | None:
    parts, scales, zero_points, *result = call.node.inputs
    if any(group.kind is not Kind.TUPLE for group in (parts, scales, zero_points)):
        return None
    fields = []
    for part, *source in zip(parts.inputs, scales.inputs, zero_points.inputs, strict=True):
        if (parameters := scalars(*source, *result)) is None:
            return None
        x, is_same_grid = call.lowered(part), parameters[:2] == parameters[2:]
        fields.append(x if is_same_grid else tables.look_up(x, tables.regridded, parameters))
    return emit(relay.concatenate, fields, call.node.attrs["axis"])


RULES: dict[str, Rule] = {
    "qnn.add": _binary,
    "qnn.avg_pool2d": _average_pool,
    "qnn.concatenate": _concatenate,
    "qnn.mul": _binary,
    "qnn.quantize": _quantize,
    "qnn.requantize": _requantize,
    "qnn.subtract": _binary,
    **tables.RULES,
}
