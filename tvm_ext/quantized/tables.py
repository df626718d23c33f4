"""LiteRT's 8-bit functions of one operand, as tables of 256 results."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, emit
from tvm_ext.quantized.calls import QnnCall, Rule, is_8_bit, scalars
from tvm_ext.quantized.integers import centred
from tvm_ext.support import fixed_point
from tvm_ext.support.fixed_point import high_product, round_half_away, rounding_shift, saturate

# (stored values, zero point, scale, the result's scale) -> results less their zero point
Function = Callable[[np.ndarray, int, np.ndarray, np.ndarray], np.ndarray]
_ONE = np.float32(1)


def look_up(x: Tensor, function: Function, parameters: Sequence[np.ndarray]) -> Tensor:
    scale, zero_point, out_scale, out_zero = parameters
    info = np.iinfo(x.dtype)
    with np.errstate(over="ignore"):
        steps = function(np.arange(info.min, info.max + 1), int(zero_point), scale, out_scale)
    table = Tensor.of(np.clip(steps + int(out_zero), info.min, info.max), x.dtype)
    return emit(relay.take, table, centred(x, info.min), axis=0)


def regridded(q: np.ndarray, zero: int, scale: np.ndarray, out_scale: np.ndarray) -> np.ndarray:
    ratio = scale * (_ONE / out_scale)
    return round_half_away(q.astype("float32") * ratio + np.float32(-zero) * ratio)


def _sampled(real: Callable[[np.ndarray], np.ndarray]) -> Function:
    def function(q: np.ndarray, zero: int, scale: np.ndarray, out_scale: np.ndarray) -> np.ndarray:
        # In float64 the library's own last bit does not matter.
        x = (scale * (q - zero).astype("float32")).astype("float64")
        return round_half_away(real(x).astype("float32") * (_ONE / out_scale))

    return function


def _logistic(x: np.ndarray) -> np.ndarray:
    return _ONE / (_ONE + np.exp(-x).astype("float32"))


def _leaky_relu(
    alpha: float, q: np.ndarray, zero: int, scale: np.ndarray, out_scale: np.ndarray
) -> np.ndarray:
    gains = scale / out_scale, scale * np.float32(alpha) / out_scale
    return np.where(q >= zero, *(fixed_point.scale(q - zero, float(gain)) for gain in gains))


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
    "qnn.sigmoid": _sampled(_logistic),
    "qnn.tanh": _sampled(np.tanh),
}
RULES: dict[str, Rule] = dict.fromkeys([*_FUNCTIONS, "qnn.leaky_relu"], _unary)
