"""Grouping the nodes of a DAG into the fewest regions, connected or not. Plain data only.

A schedule is a sequence of targets. Each phase runs every node of its target that is ready or
becomes ready, and host nodes run for free in between. Every acyclic grouping is matched by such
a schedule, so only the sequence is left to choose. For one target there is no choice and the
result is minimal (typed fusion; Kennedy and McKinley, 1993). For several, this is a shortest
common supersequence of all paths, which is NP-hard, and a beam search chooses.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

_BEAM_WIDTH = 12

Regions = list[list[int]]


@dataclass(frozen=True)
class Problem:
    """Nodes are numbered so that each comes after its inputs. Target None is the host."""

    inputs: Sequence[Sequence[int]]
    targets: Sequence[str | None]

    @cached_property
    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.inputs]
        for node, sources in enumerate(self.inputs):
            for source in sources:
                users[source].append(node)
        return users

    @cached_property
    def names(self) -> list[str]:
        return [target for target in dict.fromkeys(self.targets) if target is not None]


@dataclass
class _Progress:
    """The state after some phases."""

    missing: "array[int]"  # for each node, how many inputs have not run
    ready: dict[str, tuple[int, ...]]
    ahead: dict[str, tuple[int, ...]]  # the largest `_phases_ahead` among each target's ready nodes
    done: int = 0
    history: tuple | None = None  # (the last phase's nodes, the history before it)

    def rank(self) -> tuple[int, int, int]:
        """Smaller is more promising. The first field bounds the phases still to come."""
        overall, *each = (max(column) for column in zip(*self.ahead.values(), strict=True))
        return max(overall, sum(each)), overall + sum(each), -self.done


def fewest_regions(problem: Problem) -> Regions:
    """Regions of one target each that cover all but the host's nodes and form no cycle."""
    if not problem.names:
        return []
    search = _Search(problem)
    beam = [search.start()]
    while any(beam[0].ready.values()):
        successors: dict[tuple[int, ...], _Progress] = {}
        for state in beam:
            for target in problem.names:
                if state.ready[target]:
                    after = search.run_phase(state, target)
                    successors.setdefault(tuple(sorted(sum(after.ready.values(), ()))), after)
        beam = sorted(successors.values(), key=_Progress.rank)[:_BEAM_WIDTH]
    regions, history = [], beam[0].history
    while history is not None:
        nodes, history = history
        regions.append(sorted(nodes))
    return regions[::-1]


def latest_regions(problem: Problem) -> Regions:
    """Like `fewest_regions`, but a node that fits several regions joins the last, not the first."""
    last = len(problem.inputs) - 1
    users = [[last - user for user in found] for found in reversed(problem.users)]
    mirrored = fewest_regions(Problem(users, problem.targets[::-1]))
    return [[last - node for node in reversed(region)] for region in reversed(mirrored)]


class _Search:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.nothing_ahead = (0,) * (1 + len(problem.names))
        counted = [set(problem.names), *({name} for name in problem.names)]
        self.ahead = list(zip(*(_phases_ahead(problem, names) for names in counted), strict=True))

    def start(self) -> _Progress:
        problem = self.problem
        state = _Progress(
            array("i", map(len, problem.inputs)),
            dict.fromkeys(problem.names, ()),
            dict.fromkeys(problem.names, self.nothing_ahead),
        )
        self._run_host(state, [node for node, sources in enumerate(problem.inputs) if not sources])
        return state

    def run_phase(self, before: _Progress, target: str) -> _Progress:
        state = _Progress(
            before.missing[:],
            {**before.ready, target: ()},
            {**before.ahead, target: self.nothing_ahead},
            before.done,
        )
        nodes, others = self._drain(state, list(before.ready[target]), target)
        state.history = (nodes, before.history)
        self._run_host(state, others)
        return state

    def _run_host(self, state: _Progress, ready: list[int]) -> None:
        _, waiting = self._drain(state, ready, None)
        for target in self.problem.names:
            if new := tuple(node for node in waiting if self.problem.targets[node] == target):
                state.ready[target] += new
                rows = (state.ahead[target], *(self.ahead[node] for node in new))
                state.ahead[target] = tuple(map(max, *rows))

    def _drain(
        self, state: _Progress, ready: list[int], target: str | None
    ) -> tuple[list[int], list[int]]:
        """Run all that `target` can. Returns the nodes that ran, and the others now ready."""
        targets, users, missing = self.problem.targets, self.problem.users, state.missing
        ran, others = [], []
        for node in ready:  # grows as we go
            if targets[node] != target:
                others.append(node)
                continue
            ran.append(node)
            for user in users[node]:
                missing[user] -= 1
                if not missing[user]:
                    ready.append(user)
        state.done += len(ran)
        return ran, others


def _phases_ahead(problem: Problem, counted: set[str]) -> list[int]:
    """For each node, the most phases of these targets that one path from it needs."""
    targets = problem.targets
    ahead = [0] * len(targets)
    for node in reversed(range(len(targets))):
        own = int(targets[node] in counted)
        ahead[node] = max(
            (ahead[user] + own * (targets[user] != targets[node]) for user in problem.users[node]),
            default=own,
        )
    return ahead
