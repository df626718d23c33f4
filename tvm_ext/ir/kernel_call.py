"""Who computes an operator: a kernel of ours, or TVM, for a reason.

Our kernels are calls of the operator `tvm_ext.kernel`, which holds a finished TIR function. The
kernel stage writes these calls and code generation reads them. They never reach users.

The function's parameters are the call's arguments and then its one result, all compact tensors.
Its body is lowered already: flat buffers, explicit vectors, no blocks. Allocations that wrap the
whole body are workspaces; those annotated `disable_lower_builtin` live on the stack.

A *late* call holds a packed function that writes the TIR, which then has no workspace. So LLVM can
work on the first kernels while Python writes the others. TVM can neither hash nor store such a
call, so it exists only where no instrument looks.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import relay

from tvm_ext.ir.graph import Node, TensorType

OP = "tvm_ext.kernel"
_NO_LAYER = tvm.ir.Span(tvm.ir.SourceName(""), 0, 0, 0, 0)
_REASONS: dict[int, str] = {}  # by a negative number, which is no real span's end column


@dataclass(frozen=True)
class KernelCall:
    name: str  # a C identifier; equal names mean equal functions
    function: tvm.tir.PrimFunc | tvm.runtime.PackedFunc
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


def left_to_tvm(call: relay.Call, reason: str) -> relay.Expr:
    """The call, marked with why no kernel of ours computes it. An earlier reason stays.

    The mark is the end column of the call's span: TVM's passes carry spans along and never act on
    them, and the span's name stays the layer's.
    """
    if reason_for_tvm(call) is not None:
        return call
    key = -1 - zlib.crc32(ascii(reason).encode()) // 2
    _REASONS[key] = reason
    old = call.span if isinstance(call.span, tvm.ir.Span) else _NO_LAYER
    span = tvm.ir.Span(old.source_name, old.line, old.end_line, old.column, key)
    return relay.Call(call.op, call.args, call.attrs, call.type_args, span)


def reason_for_tvm(call: relay.Call) -> str | None:
    """What `left_to_tvm` marked the call with."""
    return _REASONS.get(getattr(call.span, "end_column", 0))


def _register() -> None:
    relay.op.op.register(OP)
    op = relay.op.get(OP)
    op.set_num_inputs(-1)
    op.set_attrs_type_key("DictAttrs")
    op.add_type_rel(OP, lambda _, attrs: attrs["result"])
    relay.op.register_pattern(OP, relay.op.OpPattern.OPAQUE)
    relay.op.op.register_stateful(OP, False)


_register()
