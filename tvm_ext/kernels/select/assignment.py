"""Assigning kernels to a graph's nodes, from its result back to its inputs."""

import contextlib
from collections.abc import Sequence

from tvm_ext.ir.graph import Graph, Node
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.kernel import schedules_of
from tvm_ext.kernels.select.formulas import Declined
from tvm_ext.kernels.select.groups import Groups
from tvm_ext.kernels.select.matcher import Fused, Matcher


def assign_kernels(
    graph: Graph, cpu: Cpu, library: Sequence[type[Matcher]]
) -> dict[Node, Fused | None]:
    """Each node whose value has to exist, inputs first, with its kernel. None stays as it is."""
    groups = Groups(graph, cpu)
    matchers = [kind(groups) for kind in library]
    needed, assigned = {graph.result}, {}
    for node in reversed(graph.nodes):
        if node in needed:
            fused = assigned[node] = _first_that_fits(matchers, node) if node.inputs else None
            needed.update(fused.operands.nodes if fused else node.inputs)
    return dict(reversed(assigned.items()))


def _first_that_fits(matchers: Sequence[Matcher], node: Node) -> Fused | None:
    for matcher in matchers:
        for proposal in matcher.proposals(node):
            with contextlib.suppress(Declined):
                fused = proposal()
                if schedules_of(fused.kernel):
                    return fused
    return None
