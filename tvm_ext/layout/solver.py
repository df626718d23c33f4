"""Choosing one option per operator so that few tensors are needed in more than one layout.

Variable elimination finds the optimum. Where its tables would grow too large, some variables are
frozen and the rest are solved exactly around them; only improvements are kept.
"""

import heapq
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

TABLE_LIMIT = 1 << 12
_REFINEMENTS = 2

Choice = dict[int, int]
_Factor = tuple[list[int], np.ndarray]


@dataclass(frozen=True)
class Net:
    """Costs `weight` for each distinct label after the first.

    A pin is a variable and the label that each of its options puts on the net; None puts none.
    """

    weight: int
    pins: tuple[tuple[int, tuple[Hashable, ...]], ...]


@dataclass(frozen=True)
class Problem:
    costs: Sequence[Sequence[int]]  # for each variable, the price of each option
    nets: Sequence[Net]

    def cost(self, choice: Sequence[int]) -> int:
        return _cost(self.costs, self.nets, dict(enumerate(choice)))


def solve(problem: Problem, *, table_limit: int = TABLE_LIMIT) -> list[int]:
    """An option for each variable. Never dearer than option 0 everywhere."""
    choice = [0] * len(problem.costs)
    for variables, nets in _components(problem):
        for variable, option in _solve_part(problem.costs, variables, nets, table_limit).items():
            choice[variable] = option
    return choice


def _cost(costs: Sequence[Sequence[int]], nets: Sequence[Net], choice: Choice) -> int:
    total = sum(costs[variable][option] for variable, option in choice.items())
    for net in nets:
        labels = {labels[choice.get(variable, 0)] for variable, labels in net.pins} - {None}
        total += net.weight * max(len(labels) - 1, 0)
    return total


def _scope(net: Net) -> list[int]:
    """The variables whose option matters to a net."""
    return list(dict.fromkeys(variable for variable, labels in net.pins if len(set(labels)) > 1))


def _components(problem: Problem) -> Iterator[tuple[list[int], list[Net]]]:
    scopes = [_scope(net) for net in problem.nets]
    nets_of: list[list[int]] = [[] for _ in problem.costs]
    for number, scope in enumerate(scopes):
        for variable in scope:
            nets_of[variable].append(number)
    reached: set[int] = set()
    for start, options in enumerate(problem.costs):
        if len(options) == 1 or start in reached:
            continue
        reached.add(start)
        variables, nets = [start], dict[int, Net]()
        for variable in variables:
            for number in nets_of[variable]:
                if number not in nets:
                    nets[number] = problem.nets[number]
                    variables += [other for other in scopes[number] if other not in reached]
                    reached.update(scopes[number])
        yield sorted(variables), list(nets.values())


def _solve_part(
    costs: Sequence[Sequence[int]], variables: list[int], nets: list[Net], limit: int
) -> Choice:
    sizes = {variable: len(costs[variable]) for variable in variables}
    order, frozen = _elimination_order(sizes, nets, limit, keep_free=())
    if not frozen:
        return _eliminate(costs, nets, order, {})
    # Like options have like numbers, so moving all frozen variables at once crosses the barrier
    # that no single move can.
    trials = (
        _eliminate(costs, nets, order, {v: min(option, sizes[v] - 1) for v in frozen})
        for option in range(max(sizes[variable] for variable in frozen))
    )
    best = min(trials, key=lambda choice: _cost(costs, nets, choice))
    for _ in range(_REFINEMENTS):
        order, frozen = _elimination_order(sizes, nets, limit, keep_free=frozen)
        best = _eliminate(costs, nets, order, {variable: best[variable] for variable in frozen})
    return best


def _elimination_order(
    sizes: Mapping[int, int], nets: list[Net], limit: int, keep_free: Collection[int]
) -> tuple[list[int], set[int]]:
    """Smallest table first, and the variables to freeze so that no table exceeds the limit."""
    frozen: set[int] = set()
    scopes = [sorted(_scope(net), key=lambda v: v not in keep_free) for net in nets]
    for scope in scopes:
        entries = 1
        for variable in scope:
            if variable not in frozen and (entries := entries * sizes[variable]) > limit:
                frozen.add(variable)
                entries = limit
    neighbours: dict[int, set[int]] = {v: set() for v in sizes if v not in frozen}
    for scope in scopes:
        free = {variable for variable in scope if variable not in frozen}
        for variable in free:
            neighbours[variable] |= free - {variable}

    def table(variable: int) -> int:
        entries = sizes[variable]
        for other in neighbours[variable]:
            if (entries := entries * sizes[other]) > limit:
                return limit + 1
        return entries

    order = []
    queue = sorted((table(variable), variable) for variable in neighbours)
    while queue:
        entries, variable = heapq.heappop(queue)
        if variable not in neighbours or entries != table(variable):
            continue
        if entries > limit:
            heapq.heappush(queue, (entries, variable))
            around = [variable, *neighbours[variable]]
            variable = max(around, key=lambda v: (v not in keep_free, len(neighbours[v]), v))
            frozen.add(variable)
        else:
            order.append(variable)
        others = neighbours.pop(variable)
        for other in others:
            neighbours[other].discard(variable)
            if variable not in frozen:
                neighbours[other] |= others - {other}
            heapq.heappush(queue, (table(other), other))
    return order, frozen


def _eliminate(
    costs: Sequence[Sequence[int]], nets: list[Net], order: list[int], fixed: Choice
) -> Choice:
    """The best options for the variables in `order`, given the others'."""
    step = {variable: number for number, variable in enumerate(order)}
    buckets: list[list[_Factor]] = [
        [([number], np.array(costs[variable], np.int64))] for number, variable in enumerate(order)
    ]
    for net in nets:
        if scope := sorted(step[variable] for variable in _scope(net) if variable in step):
            buckets[scope[0]].append((scope, _net_table(net, [order[s] for s in scope], fixed)))
    decisions = []
    for bucket in buckets:
        scope = sorted({number for numbers, _ in bucket for number in numbers})
        total = np.zeros((), np.int64)
        for numbers, table in bucket:
            total = total + table[tuple(slice(None) if s in numbers else None for s in scope)]
        decisions.append((scope[1:], total.argmin(0)))
        if scope[1:]:
            buckets[scope[1]].append((scope[1:], total.min(0)))
    choice = dict(fixed)
    for variable, (later, best) in zip(reversed(order), reversed(decisions), strict=True):
        choice[variable] = int(best[tuple(choice[order[number]] for number in later)])
    return choice


def _net_table(net: Net, variables: list[int], fixed: Choice) -> np.ndarray:
    certain = {labels[fixed.get(v, 0)] for v, labels in net.pins if v not in variables} - {None}
    open_pins = [(variables.index(v), labels) for v, labels in net.pins if v in variables]
    extents = {position: len(labels) for position, labels in open_pins}
    distinct = np.full([extents[position] for position in range(len(variables))], len(certain))
    for label in {label for _, labels in open_pins for label in labels} - certain - {None}:
        used = np.zeros(distinct.shape, bool)
        for position, labels in open_pins:
            options = [option for option, own in enumerate(labels) if own == label]
            used[(slice(None),) * position + (options,)] = True
        distinct += used
    return net.weight * np.maximum(distinct - 1, 0).astype(np.int64)
