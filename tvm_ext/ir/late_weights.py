"""Packed convolutions that still have their weight as the model wrote it.

Our kernels pack weights in an order of their own. A copy in TVM's order would only add the size of
the model to the peak of a build. No kernel of TVM's runs such a call, so it exists only between
`PackLayouts` and `SelectKernels`, and only where no instrument looks.
"""

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import spanned
from tvm_ext.ir.convolutions import read_convolution
from tvm_ext.ir.graph import Kind, Node, constant


def late_weight(call: Node) -> np.ndarray | None:
    """A view of the weight as OIHW{n}i{n}o. None for any other call."""
    if call.op != "nn.contrib_conv2d_NCHWc" or call.inputs[1].kind is not Kind.CONSTANT:
        return None
    found = read_convolution(call)
    if found is None or found.weight.is_packed:
        return None
    plain, block = call.inputs[1].value.transpose(found.weight.axes), call.shape[-1]
    split = plain.reshape(len(plain) // block, block, -1, block, *plain.shape[2:])
    return split.transpose(0, 2, 4, 5, 3, 1)


def with_packed_weight(call: Node, inputs: list[relay.Expr]) -> relay.Expr:
    """`call.with_inputs`, in a form that TVM runs."""
    if (weight := late_weight(call)) is None:
        return call.with_inputs(inputs)
    block = weight.shape[-1]
    attrs = call.attrs | {"kernel_layout": f"OIHW{block}i{block}o"}
    packed = relay.nn.contrib_conv2d_nchwc(inputs[0], constant(weight), **attrs)
    return spanned(packed, call.expr.span)
