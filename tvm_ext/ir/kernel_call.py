"""The operator `tvm_ext.kernel`: a call of a finished TIR function.

The kernel stage writes these calls and the memory stage reads them. They never reach users.

The function's parameters are the call's arguments and then its one result, all compact tensors.
Its body is lowered already: flat buffers, explicit vectors, no blocks. Allocations that wrap the
whole body are workspaces; those annotated `disable_lower_builtin` live on the stack.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import relay

from tvm_ext.ir.graph import Node, TensorType

OP = "tvm_ext.kernel"


@dataclass(frozen=True)
class KernelCall:
    name: str  # a C identifier; equal names mean equal functions
    function: tvm.tir.PrimFunc
    result: TensorType
    overwritable: tuple[int, ...] = ()  # arguments whose address the result may take
    layers: tuple[str, ...] = ()  # the model's names for what the kernel computes

    def on(self, arguments: Sequence[relay.Expr], span: relay.Span | None = None) -> relay.Call:
        attrs = tvm.ir.make_node(
            "DictAttrs",
            kernel=self.name,
            function=self.function,
            result=relay.TensorType(self.result.shape, self.result.dtype),
            overwritable=[tvm.tir.IntImm("int32", index) for index in self.overwritable],
            layers=list(self.layers),
        )
        return relay.Call(relay.op.get(OP), list(arguments), attrs, None, span)

    @staticmethod
    def of(node: Node) -> "KernelCall":
        attrs = node.attrs
        return KernelCall(
            attrs["kernel"], attrs["function"], node.tensor, attrs["overwritable"], attrs["layers"]
        )


def _register() -> None:
    relay.op.op.register(OP)
    op = relay.op.get(OP)
    op.set_num_inputs(-1)
    op.set_attrs_type_key("DictAttrs")
    op.add_type_rel(OP, lambda _, attrs: attrs["result"])
    relay.op.register_pattern(OP, relay.op.OpPattern.OPAQUE)
    relay.op.op.register_stateful(OP, False)


_register()
