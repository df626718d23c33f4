"""The rules for views, against NumPy: exactly the operators that move no bytes are views."""

import itertools
import random

import numpy as np
from tvm import relay

from tests.support import module
from tvm_ext.ir.aliases import view_offsets
from tvm_ext.ir.graph import Graph


def compare(pairs):
    """Each pair is a Relay call, and NumPy's results for an input that counts its elements."""
    calls = Graph(module(relay.Tuple([call for call, _ in pairs]))["main"].body).result.inputs
    views = 0
    for call, (_, results) in zip(calls, pairs, strict=True):
        flat = [result.ravel() for result in results]
        contiguous = all((np.diff(values) == 1).all() for values in flat)
        expected = [4 * int(values[0]) for values in flat] if contiguous else None
        assert view_offsets(call) == expected, call.expr
        views += contiguous
    assert 0 < views < len(pairs)


def counting(*shape):
    return relay.var("x", shape=shape), np.arange(np.prod(shape)).reshape(shape)


def test_transposes():
    x, values = counting(2, 1, 3, 1)
    orders = [*itertools.permutations(range(4)), (-3, -4, -1, -2), None]
    compare([(relay.transpose(x, axes), [values.transpose(axes)]) for axes in orders])


def test_slices():
    rng, pairs = random.Random(0), []
    while len(pairs) < 400:
        x, values = counting(*(rng.choice([1, 1, 4, 5]) for _ in range(3)))
        axes = rng.sample(range(3), rng.randint(1, 2))
        cuts = [(rng.randint(-6, 4), rng.randint(-3, 7), rng.choice([1, 1, 1, 2])) for _ in axes]
        index = dict(zip(axes, itertools.starmap(slice, cuts), strict=True))
        result = values[tuple(index.get(axis, slice(None)) for axis in range(3))]
        if result.size:
            pairs.append(
                (relay.strided_slice(x, *map(list, zip(*cuts, strict=True)), axes=axes), [result])
            )
    x, values = counting(4, 6)
    pairs += [
        (relay.strided_slice(x, [1], [2], slice_mode="size"), [values[1:3]]),
        (relay.strided_slice(x, [1, 2], [-1, 2], slice_mode="size"), [values[1:, 2:4]]),
        (relay.strided_slice(x, [3], [0], [-1]), [values[3:0:-1]]),
        (relay.take(x, relay.const(2), axis=0), [values[2]]),
        (relay.take(x, relay.const(2), axis=1), [values[:, 2]]),
    ]
    compare(pairs)


def test_splits():
    x, values = counting(1, 4, 6)
    ways = [(1, 0), (1, 2), (2, 1), (2, -2), (2, 2), ([1, 3], 1), ([2], 2)]
    compare([(relay.split(x, n, axis).astuple(), np.split(values, n, axis)) for n, axis in ways])


def test_layout_transforms():
    def laid_out(nchw, layout):
        n, _, h, w = nchw.shape
        if layout in ("NCHW", "NHWC"):
            return nchw.transpose(["NCHW".index(letter) for letter in layout])
        return nchw.reshape(n, -1, int(layout[4]), h, w).transpose(0, 1, 3, 4, 2)

    pairs = []
    for shape in [(1, 8, 1, 1), (2, 8, 1, 1), (1, 8, 2, 3), (1, 16, 1, 3), (1, 16, 1, 1)]:
        for before, after in itertools.permutations(["NCHW", "NHWC", "NCHW4c", "NCHW8c"], 2):
            logical = counting(*shape)[1]
            source = laid_out(logical, before)
            address_of = np.argsort(source.ravel())
            call = relay.layout_transform(relay.var("x", shape=source.shape), before, after)
            pairs.append((call, [address_of[laid_out(logical, after)]]))
    compare(pairs)
