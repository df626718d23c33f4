"""Deciding: which variants each operation could use, and which are cheapest together."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tvm_ext.ir.graph import DYNAMIC
from tvm_ext.ir.layouts import Layout
from tvm_ext.ir.operators import RESHAPES, TRANSFORMS
from tvm_ext.ir.sizes import is_free
from tvm_ext.layout import solver
from tvm_ext.layout.dataflow import Dataflow, Operation, Value
from tvm_ext.layout.mirroring import MIRRORED, Mirror, Ways, flipped
from tvm_ext.layout.variants import (
    RULES,
    Expansion,
    Refusal,
    Relation,
    Variant,
    as_written,
    relation_of,
)

# Costs come in three sizes: moving data, then reshapes and other preferences, then any change.
BYTE_COST = 1 << 10
PREFERENCE = 1 << 8
# For each byte of an element: a reshape belongs on the narrow side of a cast.
_RESHAPE_COST = 1 << 4
_CHANGE_COST = 1
_CALL_BYTES = 4096  # starting a kernel takes about as long as moving this much

_MAX_VARIANTS = 6  # for one operation; keeps the search linear in the size of the graph


def transform_cost(value: Value) -> int:
    if value.producer.is_constant:
        return 0
    return BYTE_COST * (_CALL_BYTES + 2 * value.size_bytes)


def written_transforms(flow: Dataflow) -> list[Operation]:
    return [op for op in flow.operations[:-1] if op.name in TRANSFORMS and op.is_readable]


def modelled_cost(flow: Dataflow) -> int:
    """What the transforms in a graph cost as it stands."""
    return sum(transform_cost(op.results[0]) for op in written_transforms(flow))


def followers(flow: Dataflow, leaders: Collection[Operation]) -> dict[Operation, int]:
    """The leaders and what their results reach through rules, each with its leader's rank."""
    ranks: dict[Operation, int] = {}
    for op in flow.operations:
        reached = [ranks[value.producer] for value in op.operands if value.producer in ranks]
        if op in leaders:
            ranks[op] = op.results[0].rank
        elif reached and op.is_readable and op.name in RULES:
            ranks[op] = reached[0]
    return ranks


@dataclass(frozen=True)
class Goal:
    pinned: Mapping[Operation, Sequence[Variant]] = field(default_factory=dict)  # their only ways
    dissolve: Sequence[Operation] = ()  # transforms whose layouts are tried on their neighbours
    surcharge: Callable[[Operation, Variant], int] = lambda op, variant: 0
    may_pad: bool = True
    may_expand: bool = True
    # The ways of a pinned operation's mirror image. With it, windows may swap rows and columns.
    mirrored_ways: Ways | None = None


@dataclass(frozen=True)
class Plan:
    chosen: dict[Operation, Variant]
    refusals: dict[Operation, Refusal]  # why an operation could not take a neighbour's layout


def plan(flow: Dataflow, goal: Goal) -> Plan:
    search = _Search(flow, goal)
    options = search.options
    costs = [
        [_own_cost(op, variant) + goal.surcharge(op, variant) for variant in variants]
        for op, variants in options.items()
    ]
    numbers = {op: number for number, op in enumerate(options)}
    nets = []
    for op in flow.operations:
        for port, value in enumerate(op.results, len(op.operands)):
            if not op.is_constant:
                pins = [
                    (numbers[user], tuple(variant.layouts[at] for variant in options[user]))
                    for user, at in [(op, port), *value.uses]
                ]
                nets += _nets(value, pins)
    choice = solver.solve(solver.Problem(costs, nets))
    return Plan({op: options[op][choice[numbers[op]]] for op in options}, search.refusals)


def _reshape_cost(value: Value) -> int:
    return _RESHAPE_COST * np.dtype(value.dtype).itemsize


def _own_cost(op: Operation, variant: Variant) -> int:
    cost = variant.cost + (variant.emit is not None) * _CHANGE_COST
    if isinstance(variant.emit, Expansion):
        return cost + 2 * PREFERENCE
    if op.is_readable and op.name in TRANSFORMS and variant.emit is None:
        return cost + transform_cost(op.results[0])
    if op.is_readable and op.name in TRANSFORMS + RESHAPES:
        before, after = variant.layouts[0], variant.layouts[-1]
        assert before is not None and after is not None
        if before.physical(op.operands[0].shape) != after.physical(op.results[0].shape):
            return cost + _reshape_cost(op.results[0])
    return cost


def _nets(value: Value, pins: list[tuple[int, tuple[Layout | None, ...]]]) -> list[solver.Net]:
    """One transform for each further order in memory, one reshape for each further layout."""
    layouts = dict.fromkeys(layout for _, row in pins for layout in row if layout is not None)
    if len(layouts) == 1:
        return []
    order: dict[Layout | None, object] = {x: x.memory_order(value.shape) for x in layouts}
    by_order = tuple((number, tuple(map(order.get, row))) for number, row in pins)
    return [
        solver.Net(transform_cost(value) - _reshape_cost(value), by_order),
        solver.Net(_reshape_cost(value), tuple(pins)),
    ]


class _Search:
    """Spreads layouts from the operations that want them, up and down, as far as rules allow."""

    def __init__(self, flow: Dataflow, goal: Goal) -> None:
        self.options = {op: list(goal.pinned.get(op) or [as_written(op)]) for op in flow.operations}
        self.refusals: dict[Operation, Refusal] = {}
        self._goal = goal
        self._relations: dict[Operation, Relation | Refusal] = {}
        self._offered: set[tuple[Value, Layout]] = set()
        # First choices spread first, so that the limit on variants never shuts them out.
        for rank in range(max(map(len, goal.pinned.values()), default=0)):
            pinned = ((op, ways[rank]) for op, ways in goal.pinned.items() if rank < len(ways))
            self._spread(pair for op, variant in pinned for pair in _ports(op, variant))
        self._spread(pair for op in goal.dissolve for pair in _ports(op, as_written(op)))

    def _spread(self, seeds: Iterable[tuple[Value, Layout]]) -> None:
        queue = deque(seeds)
        while queue:
            value, layout = queue.popleft()
            if value.producer.is_constant or (value, layout) in self._offered:
                continue
            self._offered.add((value, layout))
            source = value.producer
            for op, port in [(source, source.ports.index(value)), *value.uses]:
                if (variant := self._new_variant(op, port, layout)) is not None:
                    self.options[op].append(variant)
                    queue.extend(_ports(op, variant))

    def _new_variant(self, op: Operation, port: int, layout: Layout) -> Variant | None:
        known = self.options[op]
        if len(known) >= _MAX_VARIANTS:
            return None
        # Dropping a transform that moves nothing is a new way, even between the same layouts.
        rivals = known[1:] if op.name in TRANSFORMS else known
        if any(rival.layouts[port] == layout for rival in rivals):
            return None
        variant = None if op in self._goal.pinned else self._related(op, port, layout)
        if not isinstance(variant, Variant):
            variant = self._mirrored(op, port, layout) or variant
        if isinstance(variant, Refusal):
            self.refusals.setdefault(op, variant)
            return None
        if variant is None or (isinstance(variant.emit, Expansion) and not self._goal.may_expand):
            return None
        if any(variant.layouts == rival.layouts for rival in rivals):
            return None
        for value, held in _ports(op, variant):
            if held.is_packed and DYNAMIC in value.shape:
                return None
            if any(is_free(value.shape[axis]) for axis, block in held.pieces if block):
                return None
            if not self._goal.may_pad and held.padded_axes(value.shape):
                return None
        return variant

    def _related(self, op: Operation, port: int, layout: Layout) -> Variant | Refusal | None:
        if op not in self._relations:
            self._relations[op] = relation_of(op)
        relation = self._relations[op]
        return relation if isinstance(relation, Refusal) else relation(port, layout)

    def _mirrored(self, op: Operation, port: int, layout: Layout) -> Variant | None:
        """The variant for a layout that the operation takes but for its rows and columns."""
        ways = self._goal.mirrored_ways
        if ways is None or op.name not in MIRRORED or not (seen := flipped(op, port, layout)):
            return None
        is_pinned = op in self._goal.pinned
        usual = self._goal.pinned[op] if is_pinned else [self._related(op, port, seen)]
        if not _taking(usual, port, seen) or not (mirror := Mirror.of(op)):
            return None
        found = ways(mirror.image) if is_pinned else [self._related(mirror.image, port, seen)]
        variant = _taking(found, port, seen)
        return variant and mirror.reflected(variant, cost=2 * PREFERENCE)


def _taking(ways: Sequence[Variant | Refusal | None], port: int, layout: Layout) -> Variant | None:
    return next((v for v in ways if isinstance(v, Variant) and v.layouts[port] == layout), None)


def _ports(op: Operation, variant: Variant) -> list[tuple[Value, Layout]]:
    pairs = zip(op.ports, variant.layouts, strict=True)
    return [(value, layout) for value, layout in pairs if layout is not None]
