"""Requantization in 32 bits, and narrowing sixteen lanes into one register."""

from collections.abc import Sequence

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.indices import ceil_div
from tvm_ext.kernels.emit.rescaling import Rescaling
from tvm_ext.kernels.emit.steps import Bounds
from tvm_ext.kernels.emit.vectors import (
    Value,
    convert,
    intrinsic,
    joined,
    lanes_of,
    literal,
    parts,
    pick,
    reinterpret,
    resized,
)
from tvm_ext.kernels.isa.neon.instructions import LANES, Instructions


def rescale(
    call: Instructions, code: Code, how: Rescaling, dtype: str, arguments: Sequence[Value]
) -> Value:
    """sqrdmulh is the first rounding, and a rounding shift the second."""
    lanes, named = lanes_of(arguments[0]), dict(zip(how.names, arguments, strict=True))
    if "nudge" in named:
        named["nudge"] >>= named["first"]
    registers = zip(*(_registers(code, value) for value in named.values()), strict=True)
    results = [code.hold(_scaled(call, how, **dict(zip(named, r, strict=True)))) for r in registers]
    if how.clamp is None:
        return resized(joined(results), lanes)
    # With the zero point at the type's lower end, an unsigned narrow spares the addition.
    flipped = dtype == "int8" and how.zero_point == -128
    narrow = "uint8" if flipped else dtype
    halves = []
    for pair in _pairs(results):
        doubled = pick([reinterpret(half, "int16x8") for half in pair], range(1, 16, 2))
        if how.zero_point and not flipped:
            doubled = _saturating_add(doubled, literal(2 * how.zero_point, "int16", 8))
        name = "sqrshrn" if narrow == "int8" else "sqrshrun"
        halves.append(call(name, f"{narrow}x8", doubled, call.narrowing_shift(1)))
    value = joined(halves)
    if flipped:
        value = reinterpret(
            value ^ literal(128, narrow, lanes_of(value)), f"int8x{lanes_of(value)}"
        )
    return _clamped(value, dtype, how.clamp, lanes)


def _scaled(
    call: Instructions, how: Rescaling, *, x: Value, mantissa: Value, first: Value,
    second: Value | None = None, mask: Value | None = None, nudge: Value | None = None,
) -> Value:  # fmt: skip
    """The result; or for a clamp, twice it less the zero point, unrounded, in the upper halves."""
    left, second = _number(31) - first, _number(0) if second is None else second
    shifted = x << left if how.headroom else call("sqshl", "int32x4", x, left)
    high = call("sqrdmulh", "int32x4", shifted, mantissa)
    if how.away:
        high += x >> 31 if mask is None else (x >> 31) & mask
    if nudge is not None:  # which has a half of its own
        high += nudge - reinterpret(
            literal(1, "uint32", LANES) << convert(second, "uint32") >> 1, "int32x4"
        )
    if how.clamp:
        return call("sqshl", "int32x4", high, _number(17) - second)
    return call("srshl", "int32x4", high, _number(0) - second) + _number(how.zero_point)


def saturate(call: Instructions, code: Code, clamp: Bounds, dtype: str, x: Value) -> Value:
    shorts = [call("sqxtn", "int16x4", part) for part in _registers(code, x)]
    name = "sqxtn" if dtype == "int8" else "sqxtun"
    halves = [call(name, f"{dtype}x8", joined(pair)) for pair in _pairs(shorts)]
    return _clamped(joined(halves), dtype, clamp, lanes_of(x))


def _registers(code: Code, value: Value) -> list[Value]:
    """As int32, in whole vectors."""
    whole = resized(convert(value, "int32"), ceil_div(lanes_of(value), LANES) * LANES)
    return parts(code.hold(whole), LANES)


def _pairs(values: Sequence[Value]) -> list[list[Value]]:
    """An odd last one is paired with itself."""
    return [[values[n], values[min(n + 1, len(values) - 1)]] for n in range(0, len(values), 2)]


def _clamped(value: Value, dtype: str, clamp: Bounds, lanes: int) -> Value:
    limits, (low, high) = np.iinfo(dtype), clamp
    if low > limits.min:
        value = tir.Max(value, literal(low, dtype, lanes_of(value)))
    if high < limits.max:
        value = tir.Min(value, literal(high, dtype, lanes_of(value)))
    return resized(value, lanes)


def _saturating_add(a: Value, b: Value) -> Value:
    return intrinsic("llvm.sadd.sat", a.dtype, a, b)


def _number(number: int) -> Value:
    return literal(number, "int32", LANES)
