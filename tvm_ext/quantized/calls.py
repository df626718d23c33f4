"""What a lowering rule sees of a qnn call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, emit
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.quantization import BYTE_DTYPES


@dataclass(frozen=True)
class QnnCall:
    """A qnn call, with the lowered form of everything upstream."""

    node: Node
    new: Mapping[Node, relay.Expr]

    def lowered(self, node: Node) -> Tensor:
        return Tensor.typed(self.new[node], node.expr.checked_type)

    def operand(self, position: int) -> Tensor:
        return self.lowered(self.node.inputs[position])

    @property
    def dtype(self) -> str:
        return dtype_of(self.node)

    def along_axis(self, position: int) -> Tensor:
        """A scale or a zero point, shaped to broadcast along the call's axis."""
        parameter = self.operand(position)
        return parameter.reshape(*self.channel_shape) if parameter.rank else parameter

    @property
    def channel_shape(self) -> tuple[int, ...]:
        rank = max(len(self.node.expr.checked_type.shape), 1)
        return (-1, *[1] * (rank - 1 - self.node.attrs["axis"] % rank))


Rule = Callable[[QnnCall], Tensor | None]  # None leaves the call to TVM's own lowering


def with_attrs_of(node: Node, op: str, *operands: Tensor) -> Tensor:
    return emit(lambda *exprs: relay.Call(relay.op.get(op), exprs, node.expr.attrs), *operands)


def dtype_of(node: Node) -> str:
    return str(node.expr.checked_type.dtype)


def is_8_bit(*nodes: Node) -> bool:
    return all(dtype_of(node) in BYTE_DTYPES for node in nodes)


def constants(*nodes: Node) -> list[np.ndarray] | None:
    """The values of these nodes, if all are constants. A vector of one value becomes a scalar."""
    if any(node.kind is not Kind.CONSTANT for node in nodes):
        return None
    return [node.value.reshape(()) if node.value.size == 1 else node.value for node in nodes]


def scalars(*nodes: Node) -> list[np.ndarray] | None:
    values = constants(*nodes)
    return None if values is None or any(value.ndim for value in values) else values
