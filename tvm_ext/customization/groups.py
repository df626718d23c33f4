"""The groups of operators that TVM would fuse. Tuning records are made for such groups."""

import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, Node
from tvm_ext.ir.mutator import rewrite
from tvm_ext.support import stock

_SOURCE = tvm.ir.SourceName("tvm_ext.group")


def fusion_groups(graph: Graph) -> list[list[Node]]:
    """Each group's calls and items, in order. An operator that TVM cannot fuse is its own group."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    alone = [node for node in graph.calls() if node.op and not _can_fuse(node)]
    cut = {*alone, *(node for node in graph.calls() if not node.op)}
    inputs: list[relay.Var] = []
    operands: list[relay.Expr] = []

    def tagged(node: Node, arguments: list[relay.Expr]) -> relay.Expr | None:
        """A copy that carries its number in its span, which fusion keeps."""
        if node.kind is Kind.VAR or node in cut:
            inputs.append(relay.Var("value", node.expr.checked_type))
            operands.extend(arguments)
            return inputs[-1]
        span = tvm.ir.Span(_SOURCE, order[node], 0, 0, 0)
        if node.kind is Kind.ITEM:
            return relay.TupleGetItem(arguments[0], node.index, span)
        if node.kind is Kind.CALL:
            return relay.Call(node.expr.op, arguments, node.expr.attrs, None, span)
        return None

    body = relay.Tuple([rewrite(graph, tagged), *operands])
    with stock.safe_context():
        mod = relay.transform.InferType()(tvm.IRModule.from_expr(relay.Function(inputs, body)))
        fused = relay.transform.FuseOps()(mod)["main"]
    groups = [[node] for node in alone]
    for call in Graph(fused.body).calls():
        if call.op is None:
            members = (
                n for n in Graph(call.expr.op.body).nodes if n.kind in (Kind.CALL, Kind.ITEM)
            )
            groups.append([graph.nodes[n.expr.span.line] for n in members if n.expr.span])
    return [group for group in groups if _is_closed(group)]


def _can_fuse(call: Node) -> bool:
    return all(call.expr.op.get_attr(key) is not None for key in ("TOpPattern", "FTVMStrategy"))


def _is_closed(group: list[Node]) -> bool:
    """Whether the last node is the only one whose value leaves. A tuple may come in between."""
    members = set(group)

    def stays(user: Node) -> bool:
        is_passage = user.kind is Kind.TUPLE and user.users
        return user in members or bool(is_passage and all(map(stays, user.users)))

    return bool(group) and all(stays(user) for node in group[:-1] for user in node.users)
