"""Legalising and fusing the stock operators of a graph, apart from the finished calls."""

from collections import Counter
from dataclasses import dataclass

import tvm
from tvm import relay

from tvm_ext.codegen.fusion_limit import with_fusion_limit
from tvm_ext.codegen.widening import widened
from tvm_ext.ir import kernel_call
from tvm_ext.ir.aliases import is_join
from tvm_ext.ir.extremes import keep_extremes
from tvm_ext.ir.graph import Graph, Kind, Node, TensorType, with_body
from tvm_ext.ir.kept import Kept
from tvm_ext.ir.kernel_call import left_to_tvm, reason_for_tvm
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.operators import Family, family_of
from tvm_ext.ir.passes import rewrite_functions, typed
from tvm_ext.memory.program import ALIGNMENT

_MOST_PIECES = 16  # of one kernel that joins
_NOT_SELECTED = "SelectKernels is off, by disabled_pass or an opt_level below 2"
_SEALED = "the module has it inside a primitive or composite function"


@dataclass(frozen=True)
class Fused:
    """The stock operators as one function, cut open at kernel, kept and external calls.

    Its parameters are the model's inputs and then the results of `finished`. Its result is a
    tuple of the model's result and then each argument of `finished` that is no constant.
    """

    function: relay.Function
    finished: list[Node]
    legalized: list[str]  # the reasons of the operators that legalisation replaced

    def reason_for(self, calls: list[Node]) -> str:
        """Why the kernel that fuses these operators is TVM's."""
        if reasons := _reasons(calls):
            return "; ".join(reasons)
        cause = f" of an operator left to it ({'; or '.join(self.legalized)})"
        return "TVM's legalisation made it" + cause * bool(self.legalized)


def callee(mod: tvm.IRModule, call: Node) -> relay.Function:
    op = call.expr.op
    return mod[op] if isinstance(op, relay.GlobalVar) else op


def fuse(mod: tvm.IRModule, target: tvm.target.Target) -> Fused:
    finished: list[Node] = []
    results: list[relay.Var] = []
    arguments: list[relay.Expr] = []

    def cut(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
        if node.kind is not Kind.CALL:
            return None
        is_external = node.op is None and "Compiler" in callee(mod, node).attrs
        if node.op == kernel_call.OP or is_external or Kept.of(node):
            finished.append(node)
            results.append(relay.Var(f"result_{len(results)}", node.expr.checked_type))
            pairs = zip(node.inputs, inputs, strict=True)
            arguments.extend(new for old, new in pairs if old.kind is not Kind.CONSTANT)
            return results[-1]
        return _prepare(mod, node, inputs, target)

    main = mod["main"]
    body = relay.Tuple([rewrite(Graph.of(main.body), cut), *arguments])
    before = Graph(body)
    function = relay.Function([*main.params, *results], _marked(before, _NOT_SELECTED))
    with target:
        stock, after = _legalize(
            relay.transform.InferType()(tvm.IRModule.from_expr(function)), before
        )
        stock = typed(rewrite_functions(keep_extremes(stock), with_fusion_limit))
        stock = relay.transform.InferType()(relay.transform.FuseOps(_fusion_level())(stock))
    legalized = _reasons(before.calls(), _NOT_SELECTED) - _reasons(after.calls())
    return Fused(stock["main"], finished, list(legalized))


def _reasons(calls: list[Node], default: str | None = None) -> Counter[str]:
    operators = (call.expr for call in calls if call.op and not call.op.startswith("annotation."))
    return Counter(filter(None, (reason_for_tvm(operator) or default for operator in operators)))


def _marked(graph: Graph, reason: str) -> relay.Expr:
    """The graph with this reason on each operator that has none."""
    return rewrite(
        graph,
        lambda node, inputs: left_to_tvm(node.with_inputs(inputs), reason) if node.op else None,
    )


def _fusion_level() -> int:
    """Without fusion each operator still has to become a function, which level 0 does."""
    context = tvm.transform.PassContext.current()
    return 0 if "FuseOps" in list(context.disabled_pass) else context.opt_level


def _prepare(
    mod: tvm.IRModule, call: Node, inputs: list[relay.Expr], target: tvm.target.Target
) -> relay.Expr | None:
    if call.op is None:
        function = callee(mod, call)
        function = with_body(function, _marked(Graph(function.body), _SEALED))
        if "Primitive" in function.attrs:
            return relay.Call(function, inputs, span=call.expr.span)
        return relay.bind(function.body, dict(zip(function.params, inputs, strict=True)))
    if call.op == "on_device":
        return inputs[0]
    if (wide := widened(call, inputs, target)) is not None:
        return wide
    if is_join(call) and call.inputs[0].kind is Kind.TUPLE and _has_aligned_pieces(call):
        stop = relay.annotation.stop_fusion
        return stop(call.with_inputs([relay.Tuple([stop(piece) for piece in inputs[0].fields])]))
    if family_of(call) is Family.JOIN and call.inputs[0].kind is Kind.TUPLE:
        return _in_groups(call, list(inputs[0].fields))
    return None


def _in_groups(join: Node, pieces: list[relay.Expr]) -> relay.Expr | None:
    """A wide join as a tree of narrow ones. LLVM's time grows with the square of a kernel's."""
    if len(pieces) <= _MOST_PIECES:
        return None
    call = join.expr  # on the first level it may be a stack
    while len(pieces) > 1:
        groups = (pieces[at : at + _MOST_PIECES] for at in range(0, len(pieces), _MOST_PIECES))
        joins = (
            relay.Call(call.op, [relay.Tuple(g)], call.attrs, None, join.expr.span) for g in groups
        )
        pieces = list(map(relay.annotation.stop_fusion, joins))
        call = relay.concatenate(pieces, join.attrs["axis"])
    return pieces[0]


def _has_aligned_pieces(join: Node) -> bool:
    """Producers can then write into the result, which beats fusing the concatenate."""
    pieces = [piece.type for piece in join.inputs[0].inputs[:-1]]
    return all(isinstance(p, TensorType) and p.size_bytes % ALIGNMENT == 0 for p in pieces)


def _legalize(stock: tvm.IRModule, before: Graph) -> tuple[tvm.IRModule, Graph]:
    """The legal module, and its graph before constants are folded."""
    for legalize in (
        relay.qnn.transform.CanonicalizeOps(),
        relay.transform.Legalize(),
        relay.transform.SimplifyInference(),
    ):
        stock = relay.transform.InferType()(legalize(stock))
    after = Graph(stock["main"].body)
    if len(after.calls()) != len(before.calls()):  # folding compiles operators, so it is not free
        stock = tvm.transform.Sequential([relay.transform.FoldConstant()])(stock)
    return stock, after
