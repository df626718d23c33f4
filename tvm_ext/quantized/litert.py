"""The qnn operators with the bits of LiteRT's reference kernels.

Whether a ratio of scales is computed in float32 or in float64 follows each kernel; it decides
the last bits of the multiplier.
"""

import math

import numpy as np
from tvm import relay

from tvm_ext.ir.convolutions import read_pool
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.quantized import softmax, tables
from tvm_ext.quantized.integers import (
    centred,
    multiplied,
    number,
    rescaled,
    saturated,
    scaled,
    shifted,
)
from tvm_ext.quantized.site import Rule, Site, constants, dtype_of, is_8_bit, scalars
from tvm_ext.support.fixed_point import split_multiplier

_ADD_HEADROOM = 20  # bits that the operands of an addition gain before they are rescaled


def _quantize(site: Site) -> relay.Expr | None:
    if (probabilities := softmax.lower(site)) is not None:
        return probabilities
    steps = relay.round(site.operand(0) / site.along_axis(1))
    return saturated(steps + relay.cast(site.along_axis(2), "float32"), site.dtype)


def _requantize(site: Site) -> relay.Expr | None:
    source, result = constants(*site.node.inputs[1:3]), scalars(*site.node.inputs[3:])
    if source is None or result is None or dtype_of(site.node.inputs[0]) == "int64":
        return None
    scale, zero_point = (v.reshape(site.channel_shape) if v.ndim else v for v in source)
    x = site.node.inputs[0]
    layer = _layer_before(x, source[0])
    real = (_product_of_scales(layer).reshape(scale.shape) if layer else scale).astype("float64")
    real = real / float(result[0])
    if x.op == "mean" and dtype_of(x) == "int32" and not real.ndim:
        return _mean(site, x, real, int(zero_point), int(result[1]))
    sums = site.new[x] if dtype_of(x) == "int32" else relay.cast(site.new[x], "int32")
    sums = sums - number(zero_point) if zero_point.any() else sums
    if layer and layer.op == "qnn.dense":  # this kernel alone rounds once, in float64
        steps = relay.round(relay.cast(sums, "float64") * number(real, "float64"))
        return saturated(steps + number(result[1], "float64"), site.dtype)
    return rescaled(sums, real, result[1], site.dtype)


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


def _mean(site: Site, mean: Node, real: np.ndarray, zero_in: int, zero_out: int) -> relay.Expr:
    """The count divides the multiplier, not the sum."""
    count = mean.inputs[0].tensor.elements // mean.tensor.elements
    total = relay.Call(relay.op.get("sum"), [site.new[mean.inputs[0]]], mean.expr.attrs)
    mantissa, exponent = split_multiplier(real)
    room = min(int(math.log2(count)), 31 + int(exponent))
    total = total - number(zero_in * count) if zero_in else total
    return multiplied(total, (mantissa << room) // count, exponent - room, zero_out, site.dtype)


def _binary(site: Site) -> relay.Expr | None:
    parameters = scalars(*site.node.inputs[2:])
    if parameters is None or not is_8_bit(*site.node.inputs[:2]):
        return None
    *scales, out_scale = parameters[::2]
    *zero_points, out_zero = parameters[1::2]
    a, b = (centred(site.operand(side), zero_points[side]) for side in (0, 1))
    if site.node.op == "qnn.mul":
        return rescaled(a * b, scales[0] * scales[1] / out_scale, out_zero, site.dtype)
    common = 2 * float(max(scales))
    a, b = (_with_headroom(x, float(s) / common) for x, s in zip((a, b), scales, strict=True))
    total = a + b if site.node.op == "qnn.add" else a - b
    return rescaled(total, common / 2**_ADD_HEADROOM / float(out_scale), out_zero, site.dtype)


def _with_headroom(x: relay.Expr, real: float) -> relay.Expr:
    if (factor := real * 2**_ADD_HEADROOM).is_integer():  # nothing to round
        return x * number(int(factor))
    return scaled(x, *split_multiplier(real), left_shift=_ADD_HEADROOM)


def _average_pool(site: Site) -> relay.Expr | None:
    parameters = scalars(*site.node.inputs[1:])
    if parameters is None or parameters[:2] != parameters[2:]:
        return None
    # Integer means truncate. Of twice the values, that leaves the bit which decides the rounding.
    wide, pool = relay.cast(site.operand(0), "int32"), read_pool(site.node)
    if pool and pool.is_global:
        total = relay.sum(wide, pool.data.axes[2:], keepdims=True)
        twice = total * number(2) / number(pool.window.taps)
    else:
        twice = relay.Call(relay.op.get("nn.avg_pool2d"), [wide * number(2)], site.node.expr.attrs)
    return relay.cast(shifted(twice + number(1) + shifted(twice, 31), 1), site.dtype)


def _concatenate(site: Site) -> relay.Expr | None:
    parts, scales, zero_points, *result = site.node.inputs
    if any(group.kind is not Kind.TUPLE for group in (parts, scales, zero_points)):
        return None
    fields = []
    for part, *source in zip(parts.inputs, scales.inputs, zero_points.inputs, strict=True):
        if (parameters := scalars(*source, *result)) is None:
            return None
        same_grid = parameters[:2] == parameters[2:]
        fields.append(
            site.new[part]
            if same_grid
            else tables.look_up(site.new[part], site.dtype, tables.regridded, parameters)
        )
    return relay.concatenate(fields, site.node.attrs["axis"])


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
