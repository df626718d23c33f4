"""Keeping 8-bit products from TVM's x86 kernels, which saturate on AVX2 and abort LLVM on VNNI."""

from tvm import relay
from tvm.target import Target

from tvm_ext.ir.convolutions import read_convolution, read_matrix_product
from tvm_ext.ir.graph import Node
from tvm_ext.ir.kernel_call import left_to_tvm
from tvm_ext.support.target import triple

_WIDENS = "it widens the operands of an 8-bit product that is TVM's"


def widened(call: Node, inputs: list[relay.Expr], target: Target) -> relay.Expr | None:
    """The product on 16-bit operands; None for any other node."""
    if not (call.op and _is_8_bit_product(call) and "x86" in triple(target)):
        return None
    return call.with_inputs([left_to_tvm(relay.cast(x, "int16"), _WIDENS) for x in inputs])


def _is_8_bit_product(call: Node) -> bool:
    """A quantized one has further inputs, and weights packed for 8-bit instructions a 7th axis."""
    narrow = [getattr(source.type, "dtype", "") in ("int8", "uint8") for source in call.inputs]
    if narrow != [True, True] or not (read_convolution(call) or read_matrix_product(call)):
        return False
    return call.tensor.dtype == "int32" and len(call.inputs[1].shape) < 7
