"""Quantized convolutions and dense layers. Their sums are exact, so all arithmetics agree."""

import numpy as np
from tvm import relay

from tvm_ext.base.graph import Kind, Node, constant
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

    op = relay.op.get("nn.conv2d" if site.node.op == "qnn.conv2d" else "nn.dense")
    return relay.Call(op, list(map(widened, (x, weight), zero_points)), site.node.expr.attrs)


RULES: dict[str, Rule] = {"qnn.conv2d": _on_int16, "qnn.dense": _on_int16}
