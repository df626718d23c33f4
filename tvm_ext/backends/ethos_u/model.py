"""A region as a TFLite model, in plain data.

Relay gives scales to operators, and TFLite to tensors. A tensor therefore takes the scale of the
first operator that names one, and shares it with the results of pools, reshapes and clips.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import tflite
from tvm import relay

from tvm_ext.backends.backend import walk_region
from tvm_ext.backends.ethos_u.layers import FULL_RANGE, Layer, Operand, Quantization, read_layer
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.support.fixed_point import activation_steps

_FUSES_ACTIVATION = {
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("ADD", "SUB", "MUL"),
}
_ACTIVATIONS = {
    tflite.ActivationFunctionType.RELU: (0, np.inf),
    tflite.ActivationFunctionType.RELU6: (0, 6),
    tflite.ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
}


@dataclass
class SharedScale:
    quantization: Quantization | None = None


@dataclass(eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    scale: SharedScale
    data: np.ndarray | None = None

    @property
    def quantization(self) -> Quantization:
        return self.scale.quantization or Quantization((1.0,), 0)


@dataclass(frozen=True)
class Operator:
    name: str
    inputs: tuple[Tensor, ...]
    output: Tensor
    options: Mapping[str, int | float]
    call: int  # the position of the composite that it comes from


@dataclass
class Model:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    refusals: dict[int, str] = field(default_factory=dict)  # calls that TFLite cannot express


def to_model(region: relay.Function) -> Model:
    writer = _Writer()
    model = writer.model
    model.inputs = [writer.tensor("input", v.checked_type.concrete_shape) for v in region.params]
    model.outputs = walk_region(region, model.inputs, writer.add)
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
        self._call = -1

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        scale: SharedScale | None = None,
        data: np.ndarray | None = None,
    ) -> Tensor:
        while name in self._names:
            name += f"#{len(self._names)}"
        self._names.add(name)
        return Tensor(name, tuple(shape), scale or SharedScale(), data)

    def add(self, call: Node, first: Node, variables: dict[Node, Tensor]) -> Tensor:
        self._call += 1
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
            result.name = self.tensor(name, ()).name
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
        output = self.tensor(name.lower(), shape, scale)
        self.model.operators.append(Operator(name, inputs, output, options or {}, self._call))
        return output

    def _operand(self, operand: Operand, variables: dict[Node, Tensor]) -> Tensor:
        source, wanted = operand.source, operand.quantization
        if isinstance(source, np.ndarray):
            return self._constant(source, SharedScale(wanted))
        if source.kind is Kind.CONSTANT:
            return self._constant(source.value, SharedScale(wanted))
        scale = variables[source].scale
        scale.quantization = scale.quantization or wanted
        if wanted not in (None, scale.quantization):
            self.model.refusals[self._call] = "it reads a tensor with another scale than its own"
        return variables[source]

    def _constant(self, data: np.ndarray, scale: SharedScale | None = None) -> Tensor:
        return self.tensor("constant", data.shape, scale, data)


def _activation(layer: Layer, result: Quantization | None) -> int | None:
    if result is None or layer.operator not in _FUSES_ACTIVATION or layer.bounds == FULL_RANGE:
        return None
    for kind, bounds in _ACTIVATIONS.items():
        if activation_steps(bounds, result.scales[0], result.zero_point, "int8") == layer.bounds:
            return kind
    return None
