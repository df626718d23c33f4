"""Quantized convolutions and dense layers. Their sums are exact, so all arithmetics agree."""

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, emit, spanned
from tvm_ext.ir.convolutions import padding_after
from tvm_ext.quantized.calls import QnnCall, Rule, constants, is_8_bit, scalars
from tvm_ext.quantized.integers import centred, compact


def sums_fit(depth: int) -> bool:
    """Whether this many products of centred bytes stay within half of int32."""
    return depth * 255 * 255 < 2**30


def integer_dense(x: Tensor, zero: Tensor | None, weight: np.ndarray) -> Tensor:
    """`(x - zero) @ weight.T` in int32, for rows of bytes and int16 weights.

    The instructions for bytes need both factors to fit one. So a zero point that is known only at
    run time, and what the weights of a unit exceed int8 by, become terms of their own.
    """
    known = 0 if zero is None or zero.array is None else zero.array
    low, high = weight.min(axis=1), weight.max(axis=1)
    excess = np.where(high - low < 256, np.maximum(high - 127, 0) + np.minimum(low + 128, 0), 0)
    narrow = Tensor.of(weight - excess[:, None], "int16") if excess.any() else Tensor.of(weight)
    sums = emit(relay.nn.dense, centred(x, known, "int16"), narrow, len(weight), "int32")
    if excess.any():
        sums += emit(relay.sum, centred(x, known), -1, keepdims=True) * compact(excess)
    if zero is not None and zero.array is None:
        sums -= zero.astype("int32") * weight.sum(axis=1, dtype="int32")
    return sums


def _on_int16(call: QnnCall) -> Tensor | None:
    """Without their zero points the operands fit int16, and zero is the right padding."""
    x, weight = call.node.inputs[:2]
    zero, weight_zero = scalars(call.node.inputs[2]), constants(call.node.inputs[3])
    if zero is None or weight_zero is None or not is_8_bit(x, weight):
        return None
    attrs, kernel, zeros = dict(call.node.attrs), call.lowered(weight), weight_zero[0]
    if max(abs(zero[0]), np.abs(zeros).max()) > 255:
        return None
    if zeros.ndim:
        axis = attrs.get("kernel_layout", "OI").index("O")
        if zeros.shape != (kernel.dims[axis],):
            return None
        zeros = zeros.reshape(-1, *[1] * (kernel.rank - 1 - axis))
    kernel, old = centred(kernel, zeros, "int16"), call.node.expr
    if call.node.op == "qnn.dense":
        if kernel.array is not None and kernel.size and attrs["out_dtype"] == "int32":
            return integer_dense(call.lowered(x), Tensor.of(zero[0]), kernel.array)
        rows = centred(call.lowered(x), zero[0], "int16")
        sums = relay.nn.dense(rows.expr, kernel.expr, **attrs)
        return Tensor.typed(spanned(sums, old.span), old.checked_type)
    # Pads with the zero point ahead of a convolution become its own padding.
    while (padding := padding_after(x, attrs)) and scalars(x.inputs[1]) == zero:
        x, attrs["padding"] = x.inputs[0], padding
    image = centred(call.lowered(x), zero[0], "int16")
    sums = relay.nn.conv2d(image.expr, kernel.expr, **attrs)
    return Tensor.typed(spanned(sums, old.span), old.checked_type)


RULES: dict[str, Rule] = {"qnn.conv2d": _on_int16, "qnn.dense": _on_int16}
