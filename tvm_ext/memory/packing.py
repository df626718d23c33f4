"""Packing buffers with known lifetimes into as few bytes as possible.

Greedy placement under a few orders reaches the lower bound on most networks. Where it does not,
an exact search runs for a fixed number of steps, so the answer never depends on the clock.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tvm_ext.memory.search import Search

_GREEDY_RETRIES = 12


class Box(NamedTuple):
    """Bytes [offset, offset + size) of an item, which are live over the steps [lower, upper)."""

    lower: int
    upper: int
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size

    def meets(self, other: "Box") -> bool:
        in_time = self.lower < other.upper and other.lower < self.upper
        return in_time and self.offset < other.end and other.offset < self.end


Item = Sequence[Box]  # boxes that move together; most items are one box at offset 0


def peak(boxes: Iterable[Box]) -> tuple[int, int | None]:
    """The most bytes that are live at once, and the first step at which they are."""
    changes = sorted(c for box in boxes for c in ((box.lower, box.size), (box.upper, -box.size)))
    live, most, when = 0, 0, None
    for time, change in changes:
        live += change
        if live > most:
            most, when = live, time
    return most, when


def height(items: Sequence[Item], offsets: Sequence[int]) -> int:
    pairs = zip(items, offsets, strict=True)
    return max((offset + box.end for item, offset in pairs for box in item), default=0)


def pack(items: Sequence[Item], *, search_steps: int = 1000, tolerance: float = 0.0) -> list[int]:
    """An offset for each item, such that no two boxes meet. No offset is negative.

    Packing stops within `tolerance` of the lower bound. With enough steps, the answer for items
    of one box is optimal. Offsets are multiples of whatever divides all sizes and box offsets.
    """
    goal = int(peak(box for item in items for box in item)[0] * (1 + tolerance))
    hulls = [_hull(item) for item in items]
    best = _pack_greedily([size for _, _, size in hulls], _clashes(items), _orders(hulls), goal)
    if height(items, best) <= goal or search_steps < 2 * len(items):
        return best
    search = Search(hulls)
    goal = max(goal, search.lower_bound)
    for halfway in itertools.cycle((False, False, True)):
        if search.steps >= search_steps or height(items, best) <= goal:
            break
        # Aiming between the goal and the best so far leaves something if the goal is out of reach.
        capacity = (goal + height(items, best)) // 2 if halfway else goal
        outcome = search.attempt(capacity, search_steps - search.steps)
        if outcome.offsets is not None:
            best = outcome.offsets
        elif outcome.impossible:
            goal = (capacity // search.unit + 1) * search.unit
    return best


def _hull(item: Item) -> tuple[int, int, int]:
    lowers, uppers, ends = zip(*((box.lower, box.upper, box.end) for box in item), strict=True)
    return min(lowers), max(uppers), max(ends)


# Another item, and the open range of distances from it at which this one would meet it.
Clash = tuple[int, int, int]


def _clashes(items: Sequence[Item]) -> list[list[Clash]]:
    clashes: list[list[Clash]] = [[] for _ in items]
    live: list[tuple[Box, int]] = []
    for box, index in sorted((box, index) for index, item in enumerate(items) for box in item):
        live = [entry for entry in live if entry[0].upper > box.lower]
        for other, other_index in live:
            if other_index != index:
                low, high = other.offset - box.end, other.end - box.offset
                clashes[index].append((other_index, low, high))
                clashes[other_index].append((index, -high, -low))
        live.append((box, index))
    return clashes


def _orders(hulls: Sequence[tuple[int, int, int]]) -> Iterator[list[int]]:
    for key in (
        lambda lower, upper, size: (-size, lower),
        lambda lower, upper, size: (-size * (upper - lower), lower),
        lambda lower, upper, size: (lower - upper, -size),
        lambda lower, upper, size: (lower, -size),
    ):
        yield sorted(range(len(hulls)), key=[key(*hull) for hull in hulls].__getitem__)


def _pack_greedily(
    sizes: Sequence[int], clashes: list[list[Clash]], orders: Iterable[list[int]], goal: int
) -> list[int]:
    """The best offsets from placing each item lowest, in these orders and variants of the best."""
    tried = []

    def place(order: list[int]) -> int:
        offsets = _place_lowest(order, clashes)
        ends = [offset + size for offset, size in zip(offsets, sizes, strict=True)]
        tried.append((max(ends, default=0), offsets, order, ends))
        return tried[-1][0]

    if all(place(order) > goal for order in orders):
        _, _, order, ends = min(tried)
        for _ in range(_GREEDY_RETRIES):  # whatever ended up on top gets the first choice
            top = max(order, key=ends.__getitem__)
            if place([top, *(index for index in order if index != top)]) <= goal:
                break
            _, _, order, ends = tried[-1]
    return min(tried)[1]


def _place_lowest(order: Sequence[int], clashes: list[list[Clash]]) -> list[int]:
    offsets = [-1] * len(order)
    for index in order:
        taken = [(offsets[i] + a, offsets[i] + b) for i, a, b in clashes[index] if offsets[i] >= 0]
        offset = 0
        for low, high in sorted(taken):
            if low < offset < high:
                offset = high
        offsets[index] = offset
    return offsets
