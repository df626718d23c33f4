"""Converting a TFLite graph, operator by operator."""

from collections.abc import Mapping, Sequence

import numpy as np
from tvm import relay

from tvm_ext.frontend import limits, shapes
from tvm_ext.frontend.building import function, layer, model_input
from tvm_ext.frontend.errors import refuse_operators
from tvm_ext.frontend.from_tflite import scales
from tvm_ext.frontend.from_tflite.converters import QUANTIZED, REAL, SELECTING
from tvm_ext.frontend.from_tflite.storage import Model, Operator, Slot
from tvm_ext.ir.builder import (
    Tensor,
)
from tvm_ext.ir.quantization import Arithmetic, with_arithmetic
from tvm_ext.support.errors import Error, Unsupported


def convert(content: bytes, given: Mapping[str, Sequence[int]]) -> relay.Function:
    model = Model(content)
    refuse_operators(name for name in model.operator_names if name not in REAL | SELECTING)
    declared = {slot.name: _declared(slot, resized=slot.name in given) for slot in model.inputs}
    if len(declared) != len(model.inputs):
        raise Unsupported("two inputs have the same name, which is not supported")
    values = {
        slot: model_input(slot.name, shape, slot.dtype)
        for slot, shape in zip(model.inputs, shapes.resolve(declared, given), strict=True)
    }
    inputs = list(values.values())

    def value(slot: Slot) -> Tensor:
        if slot not in values:
            values[slot] = _stored(slot)
        return values[slot]

    for op in model.operators():
        with layer(op.outputs[0].name, op.name):
            results = _apply(op, [value(slot) if slot else None for slot in op.inputs])
            for slot, result in zip(op.outputs, results, strict=True):
                if result.dtype != slot.dtype:
                    raise Unsupported(f"a {slot.dtype} result from these operands is not supported")
                values[slot] = result
    main = function(inputs, [value(slot) for slot in model.outputs])
    quantized = any(slot.quantization for slot in values)
    return with_arithmetic(main, Arithmetic.LITERT) if quantized else main


def _declared(slot: Slot, *, resized: bool) -> shapes.Declared:
    """A free batch keeps its stored size unless asked; other stored sizes are placeholders."""
    if len(slot.signature) != len(slot.shape):  # older files do not say what is free
        return [shapes.UNNAMED] * len(slot.shape) if resized else slot.shape
    if not resized and -1 not in slot.signature[1:]:
        return slot.shape
    return [shapes.UNNAMED if extent < 0 else extent for extent in slot.signature]


def _stored(slot: Slot) -> Tensor:
    if slot.data is not None:
        return Tensor.of(slot.data)
    if not slot.is_state and 0 not in slot.shape:
        raise Error(f'nothing in the model computes "{slot.name}"')
    limits.check_shape(slot.shape, elements=limits.MADE_ELEMENTS)
    return Tensor.of(np.full(slot.shape, slot.zero_point if slot.quantization else 0, slot.dtype))


def _apply(op: Operator, inputs: list[Tensor | None]) -> Sequence[Tensor]:
    slots = [slot for slot in (*op.inputs, *op.outputs) if slot]
    found = [slot.quantization for slot in slots if slot.quantization]
    if found and op.name in QUANTIZED and (result := QUANTIZED[op.name](op, *inputs)):
        return _listed(result)
    if op.name in SELECTING and all(found[0].same_as(other) for other in found):
        return _listed(SELECTING[op.name](op, *inputs))
    reals = [
        scales.dequantize(x, slot) if x and slot and slot.quantization else x
        for x, slot in zip(inputs, op.inputs, strict=True)
    ]
    results = _listed((REAL | SELECTING)[op.name](op, *reals))
    return [
        scales.quantize(x, slot) if slot.quantization and x.is_float else x
        for x, slot in zip(results, op.outputs, strict=True)
    ]


def _listed(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result
