import functools

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.kernels.graphs import TARGETS, Checked, Maker, kinds, select
from tests.support import module, run
from tvm_ext.kernels.kernel import schedules_of
from tvm_ext.kernels.loops import toom_cook


@functools.cache
def windows():
    make, outputs = Maker(), []
    for inputs, result, size, strides, padding, groups in (
        (3, 20, (7, 5), 2, 3, 1),
        (20, 40, 3, 2, (0, 1, 1, 0), 1),
        (32, 32, (5, 1), 1, (2, 0), 2),
        (1, 16, (8, 2), (3, 1), (9, 0, 1, 2), 1),
    ):
        x = make.input(make.choose(1, 2), inputs, make.choose(17, 22), 11)
        y = make.conv(x, inputs, result, size, strides=strides, padding=padding, groups=groups)
        outputs.append(make.choose(relay.nn.relu, relay.sigmoid)(y))
    return Checked(outputs)


@functools.cache
def stems():
    make = Maker()
    pooled = relay.nn.relu(make.conv(make.input(2, 3, 45, 20), 3, 72, 7, strides=2, padding=3))
    image = relay.transpose(make.input(1, 40, 30, 3), (0, 3, 1, 2))
    skipped = make.conv(image, 3, 24, 4, padding=1)
    return Checked(
        [
            relay.nn.max_pool2d(pooled, (3, 3), (2, 2), padding=(1, 1)),
            make.conv(skipped, 24, 24, 2, groups=24, strides=(9, 1), padding=(3, 0)),
        ]
    )


@pytest.mark.parametrize(("seed", "target"), list(enumerate(TARGETS)))
@pytest.mark.parametrize(("graph", "count"), [(windows, 4), (stems, 2)])
def test_any_height_gives_the_same_values(graph, count, seed, target):
    make, chosen = Maker(seed), []

    def choose(kernel):
        options = [s for s in schedules_of(kernel) if s.rows]
        chosen.extend(options[:1])
        return make.choose(*options) if options else None

    graph().on(target, choose)
    assert len(chosen) == count


@pytest.mark.parametrize("count", toom_cook.POINTS)
def test_the_matrices_correlate_for_every_number_of_taps(count):
    rng = np.random.default_rng(count)
    for taps in range(2, count):
        data, weight, output = toom_cook.matrices(count + 1 - taps, False, taps)
        d, g = rng.normal(size=count), rng.normal(size=taps)
        np.testing.assert_allclose(output @ ((weight @ g) * (data @ d)), np.correlate(d, g))


def large_stem():
    make = Maker()
    y = make.conv(make.input(1, 3, 64, 56), 3, 32, 7, strides=2, padding=3)
    return module(relay.nn.max_pool2d(y, (3, 3), (2, 2), padding=(1, 1)))


def test_a_large_window_takes_it_untuned_and_stays_fused_unless_weights_may_not_grow():
    heights = []
    for disabled in ([], ["tvm_ext.transform.Winograd"]):
        with tvm.transform.PassContext(disabled_pass=disabled):
            selected = select(large_stem(), None, lambda k: heights.append(schedules_of(k)[0].rows))
        assert "conv2d_max_pool" in kinds(selected)
        assert bool(max(heights)) == (not disabled)
        heights.clear()


def test_pixels_from_0_to_255_keep_five_digits():
    make, x = Maker(), np.random.default_rng(0).integers(0, 256, (1, 3, 61, 33)).astype("float32")
    weight = make.weight(32, 3, 7, 7)
    y = relay.nn.conv2d(relay.var("x", shape=x.shape), weight, strides=2)
    patches = np.lib.stride_tricks.sliding_window_view(x[0], (7, 7), (1, 2))[:, ::2, ::2]
    expected = np.einsum("cyxij,ocij->oyx", patches.astype("float64"), weight.data.numpy())
    (result,) = run(tvm_ext.build(module(y)), {"x": x})
    assert np.abs(result[0] - expected).max() < 1e-5 * np.abs(expected).max()
