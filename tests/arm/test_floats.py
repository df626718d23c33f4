"""NEON's float kernels under qemu."""

import math

import numpy as np
import pytest
from tvm import relay

from tests.arm.standalone import aarch64, armv7
from tests.kernels.graphs import Checked, Maker
from tests.support import module
from tvm_ext.checking.comparison import assert_close

FUNCTIONS = {
    relay.exp: np.exp,
    relay.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    relay.erf: np.vectorize(math.erf),
    relay.nn.relu: lambda x: np.maximum(x, 0),
    lambda x: relay.min(x, axis=1): lambda x: x.min(axis=1),
    relay.nn.softmax: lambda x: (e := np.exp(x - x.max(1)[:, None])) / e.sum(1)[:, None],
}


@pytest.mark.parametrize("machine", [aarch64("cortex-a76"), armv7("cortex-a7")], ids=["64", "32"])
def test_nan_and_infinities_come_through(machine, tmp_path):
    values = np.random.default_rng(0).uniform(-9, 9, (5, 7)).astype("float32")
    values[range(5), [0, 6, 2, 5, 3]] = np.nan, np.nan, np.inf, -np.inf, 200
    x = relay.var("x", shape=values.shape)
    run = machine.build(module(relay.Tuple([ours(x) for ours in FUNCTIONS])), tmp_path)
    with np.errstate(all="ignore"):
        expected = [f(values.astype("float64")).astype("float32") for f in FUNCTIONS.values()]
    for wanted, actual in zip(expected, run({"x": values}, expected), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=3e-6, atol=2e-38)


@pytest.mark.parametrize("machine", [aarch64("cortex-a76"), armv7("cortex-a7")], ids=["64", "32"])
def test_the_forms_for_large_images(machine, tmp_path):
    make = Maker()
    x = make.conv(make.input(1, 3, 90, 100), 3, 16)  # more than either L2 cache
    y = make.conv(make.conv(x, 16, 16, 3), 16, 8, (1, 3), strides=2)
    checked = Checked([relay.image.resize2d(relay.nn.depth_to_space(y, 2), (99, 120)), y])
    actual = machine.build(checked.mod, tmp_path)(checked.inputs, checked.expected)
    assert_close(checked.expected, actual, rtol=1e-4, atol=1e-4)
