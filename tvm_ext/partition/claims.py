"""Shielding what a back end takes as it is written, from the passes before `Partition`."""

import itertools
from collections.abc import Sequence

import tvm
from tvm import relay

from tvm_ext.ir.composites import applied, composite_name, from_constants, hidden, merged, operators
from tvm_ext.ir.convolutions import read_convolution, read_matrix_product
from tvm_ext.ir.graph import Graph, Node
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import graphs_of, rewrite_functions, typed
from tvm_ext.partition.dataflow import straightened
from tvm_ext.partition.targets import OwnTarget, Target, spoken_for, with_composites


def with_claims(mod: tvm.IRModule, targets: Sequence[Target]) -> tvm.IRModule:
    """The user's back ends claim their matches, and ours the layers of a model's file.

    A user's back end is asked again about the simplified operators, so none of ours that comes
    after it claims anything yet.
    """
    if users := [target for target in targets if not isinstance(target, OwnTarget)]:
        mod = _with_users_claims(mod, targets[: targets.index(users[-1]) + 1], users)
    for target in itertools.takewhile(lambda target: target not in users, targets):
        assert isinstance(target, OwnTarget)
        mod = target.merge_source_layers(mod)
    return mod


def _with_users_claims(
    mod: tvm.IRModule, targets: Sequence[Target], users: Sequence[Target]
) -> tvm.IRModule:
    """Our own back ends match too, but only to keep their priority."""

    def hide(graph: Graph) -> relay.Expr:
        constant = from_constants(graph)
        claimed = (node for node in spoken_for(graph, users) if not _can_wait(node, constant))
        return merged(graph, [hidden(node) for node in claimed])

    def release(graph: Graph) -> relay.Expr:
        constant = from_constants(graph)

        def rule(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
            owner = next((t for t in targets if composite_name(node) and not t.refusal(node)), None)
            is_free = owner is not None and (owner not in users or _can_wait(node, constant))
            is_new = composite_name(node) not in given
            return applied(node.expr.op, inputs) if is_free and is_new else None

        return rewrite(graph, rule)

    given = {composite_name(call) for graph in graphs_of(mod) for call in graph.calls()}
    mod = with_composites(typed(rewrite_functions(mod, straightened)), targets)
    return typed(rewrite_functions(typed(rewrite_functions(mod, hide)), release))


def _can_wait(node: Node, constant: set[Node]) -> bool:
    """Work on constants is folded. A lone layer stays itself, and takes in the scales after it."""
    if node in constant or not node.is_static:
        return True
    inner = operators(node)
    return len(inner) == 1 and bool(read_convolution(inner[0]) or read_matrix_product(inner[0]))
