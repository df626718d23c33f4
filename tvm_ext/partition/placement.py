"""Deciding where each call of a function runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tvm_ext.backends.backend import Estimate
from tvm_ext.ir.graph import Graph, Node
from tvm_ext.partition.connected import connected_regions, pieces
from tvm_ext.partition.cost import Cost
from tvm_ext.partition.dataflow import Scope, already_annotated, scopes
from tvm_ext.partition.inline import BEGIN, END
from tvm_ext.partition.phases import Problem, Regions, fewest_regions, latest_regions
from tvm_ext.partition.regions import Region
from tvm_ext.partition.targets import Target
from tvm_ext.support.errors import Error, explained

# Sending calls back can let the rest group better. After so many rounds, refusals are final.
_REGROUPINGS = 6
# Weighing each unrelated part of a region costs a pass over the region.
_MOST_PARTS_TO_WEIGH = 64
_NEGLIGIBLE = 1.01  # what cycles or memory may grow by, for a gain in the other

_Candidates = list[tuple[Region, list[list[Node]]]]  # each region with its connected parts


@dataclass(frozen=True, kw_only=True)
class Rules:
    connected: bool
    cost: Cost | None = None
    needs_input: bool = False  # annotations sit on arguments, so they cannot mark zeros()


@dataclass
class Placement:
    graph: Graph
    regions: list[Region] = field(default_factory=list)
    host: dict[Node, str] = field(default_factory=dict)  # the calls left over, with the reason
    returned: set[Node] = field(default_factory=set)  # those that a target had accepted


def place(graph: Graph, targets: Sequence[Target], rules: Rules) -> Placement:
    placement = Placement(graph)
    chosen = _choose_targets(placement, targets, rules)
    search = connected_regions if rules.connected else fewest_regions
    for scope in scopes(graph):
        for rounds_left in reversed(range(_REGROUPINGS)):
            candidates = _group(scope, chosen, graph, search)
            # Cheap objections go first, so that no compiler is run on a region that will change.
            refused = _slight_calls(candidates)
            if rules.cost and not (refused and rounds_left):
                refused = _unprofitable_calls(candidates, rules.cost) | refused
            if not (refused and rounds_left):
                refused |= {c: why for r, _ in candidates for c, why in r.objections().items()}
            accepted = [r for r, _ in candidates if refused.keys().isdisjoint(r.calls)]
            if not rounds_left:
                spoilt = (r for r, _ in candidates if not refused.keys().isdisjoint(r.calls))
                refused = {
                    c: "part of its region was refused" for r in spoilt for c in r.calls
                } | refused
            for node, reason in refused.items():
                placement.host[node] = f"{chosen.pop(node).name}: {reason}"
                placement.returned.add(node)
            if not refused:
                break
        if len(accepted) > 1 and not (rules.connected or rules.cost) and _estimates(accepted):
            accepted = _cheaper(accepted, _group(scope, chosen, graph, latest_regions))
        placement.regions.extend(accepted)
    return placement


def _choose_targets(
    placement: Placement, targets: Sequence[Target], rules: Rules
) -> dict[Node, Target]:
    chosen = {}
    annotated = already_annotated(placement.graph)
    for node in placement.graph.calls():
        if node in annotated or node.op in (BEGIN, END):
            continue
        reasons = []
        for target in targets:
            if (reason := target.refusal(node)) is None:
                if node.inputs or not rules.needs_input:
                    chosen[node] = target
                    break
                placement.returned.add(node)
                reason = "an annotation cannot mark a call without arguments"
            reasons.append(f"{target.name}: {reason}")
        else:
            placement.host[node] = "; ".join(reasons)
    return chosen


def _group(
    scope: Scope, chosen: dict[Node, Target], graph: Graph, search: Callable[[Problem], Regions]
) -> _Candidates:
    nodes = list(scope.sources)
    problem = scope.problem({node: chosen[node].name for node in nodes if node in chosen})
    return [
        (
            Region(chosen[nodes[group[0]]], [nodes[index] for index in group], graph.result),
            [[nodes[index] for index in part] for part in pieces(problem, [group])],
        )
        for group in search(problem)
    ]


def _cheaper(given: list[Region], other: _Candidates) -> list[Region]:
    """The other grouping of the same calls, if their targets take it and say that it is better."""
    regions = [region for region, _ in other]
    if len(regions) > len(given) or [r.calls for r in regions] == [r.calls for r in given]:
        return given
    if _slight_calls(other) or any(region.objections() for region in regions):
        return given
    before, after = _estimates(given), _estimates(regions)
    assert before and after
    ratios = [max(new, 1) / max(old, 1) for old, new in zip(before, after, strict=True)]
    return regions if max(ratios) <= _NEGLIGIBLE and math.prod(ratios) < 1 else given


def _estimates(regions: list[Region]) -> Estimate | None:
    """Of all together, if their targets give any."""
    found = []
    for region in regions:
        if (estimate := region.estimate) is None:
            return None
        found.append(estimate)
    return Estimate(sum(x.cycles for x in found), max(x.memory_bytes for x in found))


def _slight_calls(candidates: _Candidates) -> dict[Node, str]:
    return {
        call: "taken only next to a heavier operator"
        for region, parts in candidates
        for part in parts
        if not any(map(region.target.is_worthwhile, part))
        for call in part
    }


def _unprofitable_calls(candidates: _Candidates, cost: Cost) -> dict[Node, str]:
    refused: dict[Node, str] = {}
    for whole, parts in candidates:
        region, extra = whole, _priced(whole, cost)
        for part in parts if len(parts) <= _MOST_PARTS_TO_WEIGH else ():
            rest = region.without(set(part))
            if rest.calls and (cheaper := _priced(rest, cost)) < extra:
                refused |= dict.fromkeys(part, "it does not repay its transfers")
                region, extra = rest, cheaper
        if extra >= 0:
            reason = f"its region does not repay its transfers and launch (cost {extra:.3g})"
            refused |= dict.fromkeys(region.calls, reason)
    return refused


def _priced(region: Region, cost: Cost) -> float:
    name, remedy = region.target.name, "Make it return a number for every region."
    with explained(f'the placement cost failed on a region of "{name}"', remedy):
        extra = float(cost(region.summary))
    if math.isnan(extra):
        raise Error(f'the placement cost is NaN for a region of "{name}". {remedy}')
    return extra
