"""Between a quantized tensor's integers and the real numbers that they stand for."""

import math

import numpy as np
from tvm import relay

from tvm_ext.frontend.from_tflite.storage import Operator, Slot
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    emit,
)
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.ir.quantized_arrays import LEVEL_DTYPES, QuantizedArray, QuantizedConstant
from tvm_ext.quantized.integers import centred
from tvm_ext.support.errors import Unsupported
from tvm_ext.support.fixed_point import activation_steps

NO_ACTIVATION, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)  # the schema's ActivationFunctionType
BOUNDS = {RELU: (0, np.inf), RELU_N1_TO_1: (-1, 1), RELU6: (0, 6)}


def operands(*slots: Slot) -> list[Tensor]:
    """The scale and the zero point of each, as qnn operators take them."""
    return [Tensor.of(part) for slot in slots for part in (slot.scale, slot.zero_point)]


def _axis(slot: Slot) -> int:
    return slot.quantization.axis if slot.quantization and slot.scale.ndim else -1


def dequantize(x: Tensor, slot: Slot) -> Tensor:
    if x.array is None:
        return emit(relay.qnn.dequantize, x, *operands(slot), axis=_axis(slot))
    if x.rank > 1 and x.size and x.dtype in LEVEL_DTYPES:
        weight = QuantizedArray.of(x.array, slot.scale, slot.zero_point, x.axis(_axis(slot)))
        return QuantizedConstant(weight)
    scale, zero_point = (p.along(_axis(slot), x) if p.rank else p for p in operands(slot))
    return (x.astype("float32") - zero_point.astype("float32")) * scale


def quantize(x: Tensor, slot: Slot) -> Tensor:
    return emit(relay.qnn.quantize, x, *operands(slot), axis=_axis(slot), out_dtype=slot.dtype)


def requantize(x: Tensor, scale: np.ndarray, zero_point: np.ndarray | int, result: Slot) -> Tensor:
    source = Tensor.of(scale, "float32"), Tensor.of(zero_point, "int32")
    axis = x.rank - 1
    return emit(relay.qnn.requantize, x, *source, *operands(result), axis, out_dtype=result.dtype)


def activate(x: Tensor, kind: int) -> Tensor:
    if kind == NO_ACTIVATION:
        return x
    if kind in (RELU, TANH):
        return elementwise("nn.relu" if kind == RELU else "tanh", x)
    return x.clip(*_bounds(kind))


def fused(op: Operator, x: Tensor) -> Tensor:
    """The operator's own activation, on real numbers or on its quantized result."""
    kind = op.option("FusedActivationFunction")
    if x.is_float or op.outputs[0].quantization is None:
        return activate(x, kind)
    return x if kind == NO_ACTIVATION else clamp(x, _bounds(kind), op.outputs[0])


def clamp(x: Tensor, bounds: tuple[float, float], slot: Slot) -> Tensor:
    """Clip a quantized tensor between two real numbers."""
    info = np.iinfo(x.dtype)
    low, high = activation_steps(bounds, slot.scale, slot.zero_point, x.dtype)
    return x if (low, high) == (info.min, info.max) else x.clip(low, high)


def _bounds(kind: int) -> tuple[float, float]:
    if kind not in BOUNDS:
        raise Unsupported(f"fused activation number {kind} is not supported")
    return BOUNDS[kind]


def is_8_bit(*slots: Slot | None) -> bool:
    """Whether these are all int8 or all uint8, and have scales."""
    return common_dtype(*slots) in BYTE_DTYPES


def common_dtype(*slots: Slot | None) -> str | None:
    """That of 8-bit or 16-bit tensors, if they agree in it and all have scales."""
    dtypes = {slot.dtype if slot and slot.quantization else None for slot in slots}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= {*BYTE_DTYPES, "int16"} else None


def steps(x: Tensor, slot: Slot, dtype: str = "int32") -> Tensor:
    """How far stored integers are from their zero point."""
    return centred(x, slot.zero_point, dtype)


def gain(result: Slot, *sources: Slot) -> np.ndarray:
    """From the steps of a product of the sources to those of the result, in float64."""
    return math.prod(slot.scale.astype("float64") for slot in sources) / result.scale


def unfused(x: Tensor) -> Tensor:
    """A float32 product, rounded here. LLVM would merge it with a sum, and round only that."""
    return x.clip(-(2.0**100), 2.0**100)
