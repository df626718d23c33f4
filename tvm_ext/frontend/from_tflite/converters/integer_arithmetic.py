"""Arithmetic on two quantized tensors, and reductions of one, with LiteRT's bits."""

import math

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_tflite import scales
from tvm_ext.frontend.from_tflite.converters.arithmetic import BINARY, reduce, reduced_axes
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import QUANTIZED, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, where
from tvm_ext.ir.sizes import FreeExtent, is_free
from tvm_ext.quantized import elementary
from tvm_ext.quantized.integers import (
    high_product,
    raised,
    rescaled,
    rescaled_wide,
    rounding_shift,
    with_headroom,
)
from tvm_ext.support.fixed_point import split_multiplier


@converts(QUANTIZED, "ADD", "SUB")
def add(op: Operator, a: Tensor, b: Tensor) -> Tensor | None:
    slots = op.operand(0), op.operand(1), op.outputs[0]
    if not scales.common_dtype(*slots):
        return None
    if a.dtype == "int16" and op.option("PotScaleInt16", False):
        exponents = np.log2([slot.scale for slot in slots])
        amounts = np.round(exponents[2]) - np.round(exponents[:2])
        if abs(exponents - np.round(exponents)).max() < 1e-3 and 0 == min(amounts) < max(amounts):
            x, y = (
                rounding_shift(t.astype("int32"), int(n))
                for t, n in zip((a, b), amounts, strict=True)
            )
            return scales.fused(op, elementwise(BINARY[op.name], x, y).saturated("int16"))
    build = relay.qnn.add if op.name == "ADD" else relay.qnn.subtract
    return scales.fused(op, emit(build, a, b, *scales.operands(*slots)))


@converts(QUANTIZED, "MUL")
def multiply(op: Operator, a: Tensor, b: Tensor) -> Tensor | None:
    *sources, result = op.operand(0), op.operand(1), op.outputs[0]
    if scales.common_dtype(*sources, result):
        return scales.fused(op, emit(relay.qnn.mul, a, b, *scales.operands(*sources, result)))
    if scales.common_dtype(*sources) != "int16" or not scales.is_8_bit(result):
        return None
    # LiteRT takes these for fractions, whatever their scales.
    product = rounding_shift((a.astype("int32") * b.astype("int32") + 2**14) >> 15, 8)
    return scales.fused(op, (product + result.zero_point).saturated(result.dtype))


@converts(QUANTIZED, "DIV")
def divide(op: Operator, a: Tensor, b: Tensor) -> Tensor | None:
    """Both are shifted up to 31 bits. LiteRT fails on a divisor of zero; here it is one step."""
    left, right, result = op.operand(0), op.operand(1), op.outputs[0]
    if not scales.common_dtype(left, right, result):
        return None
    x, y = scales.steps(a, left, "int64"), scales.steps(b, right, "int64")
    x, y = where(y < 0, -x, x), elementwise("maximum", abs(y), 1)
    room = 31 - elementary.bit_length(elementwise("bitwise_xor", x, x >> 63))
    length = elementary.bit_length(y)
    quotient = high_product(raised(x, room), elementary.reciprocal(raised(y, 31 - length)))
    mantissa, exponent = split_multiplier(scales.gain(result, left) / right.scale)
    amount = (room + length - (exponent + 1)).clip(0, 33)
    steps = rounding_shift(high_product(quotient, mantissa), amount)
    return scales.fused(op, (steps + result.zero_point).saturated(result.dtype))


@converts(QUANTIZED, "SQUARED_DIFFERENCE")
def squared_difference(op: Operator, a: Tensor, b: Tensor) -> Tensor | None:
    result = op.outputs[0]
    if not scales.is_8_bit(*op.inputs, result):
        return None
    common = 2 * float(max(op.operand(0).scale, op.operand(1).scale))
    x, y = _in_units_of(common, 7, op, a, b)
    difference, gain = x - y, common**2 / 2**14 / float(result.scale)
    return rescaled(difference * difference, gain, result.zero_point, result.dtype)


@converts(QUANTIZED, "EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL")
def compare(op: Operator, a: Tensor, b: Tensor) -> Tensor | None:
    """LiteRT compares the real numbers rounded to 256ths, but orders 16-bit ones as stored."""
    if not scales.common_dtype(*op.inputs):
        return None
    if a.dtype == "int16" and op.name not in ("EQUAL", "NOT_EQUAL"):
        return elementwise(BINARY[op.name], a, b)
    return elementwise(BINARY[op.name], *_in_units_of(1, 8, op, a, b))


def _in_units_of(unit: float, bits: int, op: Operator, *operands: Tensor) -> list[Tensor]:
    """The operands as int32 multiples of `unit`, with `bits` fraction bits."""
    return [
        with_headroom(scales.steps(x, op.operand(side)), float(op.operand(side).scale) / unit, bits)
        for side, x in enumerate(operands)
    ]


@converts(QUANTIZED, "MEAN")
def mean(op: Operator, x: Tensor, axes: Tensor) -> Tensor | None:
    source, result = op.operand(0), op.outputs[0]
    if not scales.common_dtype(source, result):
        return None
    if is_free(count := math.prod(x.shape[axis] for axis in reduced_axes(x, axes))):
        raise FreeExtent(count)  # it is part of the multiplier
    means = reduce(op, x.astype("int32"), axes)
    return scales.requantize(means, source.scale, source.zero_point, result)


@converts(QUANTIZED, "SUM")
def total(op: Operator, x: Tensor, axes: Tensor) -> Tensor | None:
    source, result = op.operand(0), op.outputs[0]
    if not scales.common_dtype(source, result):
        return None
    gain = scales.gain(result, source)
    return rescaled(reduce(op, scales.steps(x, source), axes), gain, result.zero_point, x.dtype)


@converts(QUANTIZED, "REDUCE_PROD")
def product(op: Operator, x: Tensor, axes: Tensor) -> Tensor | None:
    """Each partial product is rounded, so the factors are taken one by one."""
    source, result, reduced = op.operand(0), op.outputs[0], reduced_axes(x, axes)
    if not scales.common_dtype(source, result) or not x.size:
        return None
    count = math.prod(x.shape[axis] for axis in reduced)
    others = [axis for axis in range(x.rank) if axis not in reduced]
    rows = x.transpose(*reduced, *others).reshape(count, -1)
    running, *factors = (scales.steps(row, source, "int64") for row in arrays.unstack(rows, 0))
    gain = float(source.scale) / float(result.scale) ** (1 / count)
    for factor in (*factors, 1):
        running = rescaled_wide(running * factor, gain).astype("int32").astype("int64")
    y = (running + result.zero_point).saturated(x.dtype).reshape(*(x.shape[a] for a in others))
    return arrays.unsqueeze(y, reduced) if op.option("KeepDims") else y
