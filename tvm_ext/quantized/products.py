"""Quantized convolutions and dense layers. Their sums are exact, so all arithmetics agree."""

import numpy as np
from tvm import relay

from tvm_ext.ir.convolutions import padding_after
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
    # Pads with the zero point ahead of a convolution become its own padding.
    attrs = dict(site.node.attrs)
    while (padding := padding_after(x, attrs)) and scalars(x.inputs[1]) == zero_points[:1]:
        x, attrs["padding"] = x.inputs[0], padding
    return relay.nn.conv2d(*map(widened, (x, weight), zero_points), **attrs)


RULES: dict[str, Rule] = {"qnn.conv2d": _on_int16, "qnn.dense": _on_int16}
