"""Keeping TVM's fused expressions small.

TVM inlines a fused operator once for each read of it. Along a chain of operators that read their
input twice, the expression doubles at every step, and lowering it never ends.
"""

from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, Node, TensorType
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.operators import TABLE

_MOST_TERMS = 96


def is_injective(node: Node) -> bool:
    pattern = node.expr.op.get_attr("TOpPattern") if node.op else None
    return pattern is not None and pattern <= relay.op.OpPattern.INJECTIVE


def with_fusion_limit(graph: Graph) -> relay.Expr:
    """The graph with a `stop_fusion` after each operator whose inlined form has grown too large."""
    terms: dict[Node, int] = {}

    def limit(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
        is_call = node.kind is Kind.CALL
        if not (is_injective(node) if is_call else node.kind in (Kind.TUPLE, Kind.ITEM)):
            return None
        # Unless its row says otherwise, an operator counts as reading twice, as `sign` does.
        reads = 1 if not is_call or (node.op in TABLE and TABLE[node.op].reads_once) else 2
        total = 1 + reads * sum(terms.get(source, 0) for source in node.inputs)
        if total > _MOST_TERMS and is_call and isinstance(node.type, TensorType):
            return relay.annotation.stop_fusion(node.with_inputs(inputs))
        terms[node] = total
        return None

    return rewrite(graph, limit)
