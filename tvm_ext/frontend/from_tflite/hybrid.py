"""Hybrid layers: float activations, which LiteRT puts on an 8-bit grid to meet 8-bit weights."""

import dataclasses

import numpy as np
from tvm import relay

from tvm_ext.frontend.from_tflite.storage import Operator, Slot
from tvm_ext.ir.builder import Tensor, elementwise, emit, where

_LAYERS = frozenset(
    (
        *("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED"),
        *("LSTM", "RNN", "SVDF", "TRANSPOSE_CONV"),
        *(f"{way}DIRECTIONAL_SEQUENCE_{cell}" for way in ("UNI", "BI") for cell in ("LSTM", "RNN")),
    )
)


def is_hybrid(op: Operator) -> bool:
    has_integers = any(slot and slot.quantization for slot in op.inputs)
    return has_integers and op.name in _LAYERS and op.outputs[0].dtype.startswith("float")


def with_signed_weights(op: Operator) -> Operator:
    """LiteRT reads their bytes as int8 around zero, whatever type and zero point the file says."""
    if not is_hybrid(op):
        return op
    return dataclasses.replace(op, inputs=tuple(slot and _signed(slot) for slot in op.inputs))


def _signed(slot: Slot) -> Slot:
    if slot.quantization is None or slot.data is None or slot.data.itemsize > 1:
        return slot
    if slot.dtype == "int8" and not slot.zero_point.any():
        return slot
    centred = dataclasses.replace(slot.quantization, zero_point=np.zeros((), "int32"))
    return dataclasses.replace(
        slot, dtype="int8", quantization=centred, data=slot.data.view("int8")
    )


def snapped_rows(op: Operator, x: Tensor) -> Tensor:
    """The rows that the operator multiplies with its weights, if it is hybrid or not."""
    if not is_hybrid(op):
        return x
    symmetric = not op.option("AsymmetricQuantizeInputs")
    return snapped(x.reshape(-1, x.shape[-1]), symmetric=symmetric).reshape(*x.shape)


def snapped(x: Tensor, *, symmetric: bool) -> Tensor:
    """Each batch entry on its own 8-bit grid, where LiteRT puts it before a hybrid layer."""
    axes = list(range(1, x.rank))
    low = elementwise("minimum", emit(relay.min, x, axes, keepdims=True), 0)
    high = elementwise("maximum", emit(relay.max, x, axes, keepdims=True), 0)
    span = elementwise("maximum", -low, high) if symmetric else high - low
    span = where(span > 0, span, 1)
    if symmetric:
        return _level(x * (x.like(127) / span)) * (span / 127)
    step = span / 255
    zero = _level(-128 - low / step)
    return (_level(zero + x * (x.like(1) / step)) - zero) * step


def _level(steps: Tensor) -> Tensor:
    """It passes through int8, so that `FuseQdq` can hand it to an integer product."""
    return elementwise("round", steps).astype("int32").saturated("int8").astype("float32")
