"""A region as a TFLite model.

An operator is copied from its source layer if it has one, and else read from its Relay.
"""

from collections.abc import Sequence

from tvm import relay

from tvm_ext.backends.backend import walk_region
from tvm_ext.backends.ethos_u.chains.layer import offset_of
from tvm_ext.backends.ethos_u.chains.writing import ChainWriter
from tvm_ext.backends.ethos_u.draft import Draft
from tvm_ext.backends.ethos_u.model import Model, Operator, SharedScale, Tensor, shifted
from tvm_ext.ir.graph import Node
from tvm_ext.ir.source_layers import Quantization, SourceLayer, SourceTensor, source_layers


def to_model(region: relay.Function) -> Model:
    draft = Draft()
    chains, copier = ChainWriter(draft), _Copier(draft)

    def add(call: Node, first: Node, variables: dict[Node, Tensor]) -> Tensor | Sequence[Tensor]:
        draft.call += 1
        if not (sources := source_layers(call.expr.op)):
            return chains.add(call, first, variables)
        results = copier.add(sources[0], list(variables.values()))
        return results if isinstance(call.type, tuple) else results[0]

    types = [var.checked_type for var in region.params]
    inputs = [draft.tensor("input", t.concrete_shape, str(t.dtype)) for t in types]
    outputs = walk_region(region, inputs, add, lambda node: draft.constant(node.value))
    chains.finish()
    return draft.finished(inputs, outputs)


class _Copier:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._constants: dict[int, Tensor] = {}  # by `SourceTensor.index`

    def add(self, layer: SourceLayer, arguments: list[Tensor]) -> list[Tensor]:
        given = {}
        for position, argument in zip(layer.reads, arguments, strict=True):
            source = layer.inputs[position]
            assert source is not None
            self._draft.require_scale(argument, _as_signed(source))
            argument.scale.may_lack = source.quantization is None
            given[source.index] = argument
        inputs = (given.get(x.index) or self._stored(x) if x else None for x in layer.inputs)
        operator = Operator(
            name=layer.operator,
            version=layer.version,
            inputs=tuple(inputs),
            outputs=tuple(map(self._like, layer.outputs)),
            intermediates=tuple(map(self._like, layer.intermediates)),
            options_table=layer.options_table,
            options=layer.options,
            call=self._draft.call,
        )
        self._draft.operators.append(operator)
        return [operator.outputs[position] for position in layer.writes]

    def _stored(self, source: SourceTensor) -> Tensor:
        if source.index not in self._constants:
            self._constants[source.index] = self._like(source)
        return self._constants[source.index]

    def _like(self, source: SourceTensor) -> Tensor:
        scale = SharedScale(_as_signed(source), may_lack=True)
        tensor = self._draft.tensor(source.name, source.shape, source.dtype, scale)
        tensor.data, tensor.is_state = source.data, source.is_state
        return tensor


def _as_signed(source: SourceTensor) -> Quantization | None:
    return source.quantization and shifted(source.quantization, -offset_of(source.dtype))
