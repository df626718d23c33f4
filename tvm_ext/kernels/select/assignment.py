"""Covering a graph with kernels, from its result back to its inputs."""

import contextlib
from collections.abc import Iterator

from tvm_ext.ir.graph import Graph, Node
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.kernel import schedules_of
from tvm_ext.kernels.select.attention import attention_kernel
from tvm_ext.kernels.select.formulas import Declined
from tvm_ext.kernels.select.groups import Fused, Group, Groups, Proposal
from tvm_ext.kernels.select.heavy import heavy_kernels
from tvm_ext.kernels.select.light import light_kernel
from tvm_ext.kernels.select.shuffle import find_shuffles


def assign_kernels(graph: Graph, cpu: Cpu) -> dict[Node, Fused | None]:
    """Each node whose value has to exist, inputs first, with its kernel. None stays as it is."""
    groups = Groups(graph, cpu.lanes)
    find_shuffles(groups, cpu)
    needed, covered = {graph.result}, {}
    for node in reversed(graph.nodes):
        if node in needed:
            fused = covered[node] = _first_that_fits(groups, node, cpu) if node.inputs else None
            needed.update(fused.operands.nodes if fused else node.inputs)
    return dict(reversed(covered.items()))


def _first_that_fits(groups: Groups, node: Node, cpu: Cpu) -> Fused | None:
    for proposal in _proposals(groups, node, cpu):
        with contextlib.suppress(Declined):
            fused = proposal()
            if schedules_of(fused.kernel):
                return fused
    return None


def _proposals(groups: Groups, node: Node, cpu: Cpu) -> Iterator[Proposal]:
    if group := groups.by_exit.get(node):
        yield lambda: attention_kernel(groups, group, cpu)
        yield from heavy_kernels(groups, group, cpu)
        # The epilogue is computed apart, and the anchor gets another chance without it.
        groups.claimed.difference_update(group.epilogue)
        groups.by_exit[group.node] = Group(group.anchor)
    if node in groups.shuffles:
        yield lambda: groups.shuffles[node]
    yield lambda: light_kernel(groups, node, cpu)
