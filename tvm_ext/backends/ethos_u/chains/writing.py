"""Writing the layers that were read from Relay.

The NPU wants NHWC, and a dtype that suits the weights. So a tensor of Relay's may be held in
several forms. Each is made when it is first asked for, and what nothing reads is dropped later.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tflite

from tvm_ext.backends.ethos_u.chains import read_layer
from tvm_ext.backends.ethos_u.chains.layer import FULL_RANGE, Layer, Operand, Order, signed
from tvm_ext.backends.ethos_u.draft import Draft
from tvm_ext.backends.ethos_u.model import Operator, SharedScale, Tensor
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.source_layers import Quantization
from tvm_ext.support.fixed_point import activation_steps

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_FUSES_ACTIVATION = {
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("ADD", "SUB", "MUL"),
}
_ACTIVATIONS = {
    tflite.ActivationFunctionType.RELU: (0, np.inf),
    tflite.ActivationFunctionType.RELU6: (0, 6),
    tflite.ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
}


class _Form(NamedTuple):
    dtype: str
    is_permuted: bool = False  # NHWC, for NCHW in Relay

    def ordered(self, per_axis: tuple) -> tuple:
        return tuple(per_axis[axis] for axis in _TO_NHWC) if self.is_permuted else per_axis

    def holding(self, values: np.ndarray) -> np.ndarray:
        """Values that are given as int8."""
        return values.view("uint8") ^ np.uint8(128) if self.dtype == "uint8" else values


class ChainWriter:
    """Takes and gives tensors in the form that Relay has."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._forms: dict[Tensor, dict[_Form, Tensor]] = {}  # the first is the one that was made
        self._pads: list[tuple[int, int]] = []  # an operator's position, and what it pads with

    def add(self, call: Node, first: Node, variables: Mapping[Node, Tensor]) -> Tensor:
        layer, nodes = read_layer(first)
        form = self._form_of(layer, variables)
        data, *others = (self._operand(operand, variables, form) for operand in layer.operands)
        if layer.operator == "CONCATENATION":
            for other in others:
                self._draft.share_scale(data, other)
            axis = form.ordered(tuple(range(len(call.shape)))).index(layer.options["Axis"])
            layer = replace(layer, options={"Axis": axis})
        if layer.padding:
            data = self._padded(data, layer, form)
        made = self._clipped(layer, (data, *others), form.ordered(call.shape))
        result = self._converted(made, form, given := _Form(call.tensor.dtype))
        self._forms[result] = {form: made, given: result}
        if name := next(filter(None, (node.layer for node in reversed(nodes))), None):
            self._draft.rename(result, name)
        return result

    def finish(self) -> None:
        """Once all scales are known: a PAD has the zero point, and any other value is a PADV2."""
        draft = self._draft
        for position, value in self._pads:
            pad = draft.operators[position]
            (data, widths), (result,) = pad.inputs, pad.outputs
            assert data is not None and widths is not None
            data.scale.quantization = data.scale.quantization or Quantization((1.0,), value)
            if data.scale.quantization.zero_point != value:
                inputs = data, widths, self._number(value, data)
                draft.operators[position] = Operator.of("PADV2", inputs, result, {}, pad.call)

    def _known_forms(self, tensor: Tensor) -> dict[_Form, Tensor]:
        return self._forms.setdefault(tensor, {_Form(tensor.dtype): tensor})

    def _form_of(self, layer: Layer, variables: Mapping[Node, Tensor]) -> _Form:
        sources = (x.source for x in layer.operands if isinstance(x.source, Node))
        made = [next(iter(self._known_forms(variables[x]))) for x in sources if x in variables]
        is_permuted = layer.order is Order.CHANNELS_LAST or (
            layer.order is Order.EITHER and any(form.is_permuted for form in made)
        )
        return _Form(layer.dtype or (made[0].dtype if made else "int8"), is_permuted)

    def _operand(self, operand: Operand, variables: Mapping[Node, Tensor], form: _Form) -> Tensor:
        source = operand.source
        if isinstance(source, Node) and source.kind is not Kind.CONSTANT:
            self._draft.require_scale(variables[source], operand.quantization)
            known = self._known_forms(variables[source])
            if form not in known:
                known[form] = self._converted(known[made := next(iter(known))], made, form)
            return known[form]
        values = signed(source.value) if isinstance(source, Node) else source
        if isinstance(source, Node) and form.is_permuted:
            values = values.reshape((1,) * (4 - values.ndim) + values.shape).transpose(_TO_NHWC)
        values = form.holding(values) if values.dtype == "int8" else values
        return self._draft.constant(np.asarray(values), SharedScale(operand.quantization))

    def _converted(self, tensor: Tensor, held: _Form, wanted: _Form) -> Tensor:
        draft = self._draft
        if held.is_permuted != wanted.is_permuted:
            axes = _TO_NHWC if wanted.is_permuted else _TO_NCHW
            shape = tuple(tensor.shape[axis] for axis in axes)
            moved = [axis for axis in axes if tensor.shape[axis] > 1]
            name, vector = ("RESHAPE", shape) if moved == sorted(moved) else ("TRANSPOSE", axes)
            tensor = draft.apply(name, (tensor, draft.constant(np.array(vector, "int32"))), shape)
        if held.dtype != wanted.dtype:
            tensor = draft.apply("QUANTIZE", (tensor,), tensor.shape, dtype=wanted.dtype)
        return tensor

    def _number(self, value: int, like: Tensor) -> Tensor:
        return self._draft.constant(
            _Form(like.dtype).holding(np.array([value], "int8")), like.scale
        )

    def _padded(self, data: Tensor, layer: Layer, form: _Form) -> Tensor:
        widths = np.array(form.ordered(layer.padding), "int32")
        if layer.padding_value is not None:
            self._pads.append((len(self._draft.operators), layer.padding_value))
        shape = tuple((data.shape + widths.sum(axis=1)).tolist())
        return self._draft.apply("PAD", (data, self._draft.constant(widths)), shape)

    def _clipped(self, layer: Layer, inputs: tuple[Tensor, ...], shape: tuple[int, ...]) -> Tensor:
        """The operator with its bounds: as a fused activation if they are those of one."""
        result = inputs[0]
        scale = SharedScale(layer.result) if layer.result else result.scale
        activation = _activation(layer, scale.quantization)
        if layer.operator:
            fused = {"FusedActivationFunction": activation} if activation else {}
            options = {**layer.options, **fused}
            result = self._draft.apply(layer.operator, inputs, shape, scale=scale, options=options)
        for name, bound, limit in zip(
            ("MAXIMUM", "MINIMUM"), layer.bounds, FULL_RANGE, strict=True
        ):
            if bound != limit and not activation:
                result = self._draft.apply(name, (result, self._number(bound, result)), shape)
        return result


def _activation(layer: Layer, result: Quantization | None) -> int | None:
    if result is None or layer.operator not in _FUSES_ACTIVATION or layer.bounds == FULL_RANGE:
        return None
    for kind, bounds in _ACTIVATIONS.items():
        zero_point = np.asarray(result.zero_point)
        if activation_steps(bounds, result.scales[0], zero_point, "int8") == layer.bounds:
            return kind
    return None
