"""A region as a TFLite model, in plain data.

An operator is copied from its source layer if it has one, and else read from its Relay.
Relay gives scales to operators, and TFLite to tensors. A tensor therefore takes the scale of the
first operator that names one, and shares it with the results of pools, reshapes and clips.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tflite
from tvm import relay

from tvm_ext.backends.backend import walk_region
from tvm_ext.backends.ethos_u.layers import FULL_RANGE, Layer, Operand, read_layer
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.source_layers import Quantization, SourceLayer, SourceTensor, source_layers
from tvm_ext.support.fixed_point import activation_steps

_FUSES_ACTIVATION = {
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("ADD", "SUB", "MUL"),
}
# For each operator that is read from Relay: its table of options, and the version that takes int8.
_OPERATORS = {
    "ADD": ("AddOptions", 2),
    "AVERAGE_POOL_2D": ("Pool2DOptions", 2),
    "CONV_2D": ("Conv2DOptions", 3),
    "DEPTHWISE_CONV_2D": ("DepthwiseConv2DOptions", 3),
    "FULLY_CONNECTED": ("FullyConnectedOptions", 4),
    "MAXIMUM": ("MaximumMinimumOptions", 2),
    "MAX_POOL_2D": ("Pool2DOptions", 2),
    "MEAN": ("ReducerOptions", 2),
    "MINIMUM": ("MaximumMinimumOptions", 2),
    "MUL": ("MulOptions", 2),
    "PAD": ("PadOptions", 2),
    "QUANTIZE": ("QuantizeOptions", 2),
    "RESHAPE": (None, 1),
    "SOFTMAX": ("SoftmaxOptions", 2),
    "SUB": ("SubOptions", 2),
}
_ACTIVATIONS = {
    tflite.ActivationFunctionType.RELU: (0, np.inf),
    tflite.ActivationFunctionType.RELU6: (0, 6),
    tflite.ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
}


@dataclass
class SharedScale:
    quantization: Quantization | None = None
    may_lack: bool = False  # the source file gave it none


@dataclass(eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: SharedScale
    data: np.ndarray | None = None
    is_state: bool = False

    @property
    def is_quantized(self) -> bool:
        needs_scale = self.dtype == "int8" and not self.scale.may_lack
        return needs_scale or self.scale.quantization is not None

    @property
    def quantization(self) -> Quantization:
        return self.scale.quantization or Quantization((1.0,), 0)


@dataclass(frozen=True, kw_only=True)
class Operator:
    name: str
    version: int
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...] = ()
    options_table: str | None
    options: Mapping[str, Any]
    call: int  # the position of the composite that it comes from


@dataclass
class Model:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    refusals: dict[int, str] = field(default_factory=dict)  # calls that TFLite cannot express

    @staticmethod
    def simplest() -> "Model":
        """One that any Ethos-U runs."""
        scale = SharedScale(Quantization((1.0,), 0))
        x, y = (Tensor(name, (1, 1, 1, 1), "int8", scale) for name in "xy")
        return Model([x], [y], [_operator("ADD", (x, x), y, {}, call=0)])

    def up_to(self, last: int) -> "Model":
        """The operators up to this position, with what they leave unread as the outputs."""
        operators = self.operators[: last + 1]
        read = {x for operator in operators for x in operator.inputs}
        results = [x for op in operators for x in op.outputs if x in self.outputs or x not in read]
        return Model([x for x in self.inputs if x in read], results, operators)


def to_model(region: relay.Function) -> Model:
    writer = _Writer()
    model = writer.model
    types = [var.checked_type for var in region.params]
    model.inputs = [writer.tensor("input", t.concrete_shape, str(t.dtype)) for t in types]
    model.outputs = walk_region(region, model.inputs, writer.add, writer.folded)
    for call, data, value in writer.pads:
        data.scale.quantization = data.scale.quantization or Quantization((1.0,), value)
        if data.quantization.zero_point != value:
            model.refusals[call] = "it pads with another value than the zero point"
    return model


class _Writer:
    def __init__(self) -> None:
        self.model = Model()
        self.pads: list[tuple[int, Tensor, int]] = []  # the call, its input, and what it pads with
        self._names: set[str] = set()
        self._constants: dict[int, Tensor] = {}  # by `SourceTensor.index`
        self._call = -1

    def tensor(
        self, name: str, shape: tuple[int, ...], dtype: str, scale: SharedScale | None = None
    ) -> Tensor:
        return Tensor(self._unique(name), tuple(shape), dtype, scale or SharedScale())

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += f"#{len(self._names)}"
        self._names.add(name)
        return name

    def folded(self, node: Node) -> Tensor:
        return self._constant(node.value)

    def add(
        self, call: Node, first: Node, variables: dict[Node, Tensor]
    ) -> Tensor | Sequence[Tensor]:
        self._call += 1
        if sources := source_layers(call.expr.op):
            results = self._copy(sources[0], list(variables.values()))
            return results if isinstance(call.type, tuple) else results[0]
        return self._read(call, first, variables)

    def _copy(self, layer: SourceLayer, arguments: list[Tensor]) -> list[Tensor]:
        given = {}
        for position, argument in zip(layer.reads, arguments, strict=True):
            source = layer.inputs[position]
            assert source is not None
            given[source.index] = self._with_scale(argument, source.quantization)
            argument.scale.may_lack = source.quantization is None
        inputs = (x and (given.get(x.index) or self._stored(x)) for x in layer.inputs)
        operator = Operator(
            name=layer.operator,
            version=layer.version,
            inputs=tuple(inputs),
            outputs=tuple(map(self._like, layer.outputs)),
            intermediates=tuple(map(self._like, layer.intermediates)),
            options_table=layer.options_table,
            options=layer.options,
            call=self._call,
        )
        self.model.operators.append(operator)
        return [operator.outputs[position] for position in layer.writes]

    def _stored(self, source: SourceTensor) -> Tensor:
        if source.index not in self._constants:
            self._constants[source.index] = self._like(source)
        return self._constants[source.index]

    def _like(self, source: SourceTensor) -> Tensor:
        scale = SharedScale(source.quantization, may_lack=True)
        name = self._unique(source.name)
        return Tensor(name, source.shape, source.dtype, scale, source.data, source.is_state)

    def _read(self, call: Node, first: Node, variables: dict[Node, Tensor]) -> Tensor:
        layer, nodes = read_layer(first)
        data, *others = (self._operand(operand, variables) for operand in layer.operands)
        if layer.padding_value is not None:
            self.pads.append((self._call, data, layer.padding_value))
        if layer.padding:
            widths = np.array(layer.padding, "int32")
            shape = tuple((data.shape + widths.sum(axis=1)).tolist())
            data = self._apply("PAD", (data, self._constant(widths)), shape, data.scale)
        result = self._clipped(layer, (data, *others), call.shape)
        if name := next(filter(None, (n.layer for n in reversed(nodes))), None):
            result.name = self._unique(name)
        return result

    def _clipped(self, layer: Layer, inputs: tuple[Tensor, ...], shape: tuple[int, ...]) -> Tensor:
        """The operator with a fused activation if one has its bounds, else with their own."""
        result = inputs[0]
        if layer.operator is not None:
            scale = SharedScale(layer.result) if layer.result else result.scale
            fused = _activation(layer, scale.quantization)
            options = {**layer.options, **({"FusedActivationFunction": fused} if fused else {})}
            result = self._apply(layer.operator, inputs, shape, scale, options)
            if fused:
                return result
        for name, bound, limit in zip(
            ("MAXIMUM", "MINIMUM"), layer.bounds, FULL_RANGE, strict=True
        ):
            if bound != limit:
                operand = self._constant(np.full((1,) * len(shape), bound, "int8"), result.scale)
                result = self._apply(name, (result, operand), shape, result.scale)
        return result

    def _apply(
        self,
        name: str,
        inputs: tuple[Tensor, ...],
        shape: tuple[int, ...],
        scale: SharedScale,
        options: Mapping[str, int | float] | None = None,
    ) -> Tensor:
        output = self.tensor(name.lower(), shape, "int8", scale)
        self.model.operators.append(_operator(name, inputs, output, options or {}, call=self._call))
        return output

    def _operand(self, operand: Operand, variables: dict[Node, Tensor]) -> Tensor:
        source, wanted = operand.source, operand.quantization
        if isinstance(source, np.ndarray):
            return self._constant(source, SharedScale(wanted))
        if source.kind is Kind.CONSTANT:
            return self._constant(source.value, SharedScale(wanted))
        return self._with_scale(variables[source], wanted)

    def _with_scale(self, tensor: Tensor, wanted: Quantization | None) -> Tensor:
        scale = tensor.scale
        scale.quantization = scale.quantization or wanted
        if wanted not in (None, scale.quantization):
            self.model.refusals[self._call] = "it reads a tensor with another scale than its own"
        return tensor

    def _constant(self, data: np.ndarray, scale: SharedScale | None = None) -> Tensor:
        name = self._unique("constant")
        return Tensor(name, data.shape, data.dtype.name, scale or SharedScale(), data)


def _operator(
    name: str, inputs: tuple[Tensor, ...], output: Tensor, options: Mapping[str, Any], *, call: int
) -> Operator:
    table, version = _OPERATORS[name]
    return Operator(
        name=name,
        version=version,
        inputs=inputs,
        outputs=(output,),
        options_table=table,
        options=options,
        call=call,
    )


def _activation(layer: Layer, result: Quantization | None) -> int | None:
    if result is None or layer.operator not in _FUSES_ACTIVATION or layer.bounds == FULL_RANGE:
        return None
    for kind, bounds in _ACTIVATIONS.items():
        zero_point = np.asarray(result.zero_point)
        if activation_steps(bounds, result.scales[0], zero_point, "int8") == layer.bounds:
            return kind
    return None
