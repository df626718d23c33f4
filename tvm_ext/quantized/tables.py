"""LiteRT's functions of one operand: tables of 256 results, or of knots for 16 bits."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, elementwise, emit, where
from tvm_ext.quantized.calls import QnnCall, Rule, is_8_bit, scalars
from tvm_ext.quantized.integers import centred
from tvm_ext.support import fixed_point
from tvm_ext.support.fixed_point import high_product, round_half_away, rounding_shift, saturate

# (stored values, zero point, scale, the result's scale) -> results less their zero point
Function = Callable[[np.ndarray, int, np.ndarray, np.ndarray], np.ndarray]
Real = Callable[[np.ndarray], np.ndarray]
_ONE = np.float32(1)


def look_up(x: Tensor, function: Function, parameters: Sequence[np.ndarray]) -> Tensor:
    scale, zero_point, out_scale, out_zero = parameters
    info = np.iinfo(x.dtype)
    with np.errstate(all="ignore"):
        steps = function(np.arange(info.min, info.max + 1), int(zero_point), scale, out_scale)
    table = Tensor.of(np.clip(steps + int(out_zero), info.min, info.max), x.dtype)
    return emit(relay.take, table, centred(x, info.min), axis=0)


def regridded(q: np.ndarray, zero: int, scale: np.ndarray, out_scale: np.ndarray) -> np.ndarray:
    ratio = scale * (_ONE / out_scale)
    return round_half_away(q.astype("float32") * ratio + np.float32(-zero) * ratio)


def sampled(real: Real) -> Function:
    """`real` takes and gives float32."""

    def function(q: np.ndarray, zero: int, scale: np.ndarray, out_scale: np.ndarray) -> np.ndarray:
        steps = real(scale * (q - zero).astype("float32")) * (_ONE / out_scale)
        return round_half_away(steps.clip(-(2**16), 2**16))

    return function


def in_double(real: Real) -> Real:
    """A function of float32, computed in float64, where the library's last bit does not matter."""
    return lambda x: real(x.astype("float64")).astype("float32")


def knots(real: Real, scale: Any, out_scale: Any, zero_point: int = 0) -> np.ndarray:
    """513 results over the range of int16, in the precision of the scales.

    Each is moved by half of the error that the line to the next has at its middle.
    """
    number = np.asarray(scale).dtype.type
    low, high = scale * number(-32768 - zero_point), scale * number(32767 - zero_point)
    step, gain = (high - low) / 512, 65536 / (out_scale * 32767 - out_scale * -32768)
    at = low + np.arange(513, dtype=number) * step
    with np.errstate(all="ignore"):
        values, middles, last = (
            (real(x) * gain).clip(-(2**30), 2**30) for x in (at, at[:-1] + step / 2, high[None])
        )
    rounded = round_half_away(values[:-1])
    error = round_half_away((values[1:] + rounded) / 2) - round_half_away(middles)
    return saturate(np.append(rounded - round_half_away(error / 2), round_half_away(last)), 16)


def interpolated(x: Tensor, table: np.ndarray) -> Tensor:
    """The function with these `knots` at 16-bit values, from and to int32."""
    table = table.astype("int64")
    start, rise = _segment(table[:-1], np.diff(table).astype("int16"), x + 2**15, 7)
    return start + ((rise + 64) >> 7)


def wide_logistic(x: Tensor, scale: float, *, as_tanh: bool) -> Tensor:
    """Of int16 values, with 15 fraction bits. Both functions share knots that are 1/24 apart."""
    gain, exponent = scale * 4096 * 3, math.log2(scale * 4096)
    if abs(exponent - round(exponent)) < 1e-3 and 0 <= round(exponent) <= as_tanh:
        gain = 3 << round(exponent)
    amount = min(max(math.floor(math.log2(32767 / gain)), 0), 31)
    t = (x.astype("int32") * int(gain * 2**amount) + (1 << amount >> 1)) >> amount
    bits, table = 8 if as_tanh else 9, _logistic_knots()
    rises, last = np.diff(table, append=table[-1]), 255 << bits
    table[-1] -= not as_tanh  # past the last knot, the logistic stays under one
    start, rise = _segment(table, rises, elementwise("minimum", abs(t), last), bits)
    upper = start * 2**bits + rise
    if as_tanh:
        return (where(t < 0, 2**23 + 127 - upper, upper + (128 - 2**23)) >> 8).astype("int16")
    return (where(t < 0, 2**25 + 511 - upper, upper + 512) >> 10).astype("int16")


def _logistic_knots() -> np.ndarray:
    """From zero on, with 16 fraction bits; moved as those of `knots` are, but rounded once."""
    exact = 2**16 / (1 + np.exp(-np.arange(511) / 48))
    ends, middles = exact[::2], exact[1::2]
    moved = ends[:-1] + (middles - (ends[:-1] + ends[1:]) / 2) / 2
    return np.append(np.round(moved), 2**16 - 1).astype("int64")


def _segment(starts: np.ndarray, rises: np.ndarray, x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The start of the segment that `x` lies in, and its rise times the low `bits` of `x`."""
    start, rise = (
        emit(relay.take, Tensor.of(table, "int32"), x >> bits, axis=0) for table in (starts, rises)
    )
    return start, rise * elementwise("bitwise_and", x, 2**bits - 1)


def _logistic(x: np.ndarray) -> np.ndarray:
    return _ONE / (_ONE + in_double(np.exp)(-x))


def _leaky_relu(
    alpha: float, q: np.ndarray, zero: int, scale: np.ndarray, out_scale: np.ndarray
) -> np.ndarray:
    gains = float(scale) / float(out_scale) * np.array([1, abs(alpha)])
    above, below = (fixed_point.scale(q - zero, float(gain)) for gain in gains)
    return np.where(q >= zero, above, -below if alpha < 0 else below)


def _hard_swish(q: np.ndarray, zero: int, scale: np.ndarray, out_scale: np.ndarray) -> np.ndarray:
    """In 16 bits: `x` times a gate that maps [-3, 3] to [0, 1]."""
    x, fine_scale = (q - zero) << 7, scale / np.float32(128)
    gain, exponent = _split_to_16_bits(fine_scale / np.float32(3 / 32768))
    gate = high_product(saturate(x << max(exponent - 1, 0), 16), gain, 16)
    gate = saturate(gate << 1, 16) if exponent > 0 else rounding_shift(gate, -exponent)
    gain, exponent = _split_to_16_bits(fine_scale / out_scale)
    product = np.trunc(((gate + 2**15) >> 1) * high_product(x, gain, 16) / 2**15).astype("int64")
    return rounding_shift(product << max(exponent, 0), max(-exponent, 0))


def _split_to_16_bits(real: np.ndarray) -> tuple[int, int]:
    mantissa, exponent = fixed_point.split_multiplier(real)
    return int(saturate((mantissa + 2**15) >> 16, 16)), int(exponent)


def _unary(call: QnnCall) -> Tensor | None:
    parameters = scalars(*call.node.inputs[1:])
    if parameters is None or not is_8_bit(call.node):
        return None
    if call.node.op == "qnn.leaky_relu":
        function: Function = functools.partial(_leaky_relu, call.node.attrs["alpha"])
    else:
        function = _FUNCTIONS[str(call.node.op)]
    return look_up(call.operand(0), function, parameters)


_FUNCTIONS: dict[str, Function] = {
    "qnn.hardswish": _hard_swish,
    "qnn.sigmoid": sampled(_logistic),
    "qnn.tanh": sampled(in_double(np.tanh)),
}
RULES: dict[str, Rule] = dict.fromkeys([*_FUNCTIONS, "qnn.leaky_relu"], _unary)
