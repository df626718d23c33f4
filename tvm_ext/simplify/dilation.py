"""Dilated convolutions, which TensorFlow spells with a detour through the batch."""

from tvm import relay
from tvm.relay.dataflow_pattern import DFPattern, wildcard

from tvm_ext.ir.convolutions import read_convolution
from tvm_ext.simplify import terms
from tvm_ext.simplify.rule import Rule, call_of
from tvm_ext.simplify.terms import Term


class DilateInsteadOfBatching(Rule):
    """batch_to_space(conv(space_to_batch(x))) -> conv(x), dilated. Sums the same products."""

    def matches(self) -> DFPattern:
        convolution = call_of("nn.conv2d", call_of("nn.space_to_batch_nd"), wildcard())
        return call_of("nn.batch_to_space_nd", convolution)

    def replace(self, root: Term) -> Term | None:
        (convolution,) = root.inputs
        (spread, weight), found = convolution.inputs, read_convolution(convolution)
        blocks = spread.attrs["block_shape"]
        if not found or len(blocks) != 2 or blocks != root.attrs["block_shape"]:
            return None
        is_plain = all(axis.stride == 1 for axis in found.window) and not any(found.window.padding)
        if not is_plain or {found.data.layout, found.result.layout} != {"NHWC"}:
            return None
        pads, crops = spread.attrs["paddings"], root.attrs["crops"]
        padding = [pads[axis][side] - crops[axis][side] for side in (0, 1) for axis in (0, 1)]
        if min(padding) < 0 or spread.attrs["pad_value"] or convolution.uses > 1:
            return None
        dilation = [block * axis.dilation for block, axis in zip(blocks, found.window, strict=True)]
        attrs = {**convolution.attrs, "padding": padding, "dilation": dilation}
        return terms.call(relay.nn.conv2d, spread.inputs[0], weight, result=root.type, **attrs)
