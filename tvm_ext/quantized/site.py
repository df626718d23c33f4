"""What a lowering rule sees of a qnn call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from tvm import relay

from tvm_ext.ir.graph import Kind, Node


@dataclass(frozen=True)
class Site:
    node: Node
    new: Mapping[Node, relay.Expr]  # the lowered form of everything upstream

    def operand(self, position: int) -> relay.Expr:
        return self.new[self.node.inputs[position]]

    @property
    def dtype(self) -> str:
        return dtype_of(self.node)

    def along_axis(self, position: int) -> relay.Expr:
        """A scale or a zero point, shaped to broadcast along the call's axis."""
        if not rank_of(self.node.inputs[position]):
            return self.operand(position)
        return relay.reshape(self.operand(position), self.channel_shape)

    @property
    def channel_shape(self) -> tuple[int, ...]:
        rank = max(rank_of(self.node), 1)
        return (-1, *[1] * (rank - 1 - self.node.attrs["axis"] % rank))


Rule = Callable[[Site], relay.Expr | None]  # None leaves the call to TVM's own lowering


def dtype_of(node: Node) -> str:
    return str(node.expr.checked_type.dtype)


def rank_of(node: Node) -> int:
    return len(node.expr.checked_type.shape)


def is_8_bit(*nodes: Node) -> bool:
    return all(dtype_of(node) in ("int8", "uint8") for node in nodes)


def constants(*nodes: Node) -> list[np.ndarray] | None:
    """The values of these nodes, if all are constants. A vector of one value becomes a scalar."""
    if any(node.kind is not Kind.CONSTANT for node in nodes):
        return None
    return [node.value.reshape(()) if node.value.size == 1 else node.value for node in nodes]


def scalars(*nodes: Node) -> list[np.ndarray] | None:
    values = constants(*nodes)
    return None if values is None or any(value.ndim for value in values) else values
