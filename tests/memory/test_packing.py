import itertools
import random

import pytest

from testbed.packing import read_problem
from tests.support import shared
from tvm_ext.memory.packing import Box, height, pack, peak
from tvm_ext.memory.search import Search


def checked_height(items, offsets):
    """The height, after checking cell by cell that nothing overlaps."""
    cells = [
        (time, offset + byte)
        for item, offset in zip(items, offsets, strict=True)
        for box in item
        for time in range(box.lower, box.upper)
        for byte in range(box.offset, box.end)
    ]
    assert len(set(cells)) == len(cells) and min(offsets) >= 0
    return max(byte for _, byte in cells) + 1


def brute_force(boxes):
    """Some order of dropping the boxes from above gives the best packing."""
    steps = range(max(box.upper for box in boxes))

    def dropped(order):
        skyline = [0 for _ in steps]
        for lower, upper, _, size in order:
            skyline[lower:upper] = [max(skyline[lower:upper]) + size] * (upper - lower)
        return max(skyline)

    return min(map(dropped, itertools.permutations(boxes)))


def random_boxes(rng, count):
    lifetimes = (sorted(rng.sample(range(7), 2)) for _ in range(count))
    return [Box(lower, upper, 0, rng.randint(1, 9)) for lower, upper in lifetimes]


def test_small_problems_equal_brute_force():
    rng = random.Random(0)
    for _ in range(200):
        boxes = random_boxes(rng, rng.randint(1, 7))
        items, best = [[box] for box in boxes], brute_force(boxes)
        assert checked_height(items, pack(items, search_steps=10**6)) == best
        # Greedy placement solves most of these, so try the search by itself too.
        search = Search([(box.lower, box.upper, box.size) for box in boxes])
        outcomes = (search.attempt(best, 10**6) for _ in range(100))
        found = next(outcome.offsets for outcome in outcomes if outcome.offsets)
        assert checked_height(items, found) == best


def test_an_unreachable_lower_bound_is_proved_so():
    rows = [(0, 1, 3), (0, 3, 1), (1, 2, 2), (1, 4, 1), (2, 3, 1), (2, 5, 1), (3, 4, 2), (4, 5, 3)]
    boxes = [Box(lower, upper, 0, size) for lower, upper, size in rows]
    items = [[box] for box in boxes]
    assert peak(boxes)[0] < brute_force(boxes) == checked_height(items, pack(items))
    search = Search(rows)
    assert any(search.attempt(peak(boxes)[0], 10**6).impossible for _ in range(100))


def test_items_of_several_boxes_interlock():
    growing = [Box(0, 4, 0, 1), Box(2, 4, 1, 3)]
    items = [growing, [Box(0, 2, 0, 3)]]
    assert checked_height(items, pack(items)) == 4


def test_random_items_of_several_boxes_never_overlap():
    rng = random.Random(1)
    for _ in range(100):
        items = [
            [low, high._replace(offset=low.size)][: rng.randint(1, 2)]
            for low, high in (random_boxes(rng, 2) for _ in range(8))
        ]
        offsets = pack(items, search_steps=200)
        assert checked_height(items, offsets) == height(items, offsets)


@pytest.mark.parametrize("name", "ACEGIK")
def test_hard_problems_come_within_five_percent(name):
    boxes = read_problem(shared(f"packing/{name}.csv"))
    offsets = pack([[box] for box in boxes], search_steps=60_000, tolerance=0.049)
    placed = [box._replace(offset=offset) for box, offset in zip(boxes, offsets, strict=True)]
    assert not any(a.meets(b) for a, b in itertools.combinations(placed, 2))
    assert min(offsets) >= 0 and max(box.end for box in placed) <= 1.05 * 2**20
