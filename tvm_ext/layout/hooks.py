"""Asking an operator's `FTVMConvertOpLayout` hook for a call in other layouts."""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import relay, te
from tvm.relay.op.nn import _nn
from tvm.relay.qnn.op import layout_conversions

from tvm_ext.ir.builder import Tensor
from tvm_ext.ir.graph import DYNAMIC, Graph, Kind, address, same
from tvm_ext.ir.layouts import Layout, letters_of
from tvm_ext.ir.mutator import rewrite
from tvm_ext.layout.dataflow import Operation, Value
from tvm_ext.layout.placed import Placed
from tvm_ext.layout.variants import Emitted, Variant, as_written
from tvm_ext.support.errors import Error

_HOOK = "FTVMConvertOpLayout"
# These raise, or give a call that computes something else, when asked for a packed layout.
_UNFIT_TO_PACK = {
    "nn.conv2d": _nn.convert_conv2d,
    "nn.conv2d_transpose": _nn.convert_conv2d_transpose,
    "qnn.avg_pool2d": layout_conversions.convert_qnn_avg_pool2d,
    "qnn.conv2d": layout_conversions.convert_qnn_conv2d,
    "qnn.conv2d_transpose": layout_conversions.convert_qnn_conv2d_transpose,
}


def has_hook(op: Operation) -> bool:
    return op.node.expr.op.get_attr(_HOOK) is not None


@dataclass(frozen=True)
class _Port:
    old: str | None
    new: str | None


class Consultation:
    """One call of a hook, on stand-ins for the operands. Hooks count calls, so ask only once."""

    def __init__(self, op: Operation, layouts: Sequence[str], *, packing: bool) -> None:
        self._op, self._layouts = op, list(layouts)
        self._types = [source.expr.checked_type for source in op.node.inputs]
        self._arguments = [
            source.expr if source.kind is Kind.CONSTANT else relay.Var("operand", own_type)
            for source, own_type in zip(op.node.inputs, self._types, strict=True)
        ]
        if packing:  # TVM's hook declines some variables, and that would look like a skipped layer
            self._arguments[0] = relay.copy(self._arguments[0])
        for argument in self._arguments:
            if argument._checked_type_ is None:
                relay.transform.InferTypeLocal(argument)
        self._answer = self._ask(op.node.expr.op.get_attr(_HOOK))

    def _ask(self, hook: tvm.runtime.PackedFunc) -> relay.Expr | Exception | None:
        tensors = [te.placeholder(own.shape, own.dtype) for own in self._types]
        try:
            return hook(self._op.node.expr.attrs, self._arguments, tensors, self._layouts)
        except Exception as error:
            return error

    def is_unfit_to_pack(self) -> bool:
        """Whether TVM's own hook answered. A registered function has no identity, so compare."""
        if self._op.name not in _UNFIT_TO_PACK:
            return False
        with relay.transform.LayoutConfig():
            stock, answer = self._ask(_UNFIT_TO_PACK[self._op.name]), self._answer
        if isinstance(stock, Exception):
            return type(stock) is type(answer) and str(stock) in str(answer)
        return isinstance(answer, relay.Expr) and tvm.ir.structural_equal(stock, answer)

    def variant(self) -> Variant | None:
        """The hook's call as a variant; None if the hook declines."""
        op, call = self._op, self._answer
        if isinstance(call, Exception):
            raise call
        if call is None:
            return None
        if not isinstance(call, relay.Call) or len(call.args) != len(op.operands):
            raise Error(f"the layout hook of {op.name} must return a call with as many arguments.")
        if tvm.ir.structural_equal(call, op.call(self._arguments)):
            return as_written(op)
        ports = list(map(_Port, self._stated(op.node.expr), self._stated(call)))
        layouts = [_relative(port, value) for port, value in zip(ports, op.ports, strict=True)]
        if any(
            x and x.is_packed and DYNAMIC in v.shape for x, v in zip(layouts, op.ports, strict=True)
        ):
            return as_written(op)
        # An argument that the hook computes is made as written, and converted afterwards.
        direct = [same(a, b) for a, b in zip(call.args, self._arguments, strict=True)]
        wanted = [x or v.plain for x, v in zip(layouts, op.ports, strict=True)]
        if not all(direct):
            wanted[: len(direct)] = [value.plain for value in op.operands]

        def emit(*operands: Placed) -> Emitted:
            if not all(direct):
                operands = self._computed(call, operands)
            arguments = [
                x.to(layout).with_finite_padding().expr
                if layout
                else relay.layout_transform(x.expr, port.old, port.new)
                for x, layout, port in zip(operands, layouts, ports, strict=False)
            ]
            result = op.spanned(relay.Call(call.op, arguments, call.attrs))
            return Emitted(
                result
                if layouts[-1]
                else relay.layout_transform(result, ports[-1].new, ports[-1].old)
            )

        return Variant(tuple(wanted), emit)

    def _stated(self, call: relay.Call) -> list[str | None]:
        """The layout that a call's attributes fix for each port, by TVM's own inference."""
        op = self._op
        infer = call.op.get_attr("FInferCorrectLayout") if isinstance(call.op, tvm.ir.Op) else None
        if infer is None:
            return [None] * len(op.ports)
        found = infer(call.attrs, None, [None] * len(op.operands), self._types)
        stated: list[str | None] = []
        for given, values in (found.input_layouts, op.operands), (found.output_layouts, op.results):
            names = [None if layout is None else str(layout.name) for layout in given]
            stated += (names + [None] * len(values))[: len(values)]
        return stated

    def _computed(self, call: relay.Call, operands: Sequence[Placed]) -> tuple[Placed, ...]:
        actual = {address(a): x.expr for a, x in zip(self._arguments, operands, strict=True)}
        computed = []
        for argument, like in zip(call.args, operands, strict=True):
            dtype = relay.transform.InferTypeLocal(argument).dtype
            expr = rewrite(Graph(argument), lambda node, _: actual.get(address(node.expr)))
            tensor = like.tensor if same(expr, like.expr) else Tensor(expr, like.shape, dtype)
            computed.append(Placed(tensor, like.shape, like.layout))
        return tuple(computed)


def _relative(port: _Port, value: Value) -> Layout | None:
    """A port's new layout in terms of its old one; None if that one is packed itself."""
    if port.old is None or port.new is None or port.old == port.new:
        return value.plain
    letters = letters_of(port.old)
    layout = Layout.parse(port.new, letters)
    if layout is None:
        raise Error(
            f'cannot convert from layout "{port.old}" to "{port.new}". '
            f"Ask for a layout that has the axes {', '.join(letters)}."
        )
    return layout if letters == port.old else None
