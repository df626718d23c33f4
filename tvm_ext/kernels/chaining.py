"""Which runs of kernels become a chain: those that lower the peak of memory, or save time."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from tvm_ext.ir.graph import Kind, Node, TensorType
from tvm_ext.ir.sizes import most
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.library.chain import Chain, Chainable, Link
from tvm_ext.kernels.select.formulas import Operands
from tvm_ext.kernels.select.matcher import Fused, sources_of

_MOST_LINKS = 5
_FEWEST_ROWS = 12  # for the threads to share
_BARRIER_CYCLES = 4000  # that two threads lose between two kernels
_REPEATED_SHARE = 0.03  # of its time that a cut may cost a chain, to save memory


def chained(
    assigned: Mapping[Node, Fused | str],
    schedules: Mapping[Node, Schedule],
    apart: Collection[Node],
) -> dict[Node, Fused | str]:
    """The assignment with each chain at its last link's node, and without its other links."""
    runs, result = _Runs(assigned, schedules, apart), dict(assigned)
    order, start = list(schedules), 0
    while start < len(order):
        length, fused = runs.best(order[start : start + _MOST_LINKS + 1])
        *inner, last = order[start : start + length]
        result[last], start = fused, start + length
        for node in inner:
            del result[node]
    return result


class _Runs:
    def __init__(
        self, assigned: Mapping[Node, Fused | str], schedules: Mapping[Node, Schedule],
        apart: Collection[Node],
    ) -> None:  # fmt: skip
        self.kernels = {node: f for node, f in assigned.items() if isinstance(f, Fused)}
        self.schedules, self.readers = schedules, defaultdict[Node, set[Node]](set)
        for node, found in assigned.items():
            for source in sources_of(node, found):
                self.readers[source].add(node)
        self.footings = {
            node: footing
            for node, fused in self.kernels.items()
            if isinstance(fused.kernel, Chainable) and fused.kernel.cpu.fusion >= 0
            and node not in apart and not any(n.is_free for n in fused.operands.computed)
            and len(node.shape) == 5 and node.shape[2] >= _FEWEST_ROWS
            and (footing := fused.kernel.footing(schedules[node]))
        }  # fmt: skip
        others = self.kernels.keys() - self.footings.keys()
        self.floor_bytes = max((_live_bytes(n, self.kernels[n]) for n in others), default=0)

    def best(self, following: Sequence[Node]) -> tuple[int, Fused]:
        """The kernel for the first of these nodes, and how many of them it takes."""

        def cost(option: tuple[int, Fused, float]) -> tuple[int, float]:
            length, fused, cycles = option
            after = [_live_bytes(node, self.kernels[node]) for node in following[length:][:1]]
            return max(self.floor_bytes, _live_bytes(following[length - 1], fused), *after), cycles

        alone = 1, self.kernels[following[0]], 0.0
        length, fused, _ = min([alone, *self._chains(following[:_MOST_LINKS])], key=cost)
        return length, fused

    def _chains(self, following: Sequence[Node]) -> Iterator[tuple[int, Fused, float]]:
        """(length, kernel, the cycles that it adds on two threads) of each that is possible."""
        for length in range(2, len(following) + 1):
            run = following[:length]
            if not self.footings.keys() >= {*run}:
                return
            if not all(self.readers[node] and self.readers[node] <= {*run} for node in run[:-1]):
                continue
            chain, fused = self._joined(run)
            if not chain.reads_whole_rows:
                return
            cached = chain.stack_bytes + sum(link.footing.weight_bytes for link in chain.links)
            cycles = chain.cut_cycles - _BARRIER_CYCLES * (length - 1)
            fits = (
                chain.stack_bytes <= chain.cpu.stack_bytes and cached <= chain.cpu.l2_bytes * 3 // 4
            )
            if fits and cycles <= _REPEATED_SHARE * chain.cycles:
                yield length, fused, cycles

    def _joined(self, run: Sequence[Node]) -> tuple[Chain, Fused]:
        members, links = [self.kernels[node] for node in run], []
        outer = list(dict.fromkeys(n for f in members for n in f.operands.nodes if n not in run))
        for node, fused in zip(run, members, strict=True):
            assert isinstance(fused.kernel, Chainable)
            numbers = tuple(
                ~run.index(n) if n in run else outer.index(n) for n in fused.operands.nodes
            )
            plan = self.schedules[node], self.footings[node]
            links.append(Link(fused.kernel, *plan, node.tensor, len(fused.weights), numbers))
        chain = Chain(members[0].kernel.cpu, tuple(links))
        computed = {node: None for fused in members for node in fused.operands.computed}
        weights = tuple(weight for fused in members for weight in fused.weights)
        return chain, Fused(chain, Operands(nodes=outer, computed=computed), weights)


def _live_bytes(node: Node, fused: Fused) -> int:
    """What the arena holds for a kernel while it runs."""
    computed = (
        n.type for n in (node, *fused.operands.nodes) if n.kind is not Kind.CONSTANT and n.inputs
    )
    return sum(most(tensor.size_bytes) for tensor in computed if isinstance(tensor, TensorType))
