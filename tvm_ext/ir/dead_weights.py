"""Following a module's weights through the stages, to give back those that were replaced."""

from collections.abc import Sequence

import tvm

from tvm_ext.ir.graph import Graph, Kind
from tvm_ext.ir.passes import graphs_of
from tvm_ext.support.heap import release_dead_weights


class DeadWeights:
    """It holds the graphs of the latest module, so checks and passes need not read them again."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self._graphs, self._made_bytes = graphs_of(mod), 0

    def release(self, successor: tvm.IRModule | None = None) -> None:
        """After a stage. `successor` is its result, unless no later stage replaces weights."""
        if successor is None:
            self._graphs = []
        else:
            old, self._graphs = _sizes(self._graphs), graphs_of(successor)
            new = _sizes(self._graphs)
            self._made_bytes += sum(new[memory] for memory in new.keys() - old.keys())
        release_dead_weights(self._made_bytes)


def _sizes(graphs: Sequence[Graph]) -> dict[int, int]:
    """By the address of each constant's data."""
    constants = (n for graph in graphs for n in graph.nodes if n.kind is Kind.CONSTANT)
    return {n.expr.data.handle.contents.data: n.tensor.size_bytes for n in constants}
