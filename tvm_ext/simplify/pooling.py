"""Averaging before a pointwise convolution instead of after it."""

import math

from tvm.relay.dataflow_pattern import DFPattern

from tvm_ext.ir.graph import TensorType
from tvm_ext.simplify.linear import Linear
from tvm_ext.simplify.rule import Rule, call_of
from tvm_ext.simplify.terms import Term


class PoolBeforePointwise(Rule):
    """avg_pool2d(conv1x1(x, w)) -> conv1x1(avg_pool2d(x), w), on fewer pixels. Not bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("nn.avg_pool2d", call_of("nn.conv2d"))

    def replace(self, root: Term) -> Term | None:
        (convolution,) = root.inputs
        layer, attrs = Linear.of(convolution), convolution.attrs
        if layer is None or convolution.uses > 1 or root.tensor.dtype != "float32":
            return None
        data, weight = convolution.inputs
        taps = math.prod(weight.shape[axis] for axis in layer.weight_axes[2:])
        pointwise = taps == 1 and set(attrs["strides"]) == {1} and layer.sees_only_data
        layouts = {attrs["data_layout"], attrs["out_layout"], root.attrs["out_layout"]} - {""}
        shrinks = root.tensor.elements < convolution.tensor.elements
        if not (pointwise and shrinks and layouts == {root.attrs["layout"]}):
            return None
        shape = list(root.shape)
        shape[layer.input_axis] = layer.inputs
        pooled = root.on(data, result=TensorType(tuple(shape), "float32"))
        return convolution.on(pooled, weight, result=root.type)
