"""Requantization in 32 bits, and narrowing sixteen lanes into one register."""

from collections.abc import Sequence

from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.rescaling import (
    Rescaling,
    Saturation,
    clamped,
    in_registers,
    pairs,
    saturating_add,
)
from tvm_ext.kernels.emit.vectors import (
    Value,
    convert,
    joined,
    lanes_of,
    literal,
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
    registers = zip(*(in_registers(code, value, LANES) for value in named.values()), strict=True)
    results = [code.hold(_scaled(call, how, **dict(zip(named, r, strict=True)))) for r in registers]
    if how.clamp is None:
        return resized(joined(results), lanes)
    # With the zero point at the type's lower end, an unsigned narrow spares the addition.
    flipped = dtype == "int8" and how.zero_point == -128
    narrow = "uint8" if flipped else dtype
    halves = []
    for pair in pairs(results):
        doubled = pick([reinterpret(half, "int16x8") for half in pair], range(1, 16, 2))
        if how.zero_point and not flipped:
            doubled = saturating_add(doubled, literal(2 * how.zero_point, "int16", 8))
        name = "sqrshrn" if narrow == "int8" else "sqrshrun"
        halves.append(call(name, f"{narrow}x8", doubled, call.narrowing_shift(1)))
    value = joined(halves)
    if flipped:
        value = reinterpret(
            value ^ literal(128, narrow, lanes_of(value)), f"int8x{lanes_of(value)}"
        )
    return clamped(value, dtype, how.clamp, lanes)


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


def saturate(call: Instructions, code: Code, how: Saturation, dtype: str, x: Value) -> Value:
    shorts = [call("sqxtn", "int16x4", part) for part in in_registers(code, x, LANES)]
    name = "sqxtn" if dtype == "int8" else "sqxtun"
    words = [joined(pair) for pair in pairs(shorts)]
    if how.zero_point:
        words = [saturating_add(word, literal(how.zero_point, "int16", 8)) for word in words]
    halves = [call(name, f"{dtype}x8", word) for word in words]
    return clamped(joined(halves), dtype, how.clamp, lanes_of(x))


def _number(number: int) -> Value:
    return literal(number, "int32", LANES)
