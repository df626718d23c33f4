"""Arithmetic on single elements, and softmax."""

from tvm_ext.backends.backend import Chain, Unsupported, require
from tvm_ext.backends.ethos_u.chains.layer import (
    FULL_RANGE,
    RANKS,
    Layer,
    Operand,
    Order,
    Reader,
    bounds_of,
    constant_of,
    follow,
    quantization_of,
    require_bytes,
    scaled,
)
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.source_layers import Quantization

_BINARY = {"qnn.add": "ADD", "qnn.subtract": "SUB", "qnn.mul": "MUL"}
_UNARY = {
    "qnn.requantize": "QUANTIZE",
    "qnn.sigmoid": "LOGISTIC",
    "qnn.tanh": "TANH",
    "qnn.leaky_relu": "LEAKY_RELU",
}


def _binary(node: Node, _: Chain) -> Layer:
    left, right, *parameters = node.inputs
    require_bytes(right, range(RANKS.stop))
    operands = scaled(left, *parameters[:2]), scaled(right, *parameters[2:4])
    result = quantization_of(node, *parameters[4:])
    are_alike = all(x.kind is Kind.CONSTANT or len(x.shape) == 4 for x in (left, right))
    order = Order.EITHER if are_alike else Order.GIVEN
    return Layer(_BINARY[str(node.op)], operands, result, order=order)


def _unary(node: Node, _: Chain) -> Layer:
    data, result = scaled(*node.inputs[:3]), quantization_of(node, *node.inputs[3:])
    options = {"Alpha": node.attrs["alpha"]} if "alpha" in node.attrs else {}
    return Layer(_UNARY[str(node.op)], (data,), result, options, order=Order.EITHER)


def _softmax(node: Node, chain: Chain) -> Layer:
    beta, softmax, end = 1.0, node, node
    if node.op == "qnn.dequantize":
        if scaling := chain.next("multiply"):
            factor = constant_of(chain.other_operand(scaling), "its factor")
            require(factor.size == 1 and factor > 0 and scaling.type == node.type, "no softmax")
            beta = float(factor.item())
            chain.nodes.append(scaling)
        softmax, end = follow(chain, "nn.softmax"), follow(chain, "qnn.quantize")
    rank = len(node.shape)
    require(softmax.attrs["axis"] % rank == rank - 1, "its softmax is not over the last axis")
    result = quantization_of(end, *end.inputs[-2:])
    require(result == Quantization((1 / 256,), -128), "its softmax is not scaled by 1/256")
    return Layer("SOFTMAX", (scaled(*node.inputs[:3]),), result, {"Beta": beta})


def _clip(node: Node, _: Chain) -> Layer:
    if (bounds := bounds_of(node)) is None:
        raise Unsupported("its bounds are not in order, or no values of its dtype")
    require(bounds != FULL_RANGE, "it changes nothing")
    return Layer(None, (Operand(node.inputs[0]),), bounds=bounds, order=Order.EITHER)


READERS: dict[str, Reader] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(("qnn.dequantize", "qnn.softmax"), _softmax),
    "clip": _clip,
}
