"""Assigning kernels to a graph's nodes, from its result back to its inputs."""

from collections.abc import Sequence

from tvm_ext.ir.graph import Graph, Node
from tvm_ext.ir.sizes import FreeExtent
from tvm_ext.kernels.isa.cpu import KIB, Cpu
from tvm_ext.kernels.kernel import schedules_of
from tvm_ext.kernels.select.formulas import Declined
from tvm_ext.kernels.select.fusible import why_unmatched
from tvm_ext.kernels.select.groups import Groups
from tvm_ext.kernels.select.matcher import Fused, Matcher, sources_of


def assign_kernels(
    graph: Graph, cpu: Cpu, library: Sequence[type[Matcher]]
) -> dict[Node, Fused | str]:
    """Each node whose value has to exist, inputs first, with its kernel or why it has none."""
    groups = Groups(graph, cpu)
    matchers = [kind(groups) for kind in library]
    needed, assigned = {graph.result}, {}
    for node in reversed(graph.nodes):
        if node in needed:
            found = _first_that_fits(matchers, node) if node.inputs else ""
            assigned[node] = found = found or groups.declined.get(node) or why_unmatched(node)
            needed.update(sources_of(node, found))
            if node.op is None and isinstance(found, str) and found:  # a part speaks for its split
                groups.declined.setdefault(node.inputs[0], found)
    made = needed - assigned.keys()  # constants that a formula derived from the graph's
    return dict.fromkeys(made, "") | dict(reversed(assigned.items()))


def _first_that_fits(matchers: Sequence[Matcher], node: Node) -> Fused | str:
    """Failing that, why the last and plainest proposal did not; empty if there was none."""
    reason = ""
    for matcher in matchers:
        for proposal in matcher.proposals(node):
            try:
                fused = proposal()
                if schedules_of(fused.kernel):
                    return fused
            except (Declined, FreeExtent) as declined:
                reason = str(declined)
                continue
            reason = f"its scratch does not fit {matcher.cpu.stack_bytes // KIB} KiB of stack"
    return reason
