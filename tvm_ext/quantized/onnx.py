"""The qnn operators as ONNX defines them: scales apply in float32, and halves round to even.

Where the definition leaves the order of the float operations open, it is ONNX Runtime's.
"""

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, elementwise, emit, round_half_even
from tvm_ext.ir.convolutions import read_pool
from tvm_ext.quantized.calls import QnnCall, Rule, constants, is_8_bit, scalars, with_attrs_of
from tvm_ext.quantized.integers import centred, compact

_BEYOND_16_BITS = 2.0**17
_WITHIN_INT32 = 0.99 * 2**31


def rounded(steps: Tensor, zero_point: Tensor | int, dtype: str, reach: float = np.inf) -> Tensor:
    """`round(steps) + zero_point`, saturated. `reach` bounds the size of the steps."""
    zero = zero_point if isinstance(zero_point, Tensor) else Tensor.of(zero_point)
    if np.dtype(dtype).itemsize > 2:
        return (round_half_even(steps) + zero.astype("float32")).saturated(dtype)
    if not reach < _WITHIN_INT32:
        steps = steps.clip(-_BEYOND_16_BITS, _BEYOND_16_BITS)
    whole = round_half_even(steps).astype("int32")
    is_zero = zero.array is not None and not zero.array.any()
    return (whole if is_zero else whole + zero.astype("int32")).saturated(dtype)


def _quantize(call: QnnCall) -> Tensor:
    return rounded(call.operand(0) / call.along_axis(1), call.along_axis(2), call.dtype)


def _requantize(call: QnnCall) -> Tensor:
    x, zero, gain = call.operand(0), call.along_axis(2), call.along_axis(1) / call.operand(3)
    wide = x.astype("int32") - zero if zero.array is None else centred(x, zero.array)
    reach = np.inf
    if gain.array is not None and constants(call.node.inputs[2]):
        reach = float(np.abs(gain.array).max()) * 2.0 ** min(8 * np.dtype(x.dtype).itemsize, 31)
        gain = Tensor.of(compact(gain.array))
    return rounded(wide.astype("float32") * gain, call.operand(4), call.dtype, reach)


def _binary(call: QnnCall) -> Tensor | None:
    parameters = scalars(*call.node.inputs[2:])
    if parameters is None or not is_8_bit(*call.node.inputs[:2]):
        return None
    (*scales, scale), (*zeros, zero) = parameters[::2], map(int, parameters[1::2])
    a, b = call.operand(0), call.operand(1)
    if call.node.op == "qnn.mul":
        gain = scales[0] * scales[1] / scale
        product = _steps(a, zeros[0]) * _steps(b, zeros[1]) * gain
        return rounded(product, zero, call.dtype, float(gain) * 2**16)
    gains = scales[0] / scale, scales[1] / (scale if call.node.op == "qnn.add" else -scale)
    reach = float(np.abs(gains).sum()) * 2**9
    if reach > _BEYOND_16_BITS:  # the constant below would cancel, and take the small terms along
        total = _steps(a, zeros[0]) * gains[0] + _steps(b, zeros[1]) * gains[1]
        return rounded(total, zero, call.dtype, reach)
    fixed = np.float32(zero) - (gains[0] * np.float32(zeros[0]) + gains[1] * np.float32(zeros[1]))
    return rounded(
        _steps(a, 0) * gains[0] + (_steps(b, 0) * gains[1] + fixed), 0, call.dtype, reach
    )


def _steps(x: Tensor, zero: int) -> Tensor:
    return centred(x, zero).astype("float32")


def _unary(call: QnnCall) -> Tensor | None:
    parameters = scalars(*call.node.inputs[1:])
    if parameters is None or not is_8_bit(call.node):
        return None
    scale, zero, out_scale, out_zero = parameters
    real, gain = _steps(call.operand(0), int(zero)) * scale, np.float32(1) / out_scale
    if call.node.op == "qnn.leaky_relu":
        result = emit(relay.nn.leaky_relu, real, call.node.attrs["alpha"])
        return rounded(result * gain, int(out_zero), call.dtype)
    result = elementwise(str(call.node.op).removeprefix("qnn."), real)
    return rounded(result * gain, int(out_zero), call.dtype, float(gain))


def _average_pool(call: QnnCall) -> Tensor | None:
    parameters, pool = scalars(*call.node.inputs[1:]), read_pool(call.node)
    if parameters is None or pool is None or not is_8_bit(call.node):
        return None
    scale, zero, out_scale, out_zero = parameters
    x, taps = call.operand(0), pool.window.taps
    if pool.is_global and taps < 2**23:
        total = emit(relay.sum, x.astype("int32"), pool.data.axes[2:], keepdims=True)
        steps = _steps(total, int(zero) * taps) * (scale / (out_scale * np.float32(taps)))
    else:
        steps = with_attrs_of(call.node, "nn.avg_pool2d", _steps(x, int(zero))) * (
            scale / out_scale
        )
    return rounded(steps, int(out_zero), call.dtype, float(scale / out_scale) * 2**8)


RULES: dict[str, Rule] = {
    "qnn.avg_pool2d": _average_pool,
    "qnn.quantize": _quantize,
    "qnn.requantize": _requantize,
    **dict.fromkeys(("qnn.add", "qnn.subtract", "qnn.mul"), _binary),
    **dict.fromkeys(("qnn.sigmoid", "qnn.tanh", "qnn.leaky_relu"), _unary),
}
