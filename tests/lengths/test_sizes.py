"""Sizes against Python's integers, at every length."""

import itertools
import operator
import random

import pytest

from tvm_ext.ir import assumptions, size_arithmetic, sizes
from tvm_ext.ir.sizes import FreeExtent, Symbol, substituted

A, B = Symbol("a", 6), Symbol("b", 4)
LENGTHS = [{A: a, B: b} for a, b in itertools.product(range(7), range(5))]
OPERATIONS = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul)),
    (sizes.least, min),
    (sizes.greatest, max),
    (lambda x, _: x // 3, lambda x, _: x // 3),
    (lambda x, _: x % 4, lambda x, _: x % 4),
]


def random_size(rng, depth):
    """A size, and its value at each of the lengths."""
    if not depth:
        leaf = rng.choice([A, B, rng.randint(-3, 5)])
        return getattr(leaf, "size", leaf), [lengths.get(leaf, leaf) for lengths in LENGTHS]
    (x, xs), (y, ys) = (random_size(rng, rng.randrange(depth)) for _ in "xy")
    symbolic, plain = rng.choice(OPERATIONS)
    return symbolic(x, y), list(map(plain, xs, ys))


def test_arithmetic_bounds_and_signs_hold_at_every_length():
    rng = random.Random(0)
    for _ in range(150):
        size, values = random_size(rng, 4)
        assert [substituted(size, lengths) for lengths in LENGTHS] == values
        low, high = sizes.interval(size)
        assert low <= min(values) and max(values) <= high
        assert min(values) >= 0 or not sizes.is_nonnegative(size)
        assert sizes.read_extent(sizes.as_tir(size)) == size
        names = {"least": min, "greatest": max, "floored": operator.floordiv, "a": 5, "b": 3}
        text = sizes.spelled(size, {A: "a", B: "b"})
        assert eval(text, names) == values[LENGTHS.index({A: 5, B: 3})]


def test_what_cancels_is_a_number():
    a, b = A.size, B.size
    assert (a + b) * 12 * b // (4 * b + 4 * a) == 3 * b
    assert type(a * b - b * a + 7) is int
    assert ((a + 1) // 2 + b) // 3 == (a + 2 * b + 1) // 6


def test_each_alternative_is_the_size_wherever_it_applies():
    rng = random.Random(1)
    for _ in range(60):
        size, values = random_size(rng, 4)
        ways = list(sizes.alternatives(size))
        for lengths, value in zip(LENGTHS, values, strict=True):
            applying = (x for x, needs in ways if all(substituted(n, lengths) >= 0 for n in needs))
            assert {substituted(x, lengths) for x in applying} == {value}


def test_extents_that_meet_at_some_lengths_do_not_fix_the_dimension():
    with assumptions.assuming(assumptions.Assumptions()), pytest.raises(FreeExtent):
        assumptions.equate((A.size + 1) // 2, 1)


@pytest.mark.parametrize("use", [range, float, lambda n: n < 3, lambda n: n * 0.5])
def test_what_depends_on_the_length_is_refused(use):
    with pytest.raises(FreeExtent, match='"a"'):
        use(A.size)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_are_pythons(step):
    for start, stop in itertools.product([None, 0, 2, -1, -4, 9, B.size, 2**63 - 1], repeat=2):
        run = size_arithmetic.run_of(slice(start, stop, step), A.size)
        for lengths in LENGTHS[::3]:
            ends = (end and substituted(end, lengths) for end in (start, stop))
            first, count = (substituted(size, lengths) for size in (run.start, run.count))
            taken = [first + number * run.step for number in range(count)]
            assert taken == list(range(lengths[A])[slice(*ends, step)])
