"""The algebra of layouts against NumPy's view of the same bytes."""

import math
import random

import numpy as np
import pytest

from tvm_ext.ir.builder import Tensor
from tvm_ext.ir.layouts import Layout, Piece
from tvm_ext.layout.placed import Placed


def random_shape(rng, factors):
    shape = [1] * rng.randint(1, 5)
    for factor in factors:
        shape[rng.randrange(len(shape))] *= factor
    return tuple(shape)


def random_layout(rng, rank):
    pieces = [Piece(axis) for axis in range(rank)]
    pieces += [Piece(x, rng.choice([1, 2, 3, 4])) for x in range(rank) if rng.random() < 0.3]
    rng.shuffle(pieces)
    return Layout(tuple(pieces), rng.choice(["", "ABCDE"[:rank]]))


def held(shape, layout):
    """The numbers from 1 up, laid out by the definition; padding is 0."""
    physical = layout.physical(shape)
    index = [np.zeros(physical, int) for _ in shape]
    for (axis, block), position in zip(layout.pieces, np.indices(physical), strict=True):
        index[axis] += position * (1 if block else layout.block(axis) or 1)
    real = np.all([i < extent for i, extent in zip(index, shape, strict=True)], axis=0)
    return np.where(real, np.ravel_multi_index(index, shape, mode="clip") + 1, 0)


def test_a_layout_carried_through_a_reshape_holds_the_same_bytes():
    rng, carried = random.Random(0), 0
    for _ in range(3000):
        factors = rng.choices([2, 2, 3, 4], k=rng.randint(0, 5))
        old, new = random_shape(rng, factors), random_shape(rng, factors)
        layout = random_layout(rng, len(old))
        if (after := layout.reshaped(old, new)) is not None:
            assert held(new, after).ravel().tolist() == held(old, layout).ravel().tolist()
            carried += not layout.is_plain and old != new
    assert carried > 500


def test_a_conversion_gives_the_asked_layout_and_knows_its_padding():
    rng = random.Random(1)
    for _ in range(2000):
        shape = random_shape(rng, rng.choices([2, 3, 4, 5], k=3))
        old, new = random_layout(rng, len(shape)), random_layout(rng, len(shape))
        junk = rng.choice([0, -1])
        start = np.where(held(shape, old) == 0, junk, held(shape, old))

        converted = Placed(Tensor.of(start), shape, old, junk).to(new)

        assert np.array_equal(converted.padded_with(0).tensor.array, held(shape, new))
        assert math.prod(converted.tensor.shape) == converted.tensor.array.size


@pytest.mark.parametrize("text", ["", "nchw", "NCHW8", "NCHWc", "NCHW0c", "NCCW", "NHW8c", "N C"])
def test_malformed_layouts(text):
    assert Layout.parse(text) is None
