"""Grouping the nodes of a DAG into few connected regions. Plain data only."""

from collections.abc import Iterable

from tvm_ext.partition.phases import Problem, Regions, fewest_regions

# A merge is declined if proving it free of cycles would visit more groups than this.
_SEARCH_BUDGET = 1000


def connected_regions(problem: Problem) -> Regions:
    """Like `fewest_regions`, but the edges among each region's nodes hold it together.

    Neighbours merge greedily wherever no cycle results. The outcome depends on where that starts,
    so it starts from the earliest schedule, from the latest, and from single nodes.
    """
    last = len(problem.targets) - 1
    backwards = Problem(
        [[last - user for user in users] for users in reversed(problem.users)],
        problem.targets[::-1],
    )
    latest = [[last - node for node in reversed(nodes)] for nodes in fewest_regions(backwards)]
    starts: list[Regions] = [fewest_regions(problem), latest[::-1], []]
    return min((_merge_neighbours(problem, pieces(problem, start)) for start in starts), key=len)


def pieces(problem: Problem, regions: Regions) -> Regions:
    """The connected parts of each region."""
    found = []
    for region in regions:
        unseen = set(region)
        for first in region:
            if first in unseen:
                unseen.remove(first)
                piece = [first]
                for node in piece:  # grows as we go
                    near = unseen.intersection((*problem.inputs[node], *problem.users[node]))
                    unseen -= near
                    piece.extend(near)
                found.append(sorted(piece))
    return found


def _merge_neighbours(problem: Problem, start: Regions) -> Regions:
    groups = _Groups(problem, start)
    edges = [
        (source, node)
        for node, target in enumerate(problem.targets)
        for source in sorted(problem.inputs[node], reverse=True)
        if target is not None and problem.targets[source] == target
    ]
    # A merge can absorb the detour that forbade an earlier one, hence the further rounds.
    for _ in range(3):
        edges = [edge for edge in edges if not groups.merge(*edge)]
    regions: dict[int, list[int]] = {}
    for node, target in enumerate(problem.targets):
        if target is not None:
            regions.setdefault(groups.find(node), []).append(node)
    return list(regions.values())


class _Groups:
    """A DAG under contraction, kept in topological order (Pearce and Kelly, 2006)."""

    def __init__(self, problem: Problem, start: Regions) -> None:
        self.leader = list(range(len(problem.targets)))
        for region in start:
            for node in region:
                self.leader[node] = region[0]
        self.before: dict[int, set[int]] = {group: set() for group in self.leader}
        self.after: dict[int, set[int]] = {group: set() for group in self.leader}
        for node, sources in enumerate(problem.inputs):
            for source in sources:
                if (early := self.leader[source]) != (late := self.leader[node]):
                    self.before[late].add(early)
                    self.after[early].add(late)
        self.position = {group: place for place, group in enumerate(self._sorted())}

    def find(self, node: int) -> int:
        while self.leader[node] != node:
            self.leader[node] = self.leader[self.leader[node]]
            node = self.leader[node]
        return node

    def merge(self, source: int, user: int) -> bool:
        """Put both ends of an edge in one group, unless another path joins their groups."""
        early, late = self.find(source), self.find(user)
        if early == late:
            return True
        following = self._between(early, late, self.after)
        preceding = None if following is None else self._between(late, early, self.before)
        if following is None or preceding is None:
            return False
        places = sorted(self.position[g] for g in (early, late, *preceding, *following))
        kept = self._contract(early, late)
        self.position.update(zip((*preceding, kept), places, strict=False))
        self.position.update(zip(reversed(following), reversed(places), strict=False))
        return True

    def _sorted(self) -> Iterable[int]:
        missing = {group: len(sources) for group, sources in self.before.items()}
        order = [group for group, count in missing.items() if not count]
        for group in order:  # grows as we go
            for user in sorted(self.after[group]):
                missing[user] -= 1
                if not missing[user]:
                    order.append(user)
        return order

    def _between(self, start: int, end: int, edges: dict[int, set[int]]) -> list[int] | None:
        """What `start` reaches without passing `end`'s position; None if that leads to `end`."""
        low, high = sorted((self.position[start], self.position[end]))
        seen: set[int] = set()
        stack = [start]
        while stack:
            for group in edges[stack.pop()]:
                if group not in seen and low < self.position[group] < high:
                    if end in edges[group] or len(seen) >= _SEARCH_BUDGET:
                        return None
                    seen.add(group)
                    stack.append(group)
        return sorted(seen, key=self.position.__getitem__)

    def _contract(self, *pair: int) -> int:
        gone, kept = sorted(pair, key=lambda g: len(self.before[g]) + len(self.after[g]))
        self.leader[gone] = kept
        for edges, opposite in ((self.before, self.after), (self.after, self.before)):
            for group in edges.pop(gone):
                opposite[group].discard(gone)
                if group != kept:
                    opposite[group].add(kept)
                    edges[kept].add(group)
        return kept
