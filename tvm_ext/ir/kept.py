"""Calls that are kept for TVM, since the user has a hook, a strategy or a record for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import relay

from tvm_ext.ir.composites import HIDDEN, Composite, applied, attribute, composite_name, hidden
from tvm_ext.ir.graph import Kind, Node

_REASON, _SCHEDULED = "tvm_ext.reason", "tvm_ext.is_scheduled"


@dataclass(frozen=True)
class Kept:
    reason: str
    is_scheduled: bool  # the user chooses its layout or code, and not only what it is made of

    def hide(self, *nodes: Node) -> Composite:
        marks = {_SCHEDULED: "1"} if self.is_scheduled else {}
        return hidden(*nodes, attrs={_REASON: self.reason, **marks})

    @staticmethod
    def of(node: Node) -> Kept | None:
        if composite_name(node) != HIDDEN or not (reason := attribute(node.expr.op, _REASON)):
            return None
        return Kept(reason, attribute(node.expr.op, _SCHEDULED) is not None)


def alone(function: relay.Function, inputs: Sequence[Node]) -> tvm.IRModule:
    """A composite's call as a module. It holds the constants, and takes the other inputs."""
    params = [
        None if source.kind is Kind.CONSTANT else relay.Var(f"input_{i}", source.expr.checked_type)
        for i, source in enumerate(inputs)
    ]
    values = [s.expr if var is None else var for s, var in zip(inputs, params, strict=True)]
    main = relay.Function([var for var in params if var is not None], applied(function, values))
    return relay.transform.InferType()(tvm.IRModule.from_expr(main))
