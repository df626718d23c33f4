"""Which runs of kernels become a chain: those that lower the peak of memory, or save time."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvm_ext.ir.graph import Node, TensorType
from tvm_ext.ir.sizes import most
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.library.chain import Chain, Chainable, Footing, Link
from tvm_ext.kernels.select.formulas import Operands
from tvm_ext.kernels.select.matcher import Fused, sources_of

_MOST_LINKS = 6
_FEWEST_ROWS = 12  # for the threads to share
_BARRIER_CYCLES = 4000  # that two threads lose between two kernels
_SHARED_CYCLES = 4000  # what it must save to compile a kernel again that other layers share
_REPEATED_SHARE = 0.04  # of its time that a cut may cost a chain, to save memory
_WORTH_SAVING = 1.1  # a peak that is less than this above the least stays


@dataclass(frozen=True, eq=False)
class _Run:
    """Some kernels in a row, as one."""

    nodes: Sequence[Node]
    fused: Fused
    live_bytes: int
    cycles: float = 0  # that it adds on two threads


def chained(
    assigned: Mapping[Node, Fused | str],
    schedules: Mapping[Node, Schedule],
    apart: Collection[Node],
) -> dict[Node, Fused | str]:
    """The assignment with each chain at its last link's node, and without its other links."""
    finder = _Finder(assigned, schedules, apart)
    options = [list(finder.runs(start)) for start in range(len(finder.order))]
    # Sizing a chain's rings takes long, so only those that are wanted are asked.
    while too_large := {run for run in _cheapest(options) if not _fits(run)}:
        options = [[run for run in runs if run not in too_large] for runs in options]
    result = dict(assigned)
    for run in _cheapest(options):
        result[run.nodes[-1]] = run.fused
        for node in run.nodes[:-1]:
            del result[node]
    return result


def _cheapest(options: Sequence[Sequence[_Run]]) -> Iterator[_Run]:
    """Runs that take each kernel once, with about the lowest peak, and then the fewest cycles."""
    starts, peaks = range(len(options) - 1, -1, -1), [0] * (len(options) + 1)
    for n in starts:
        peaks[n] = min(max(run.live_bytes, peaks[n + len(run.nodes)]) for run in options[n])
    cycles, chosen = {len(options): 0.0}, {}
    for n in starts:
        low = (run for run in options[n] if run.live_bytes <= _WORTH_SAVING * peaks[0])
        totals = {
            run: run.cycles + cycles[n + len(run.nodes)]
            for run in low
            if n + len(run.nodes) in cycles
        }
        if totals:
            chosen[n], cycles[n] = min(totals.items(), key=lambda item: item[1])
    start = 0
    while start in chosen:
        yield chosen[start]
        start += len(chosen[start].nodes)


def _fits(run: _Run) -> bool:
    if not isinstance(chain := run.fused.kernel, Chain):
        return True
    cached_bytes = chain.stack_bytes + sum(link.footing.weight_bytes for link in chain.links)
    return chain.stack_bytes <= chain.cpu.stack_bytes and cached_bytes <= chain.cpu.l2_bytes


class _Finder:
    def __init__(
        self, assigned: Mapping[Node, Fused | str], schedules: Mapping[Node, Schedule],
        apart: Collection[Node],
    ) -> None:  # fmt: skip
        self.kernels = {node: f for node, f in assigned.items() if isinstance(f, Fused)}
        self.order, self.schedules = list(self.kernels), schedules
        self.readers = defaultdict[Node, set[Node]](set)
        for node, found in assigned.items():
            for source in sources_of(node, found):
                self.readers[source].add(node)
        self.footings = {node: self._footing(node) for node in self.order if node not in apart}
        self.uses = Counter(fused.kernel for fused in self.kernels.values())
        self.held_bytes = self._held_bytes(assigned)

    def _footing(self, node: Node) -> Footing | None:
        fused, kernel = self.kernels[node], self.kernels[node].kernel
        if not isinstance(kernel, Chainable) or kernel.cpu.fusion < 0 or len(node.shape) != 5:
            return None
        if any(member.is_free for member in fused.operands.computed):
            return None
        footing = kernel.footing(self.schedules[node]) if node.shape[2] >= _FEWEST_ROWS else None
        return footing if footing and footing.shape == node.shape else None

    def _held_bytes(self, assigned: Mapping[Node, Fused | str]) -> dict[Node, int]:
        """Before each node, of the computed tensors that it or a later one reads."""
        held, total, unread = {}, 0, {node: len(users) for node, users in self.readers.items()}
        for node, found in assigned.items():
            held[node] = total
            total += _size_bytes(node)
            for source in set(sources_of(node, found)):
                unread[source] -= 1
                total -= 0 if unread[source] else _size_bytes(source)
        return held

    def runs(self, start: int) -> Iterator[_Run]:
        """The kernel at this place alone, and each chain that may start there."""
        first = self.order[start]
        yield _Run([first], self.kernels[first], self.held_bytes[first] + _size_bytes(first))
        for stop in range(start + 2, min(start + _MOST_LINKS, len(self.order)) + 1):
            nodes = self.order[start:stop]
            if not all(map(self.footings.get, nodes)):
                return
            if all(self.readers[node] and self.readers[node] <= {*nodes} for node in nodes[:-1]):
                chain, fused = self._joined(nodes)
                if not chain.reads_whole_rows:
                    return
                cycles = chain.cut_cycles - _BARRIER_CYCLES * (len(nodes) - 1)
                if cycles <= _REPEATED_SHARE * chain.cycles:
                    cycles += _SHARED_CYCLES * sum(self.uses[x.kernel] > 1 for x in chain.links)
                    yield _Run(
                        nodes, fused, self.held_bytes[first] + _size_bytes(nodes[-1]), cycles
                    )

    def _joined(self, nodes: Sequence[Node]) -> tuple[Chain, Fused]:
        members, links = [self.kernels[node] for node in nodes], []
        outer = list(dict.fromkeys(n for f in members for n in f.operands.nodes if n not in nodes))
        for node, fused in zip(nodes, members, strict=True):
            kernel, footing, read = fused.kernel, self.footings[node], fused.operands.nodes
            assert isinstance(kernel, Chainable) and footing
            numbers = tuple(~nodes.index(n) if n in nodes else outer.index(n) for n in read)
            links.append(
                Link(
                    kernel, self.schedules[node], footing, node.tensor, len(fused.weights), numbers
                )
            )
        chain = Chain(members[0].kernel.cpu, tuple(links))
        computed = {node: None for fused in members for node in fused.operands.computed}
        weights = tuple(weight for fused in members for weight in fused.weights)
        return chain, Fused(chain, Operands(nodes=outer, computed=computed), weights)


def _size_bytes(node: Node) -> int:
    """In the arena, which holds no inputs or constants."""
    return most(node.type.size_bytes) if node.inputs and isinstance(node.type, TensorType) else 0
