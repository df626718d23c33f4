"""Moving a pointwise convolution to the side of a pool or a resize that has fewer pixels."""

from tvm.relay.dataflow_pattern import DFPattern, wildcard

from tvm_ext.ir.convolutions import read_convolution, read_pool
from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.resizes import read_resize
from tvm_ext.simplify.linear import Linear
from tvm_ext.simplify.rule import Rule, call_of
from tvm_ext.simplify.terms import Term


class PoolBeforePointwise(Rule):
    """avg_pool2d(conv1x1(x, w)) -> conv1x1(avg_pool2d(x), w), on fewer pixels. Not bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("nn.avg_pool2d", call_of("nn.conv2d"))

    def replace(self, root: Term) -> Term | None:
        (convolution,) = root.inputs
        layer, found, pool = Linear.of(convolution), read_convolution(convolution), read_pool(root)
        if not (layer and found and pool) or convolution.uses > 1 or root.tensor.dtype != "float32":
            return None
        data, weight = convolution.inputs
        layouts = {image.layout for image in (found.data, found.result, pool.data, pool.result)}
        shrinks = root.tensor.elements < convolution.tensor.elements
        if not (found.window.is_pointwise and shrinks and len(layouts) == 1):
            return None
        shape = list(root.shape)
        shape[layer.input_axis] = layer.inputs
        pooled = root.on(data, result=TensorType(tuple(shape), "float32"))
        return convolution.on(pooled, weight, result=root.type)


class PointwiseBeforeResize(Rule):
    """conv1x1(resize2d(x), w) -> resize2d(conv1x1(x, w)), on fewer pixels. Not bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("nn.conv2d", call_of(("image.resize2d", "nn.upsampling")), wildcard())

    def replace(self, root: Term) -> Term | None:
        resized, weight = root.inputs
        found, resize, (data,) = read_convolution(root), read_resize(resized), resized.inputs
        if not (found and resize and found.window.is_pointwise) or resized.uses > 1:
            return None
        is_alike = found.data.layout == found.result.layout == resize.layout
        are_floats = {root.tensor.dtype, data.tensor.dtype} == {"float32"}
        grows = (
            resize.rows.outputs * resize.columns.outputs > resize.rows.size * resize.columns.size
        )
        if not (is_alike and are_floats and grows) or found.data.is_packed:
            return None
        shape = list(data.shape)
        shape[found.result.channel_axis] = found.result.channels
        small = root.on(data, weight, result=TensorType(tuple(shape), "float32"))
        return resized.on(small, result=root.type)


RULES = (PoolBeforePointwise, PointwiseBeforeResize)
