"""Reading chains of Relay operators as the TFLite operators that Vela maps to the NPU.

This serves what came with no source layer: graphs written by hand, and ONNX models.
The limits here are those of `vela --supported-ops-report`. Vela itself has the last word.
"""

from collections.abc import Collection
from dataclasses import replace

from tvm_ext.backends.backend import Chain, Unsupported
from tvm_ext.backends.ethos_u.chains import elementwise, moves, windows
from tvm_ext.backends.ethos_u.chains.layer import Layer, bounds_of, require_bytes
from tvm_ext.ir.graph import Kind, Node

_READERS = windows.READERS | elementwise.READERS | moves.READERS


def read_layer(node: Node, taken: Collection[Node] = ()) -> tuple[Layer, list[Node]]:
    """The layer that starts at an operator, and all the nodes that it covers."""
    if (reader := _READERS.get(str(node.op))) is None:
        raise Unsupported("unsupported operator, or part of a chain that was declined")
    data = node.inputs[0]
    is_tuple = data.kind is Kind.TUPLE
    for tensor in data.inputs if is_tuple else [data]:
        require_bytes(tensor)
    chain = Chain(node, taken)
    layer = reader(node, chain)
    require_bytes(chain.last)
    clip = chain.next("clip") if layer.operator else None
    if clip and (bounds := bounds_of(clip)):
        layer = replace(layer, bounds=bounds)
        chain.nodes.append(clip)
    return layer, [data] * is_tuple + chain.nodes
