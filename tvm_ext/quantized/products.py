"""Quantized convolutions and dense layers. Their sums are exact, so all arithmetics agree."""

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, spanned
from tvm_ext.ir.convolutions import padding_after
from tvm_ext.quantized.calls import QnnCall, Rule, is_8_bit, scalars, with_attrs_of
from tvm_ext.quantized.integers import centred


def _on_int16(call: QnnCall) -> Tensor | None:
    """Without their zero points the operands fit int16, and zero is the right padding."""
    x, weight = call.node.inputs[:2]
    zero_points = scalars(*call.node.inputs[2:4])
    if zero_points is None or not is_8_bit(x, weight) or np.abs(zero_points).max() > 255:
        return None

    attrs, kernel = dict(call.node.attrs), centred(call.lowered(weight), zero_points[1], "int16")
    if call.node.op == "qnn.dense":
        rows = centred(call.lowered(x), zero_points[0], "int16")
        return with_attrs_of(call.node, "nn.dense", rows, kernel)
    # Pads with the zero point ahead of a convolution become its own padding.
    while (padding := padding_after(x, attrs)) and scalars(x.inputs[1]) == zero_points[:1]:
        x, attrs["padding"] = x.inputs[0], padding
    image, old = centred(call.lowered(x), zero_points[0], "int16"), call.node.expr
    sums = spanned(relay.nn.conv2d(image.expr, kernel.expr, **attrs), old.span)
    return Tensor.typed(sums, old.checked_type)


RULES: dict[str, Rule] = {"qnn.conv2d": _on_int16, "qnn.dense": _on_int16}
