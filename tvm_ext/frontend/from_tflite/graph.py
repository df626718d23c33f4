"""Converting a TFLite graph, operator by operator."""

from collections.abc import Mapping, Sequence

import numpy as np
from tvm import relay

from tvm_ext.frontend import limits, shapes
from tvm_ext.frontend.building import function, layer, model_inputs
from tvm_ext.frontend.errors import refuse_operators
from tvm_ext.frontend.fixing import Fixed
from tvm_ext.frontend.from_tflite import hybrid, scales
from tvm_ext.frontend.from_tflite.converters import (
    COMPLEX,
    CONTROL,
    KNOWN,
    QUANTIZED,
    REAL,
    SELECTING,
)
from tvm_ext.frontend.from_tflite.source import SourceKeeper
from tvm_ext.frontend.from_tflite.storage import Model, Operator, Slot, Subgraph
from tvm_ext.frontend.from_tflite.variables import Variables
from tvm_ext.ir.builder import Tensor, supported
from tvm_ext.ir.quantization import Arithmetic, with_arithmetic
from tvm_ext.support.errors import Error, Unsupported


def convert(
    content: bytes, given: Mapping[str, Sequence[int]], signature: str | None, fixed: Fixed
) -> relay.Function:
    model = Model(content)
    key = model.entry_point(signature)
    graph = model.subgraph(0 if key is None else model.signatures[key].subgraph)
    declared = {slot.name: _declared(slot, resized=slot.name in given) for slot in graph.inputs}
    _refuse_unknown(graph)
    if len(declared) != len(graph.inputs):
        raise Unsupported("two inputs have the same name, which is not supported")
    inputs = model_inputs(declared, [slot.dtype for slot in graph.inputs], given, fixed)
    for slot in graph.outputs:
        supported(slot.dtype)
    walk = _Walk(model, sources := SourceKeeper(model, graph))
    names = [slot.name for slot in graph.outputs]
    main = sources.attached(function(inputs, walk.through(graph, [*inputs.values()]), names))
    return with_arithmetic(main, Arithmetic.LITERT) if walk.met_scales else main


class _Walk:
    """One conversion of a model. Subgraphs are inlined where they are called."""

    def __init__(self, model: Model, sources: SourceKeeper) -> None:
        self._sources = sources
        self._model, self._nesting, self._layers = model, 0, 0
        self.variables = Variables()
        self.met_scales = False

    def run(self, subgraph: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self._nesting >= limits.NESTING:
            raise Unsupported(f"subgraphs are nested over {limits.NESTING} deep")
        _refuse_unknown(graph := self._model.subgraph(subgraph))
        self._nesting += 1
        results = self.through(graph, inputs)
        self._nesting -= 1
        return results

    def operators(self, subgraph: int) -> list[str]:
        return self._model.subgraph(subgraph).operator_names

    def through(self, graph: Subgraph, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._layers += len(graph.operator_names)
        if self._layers > limits.LAYERS:
            raise Unsupported(f"the model has over {limits.LAYERS:,} layers")
        values = dict(zip(graph.inputs, inputs, strict=True))

        def value(slot: Slot) -> Tensor:
            if slot not in values:
                values[slot] = _stored(slot)
            return values[slot]

        operators = graph.operators()
        limits.check_paths((_layer_name(op), op.inputs, op.outputs) for op in operators)
        for op in map(hybrid.with_signed_weights, operators):
            number = self._sources.next_number()
            with layer(_layer_name(op), op.name, number):
                operands = [value(slot) if slot else None for slot in op.inputs]
                values |= self._sources.keep(number, op, operands, self._layer(op, operands))
        results = [value(slot) for slot in graph.outputs]
        self.met_scales |= any(slot.quantization for slot in values)
        return results

    def _layer(self, op: Operator, inputs: list[Tensor | None]) -> dict[Slot, Tensor]:
        results = CONTROL[op.name](op, self, *inputs) if op.name in CONTROL else _apply(op, inputs)
        op.options.refuse_unread()
        written = dict(zip(_written(op, results), results, strict=True))
        for slot, result in written.items():
            if result.dtype != slot.held_as:
                raise Unsupported(f"a {slot.dtype} result from these operands is not supported")
        return written


def _layer_name(op: Operator) -> str:
    return op.outputs[0].name if op.outputs else op.name


def _refuse_unknown(graph: Subgraph) -> None:
    refuse_operators(name for name in graph.operator_names if name not in KNOWN)


def _written(op: Operator, results: Sequence[Tensor]) -> Sequence[Slot]:
    """A recurrent layer gives the new values of its states after its outputs."""
    states = [slot for slot in op.inputs if slot and slot.is_state]
    return (*op.outputs, *states) if len(results) > len(op.outputs) else op.outputs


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
    if any(slot and slot.dtype == "complex64" for slot in (*op.inputs, *op.outputs)):
        if op.name in COMPLEX:
            return _listed(COMPLEX[op.name](op, *inputs))
        if op.name not in SELECTING:
            raise Unsupported("complex numbers are not supported here")
    has_scales = any(slot and slot.quantization for slot in (*op.inputs, *op.outputs))
    if has_scales and op.name in QUANTIZED and (result := QUANTIZED[op.name](op, *inputs)):
        return _listed(result)
    if op.name in SELECTING:
        return _listed(SELECTING[op.name](op, *inputs))
    if op.name not in REAL:
        raise Unsupported("these types of operands are not supported")
    reals = [
        scales.dequantize(x, slot) if x and slot and slot.quantization else x
        for x, slot in zip(inputs, op.inputs, strict=True)
    ]
    results = _listed(REAL[op.name](op, *reals))
    return [
        scales.quantize(x, slot) if slot.quantization and x.is_float else x
        for x, slot in zip(results, _written(op, results), strict=True)
    ]


def _listed(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result
