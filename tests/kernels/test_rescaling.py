"""Each way to requantize gives the bits of LiteRT's two roundings."""

import functools

import numpy as np
import pytest
from tvm import relay

from tests.kernels.graphs import TARGETS, Checked, Maker, select
from tests.kernels.test_convolution import integer_conv
from tests.support import calls, module, run
from tvm_ext.codegen import compile_library
from tvm_ext.ir.builder import Tensor
from tvm_ext.ir.graph import constant
from tvm_ext.ir.kernel_call import OP, KernelCall
from tvm_ext.kernels.select import float_rescalings
from tvm_ext.quantized.integers import rescaled
from tvm_ext.support import fixed_point
from tvm_ext.support.target import resolve_target

AVX512 = "llvm -mtriple=x86_64-linux-gnu -mcpu=cascadelake"
GRIDS = [("int8", -128), ("int8", 5), ("uint8", 0), ("uint8", 131)]


def multipliers(count, least_power=-14, seed=0):
    """Some with so few bits that their products are ties."""
    reals = 2.0 ** np.random.default_rng(seed).uniform(least_power, 0, count)
    reals[:4] = 0.5, 2**-7, 3 * 2**-11, 1 - 2**-30
    return reals


def around_steps(reals):
    """For each multiplier, a column of the sums near which its result changes."""
    middles = (np.arange(-260, 260)[:, None] + 0.5) / reals
    near = [np.rint(middles) + offset for offset in range(-2, 3)]
    ends = np.array([-(2**31), -(2**24) - 1, 2**24 + 1, 2**31 - 1])[:, None] + 0 * reals
    return np.concatenate([*near, ends]).astype("int64")


def expected(sums, reals, dtype, zero_point):
    columns = [fixed_point.scale(x, real) for x, real in zip(sums.T, reals, strict=True)]
    limits = np.iinfo(dtype)
    return np.clip(np.stack(columns, axis=1) + zero_point, limits.min, limits.max)


def results(mod, inputs, target):
    return run(compile_library(select(mod, target), resolve_target(target)), inputs)


def is_in_floats(mod):
    kernels = (KernelCall.of(node).function for node in calls(select(mod, AVX512), OP))
    return [("int64x" not in kernel.script()) for kernel in kernels]


@pytest.mark.parametrize("target", TARGETS)
def test_both_sides_of_every_step(target):
    reals = multipliers(70)
    reals[3] = 0.99  # the greatest sum then has a result that takes any zero point
    sums = around_steps(reals)
    x = Tensor(relay.var("x", shape=sums.shape, dtype="int32"), sums.shape, "int32")
    for dtype, zero in GRIDS:
        mod = module(rescaled(x, reals, zero, dtype).expr)
        (got,) = results(mod, {"x": sums.astype("int32")}, target)
        np.testing.assert_array_equal(got, expected(sums, reals, dtype, zero))
        assert target or is_in_floats(mod) == [True]


def lanes(reals, reach, centre=0):
    mantissa, exponent = fixed_point.split_multiplier(reals)
    shift, rounds_twice = 31 - exponent, exponent < 0
    first = np.minimum(shift, 31)
    nudge = (1 << first - 1) + rounds_twice * (1 << shift - 1)
    ends = (np.full(len(reals), centre + side * reach) for side in (-1, 1))
    return float_rescalings.Lanes(
        mantissa, shift, nudge, nudge - (rounds_twice << first), *ends, (-255, 255)
    )


def test_what_the_proof_covers_passes_the_check(monkeypatch):
    given = lanes(multipliers(150, -15), 2**30)
    proven = float_rescalings.float_factors(given)
    monkeypatch.setattr(float_rescalings, "_PROVEN_SHIFTS", range(0))
    np.testing.assert_array_equal(float_rescalings.float_factors(given), proven)


def test_small_and_large_multipliers_depend_on_the_sums_that_can_occur():
    small, large = np.array([1.37 * 2**-20]), np.array([5.3])
    for reals in (small, large):
        assert float_rescalings.float_factors(lanes(reals, 2**31 - 1)) is None
        assert float_rescalings.float_factors(lanes(reals, 2**18)) is not None
    # Far from zero, float32 cannot tell the sums on the two sides of a step apart.
    assert float_rescalings.float_factors(lanes(small, 2**20, centre=2**27)) is None


@functools.cache
def convolutions():
    make, y = Maker(1), None
    x = make.input(1, 24, 4, 7, dtype="int8")
    reals = multipliers(24, -11)[:, None, None]
    reals[4:8, 0, 0] = 1.1e-5, 2.3e-9, 1.7, 0
    bias = make.rng.integers(-3000, 3000, (24, 1, 1))
    bias[5] = 2**30 + 12345
    for zero, out, attrs in [
        (-128, -128, {"groups": 24, "padding": 1}),
        (-128, 9, {"padding": (0, 1)}),
        (9, -128, {"groups": 24, "padding": (0, 1, 2, 2), "strides": (1, 2)}),
    ]:
        shape = (24, 1, 3, 3) if "groups" in attrs else (24, 24, 1, 3)
        sums = integer_conv(make, x if y is None else y.expr, zero, shape, reach=40, **attrs)
        sums = sums + constant(bias, "int32")
        y = rescaled(Tensor.typed(sums, relay.transform.InferTypeLocal(sums)), reals, out, "int8")
    return Checked([y.expr])


@pytest.mark.parametrize("target", TARGETS)
def test_convolutions_with_dead_channels(target):
    convolutions().on(target)
    assert target or all(is_in_floats(convolutions().mod))


@functools.cache
def padded_convolutions():
    """Where zero stands for zero, taps on the padding are skipped."""
    make, outputs = Maker(2), []
    signed, unsigned = (make.input(2, 16, 5, 9, dtype=dtype) for dtype in ("int8", "uint8"))
    for x, zero in ((signed, -128), (unsigned, 0)):
        outputs.append(integer_conv(make, x, zero, (16, 16, 3, 2), padding=(1, 1, 4, 0), strides=2))
    planes = make.input(1, 3, 2, 21, dtype="uint8")
    outputs.append(integer_conv(make, planes, 7, (16, 3, 1, 2), padding=1))
    return Checked([*outputs, relay.nn.max_pool2d(signed, (2, 3), padding=1)])


@pytest.mark.parametrize("target", TARGETS[::2])
def test_padding_is_skipped_or_staged(target):
    padded_convolutions().on(target)
