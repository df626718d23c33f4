"""LiteRT's addition becomes one shifted sum only where that changes no result."""

import numpy as np

from tvm_ext.ir.builder import Tensor
from tvm_ext.quantized.integers import centred, rescaled, with_headroom
from tvm_ext.quantized.planes import as_plane

PAIRS = [Tensor.of(levels, "int8") for levels in np.mgrid[-128:128, -128:128]]


def addition(slopes, zero_points):
    def added(*sides):
        common = 2 * max(slopes)
        a, b = (
            with_headroom(centred(x, zero), slope / common, 20)
            for x, zero, slope in zip(sides, zero_points, slopes, strict=False)
        )
        return rescaled(a + b, common / 2**20, zero_points[2], "int8")

    return added


def test_most_scales_have_a_plane_that_is_exact():
    rng, found = np.random.default_rng(0), 0
    for _ in range(20):
        slopes = rng.uniform(0.1, 1.5, 2)
        added = addition(slopes, rng.integers(-128, 128, 3))
        if (plane := as_plane(added, *PAIRS, slopes)) is not None:
            np.testing.assert_array_equal(plane.array, added(*PAIRS).array)
            found += 1
    assert found >= 15


def test_one_result_off_the_plane_is_enough_to_decline():
    added = addition((0.7, 0.4), (3, -9, 5))
    bump = Tensor.of((PAIRS[0].array == 17) & (PAIRS[1].array == -40), "int8")
    assert as_plane(added, *PAIRS, (0.7, 0.4)) is not None
    assert as_plane(lambda a, b: added(a, b) + bump, *PAIRS, (0.7, 0.4)) is None
