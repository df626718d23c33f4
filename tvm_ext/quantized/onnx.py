"""The qnn operators as ONNX defines them: scales apply in float32, and halves round to even."""

from tvm_ext.ir.builder import Tensor, round_half_even
from tvm_ext.quantized.calls import QnnCall, Rule


def _rounded(steps: Tensor, zero_point: Tensor, dtype: str) -> Tensor:
    return (round_half_even(steps) + zero_point.astype("float32")).saturated(dtype)


def _quantize(call: QnnCall) -> Tensor:
    return _rounded(call.operand(0) / call.along_axis(1), call.along_axis(2), call.dtype)


def _requantize(call: QnnCall) -> Tensor:
    sums = (call.operand(0).astype("int32") - call.along_axis(2)).astype("float32")
    return _rounded(sums * (call.along_axis(1) / call.operand(3)), call.operand(4), call.dtype)


RULES: dict[str, Rule] = {"qnn.quantize": _quantize, "qnn.requantize": _requantize}
