"""Quantized convolutions and dense layers. Their sums are exact, so all arithmetics agree."""

from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.ir.graph import Kind, Node, constant
from tvm_ext.quantized.integers import centred
from tvm_ext.quantized.site import Rule, Site, is_8_bit, scalars


def _on_int16(site: Site) -> relay.Expr | None:
    """Without their zero points the operands fit int16, and zero is the right padding."""
    x, weight = site.node.inputs[:2]
    zero_points = scalars(*site.node.inputs[2:4])
    if zero_points is None or not is_8_bit(x, weight) or np.abs(zero_points).max() > 255:
        return None

    def widened(operand: Node, zero_point: np.ndarray) -> relay.Expr:
        if operand.kind is Kind.CONSTANT:
            return constant(operand.value.astype("int16") - int(zero_point))
        return centred(site.new[operand], zero_point, "int16")

    if site.node.op == "qnn.dense":
        operands = list(map(widened, (x, weight), zero_points))
        return relay.Call(relay.op.get("nn.dense"), operands, site.node.expr.attrs)
    x, padding = _without_pads(x, site.node.attrs, zero_points[0])
    attrs = site.node.attrs | {"padding": padding}
    return relay.nn.conv2d(*map(widened, (x, weight), zero_points), **attrs)


def _without_pads(x: Node, attrs: dict[str, Any], zero_point: np.ndarray) -> tuple[Node, list[int]]:
    """Pads with the zero point ahead of a convolution become its own padding."""
    layout, padding = attrs["data_layout"], np.resize(attrs["padding"], 4)
    while x.op == "nn.pad" and x.attrs["pad_mode"] == "constant":
        widths = np.array(x.attrs["pad_width"])
        spatial = widths[[layout.index("H"), layout.index("W")]]
        if scalars(x.inputs[1]) != [zero_point] or widths.min() < 0 or widths.sum() > spatial.sum():
            break
        x, padding = x.inputs[0], padding + spatial.T.ravel()
    return x, padding.tolist()


RULES: dict[str, Rule] = {"qnn.conv2d": _on_int16, "qnn.dense": _on_int16}
