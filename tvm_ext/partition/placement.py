"""Deciding where each call of a function runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import tvm
from tvm import relay

from tvm_ext.base.errors import Error, explained
from tvm_ext.base.graph import Graph, Node
from tvm_ext.partition.connected import connected_regions, pieces
from tvm_ext.partition.cost import Cost
from tvm_ext.partition.dataflow import Scope, already_annotated, scopes
from tvm_ext.partition.inline import BEGIN, END
from tvm_ext.partition.phases import fewest_regions
from tvm_ext.partition.regions import Region
from tvm_ext.partition.targets import Target

# Sending calls back can let the rest group better. After so many rounds, refusals are final.
_REGROUPINGS = 4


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
    by_name = {target.name: target for target in targets}
    for scope in scopes(graph):
        for rounds_left in reversed(range(_REGROUPINGS)):
            grouped, refused = _group(scope, chosen, by_name, rules)
            regions = [Region(by_name[chosen[calls[0]]], calls, graph.result) for calls in grouped]
            accepted = []
            for region in regions:
                if objections := _objections(region, rules.cost):
                    if not rounds_left:
                        whole = f"{region.target.name}: part of its region was refused"
                        objections = dict.fromkeys(region.calls, whole) | objections
                    refused |= objections
                else:
                    accepted.append(region)
            placement.host |= refused
            placement.returned.update(refused)
            for node in refused:
                del chosen[node]
            if len(accepted) == len(regions):
                break
        placement.regions.extend(accepted)
    return placement


def _choose_targets(
    placement: Placement, targets: Sequence[Target], rules: Rules
) -> dict[Node, str]:
    chosen = {}
    annotated = already_annotated(placement.graph)
    for node in placement.graph.calls():
        if node in annotated or node.op in (BEGIN, END):
            continue
        reasons = []
        for target in targets:
            if (reason := target.refusal(node)) is None:
                if node.inputs or not rules.needs_input:
                    chosen[node] = target.name
                    break
                placement.returned.add(node)
                reason = "an annotation cannot mark a call without arguments"
            reasons.append(f"{target.name}: {reason}")
        else:
            placement.host[node] = "; ".join(reasons)
    return chosen


def _group(
    scope: Scope, chosen: dict[Node, str], targets: dict[str, Target], rules: Rules
) -> tuple[list[list[Node]], dict[Node, str]]:
    """The regions of a scope, and the calls that are too slight to offload by themselves."""
    nodes = list(scope.sources)
    slight: dict[Node, str] = {}
    solve = connected_regions if rules.connected else fewest_regions
    for _ in range(_REGROUPINGS):
        problem = scope.problem({n: chosen[n] for n in nodes if n in chosen and n not in slight})
        regions = solve(problem)
        found = dict(_slight_calls(nodes, pieces(problem, regions), chosen, targets))
        slight |= found
        if not found:
            break
    kept = ([nodes[i] for i in region if nodes[i] not in slight] for region in regions)
    return [calls for calls in kept if calls], slight


def _slight_calls(
    nodes: list[Node], parts: list[list[int]], chosen: dict[Node, str], targets: dict[str, Target]
) -> Iterator[tuple[Node, str]]:
    for part in parts:
        target = targets[chosen[nodes[part[0]]]]
        if not any(target.is_worthwhile(nodes[index]) for index in part):
            reason = f"{target.name}: taken only next to a heavier operator"
            yield from ((nodes[index], reason) for index in part)


def _objections(region: Region, cost: Cost | None) -> dict[Node, str]:
    name = region.target.name
    if cost is not None:
        remedy = "Make it return a number for every region."
        with explained(f'the placement cost failed on a region of "{name}"', remedy):
            extra = float(cost(region.summary))
        if math.isnan(extra):
            raise Error(f'the placement cost is NaN for a region of "{name}". {remedy}')
        if extra >= 0:
            reason = (
                f"{name}: its region does not repay its transfers and launch (cost {extra:.3g})"
            )
            return dict.fromkeys(region.calls, reason)
    verdicts = region.target.review(lambda: _typed(region.function()))
    return {region.calls[position]: f"{name}: {why}" for position, why in verdicts.items()}


def _typed(function: relay.Function) -> relay.Function:
    return relay.transform.InferType()(tvm.IRModule.from_expr(function))["main"]
