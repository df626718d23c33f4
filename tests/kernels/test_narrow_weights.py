"""Weights that are stored narrower than the product takes them, and sums that are kept in int16."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.kernels.graphs import TARGETS, select
from tests.support import calls, module, run
from tvm_ext.codegen import compile_library
from tvm_ext.ir.graph import Kind, constant
from tvm_ext.ir.kernel_call import OP
from tvm_ext.kernels import Cpu, SelectKernels
from tvm_ext.support.target import resolve_target

WIDE_TARGETS = [target for target in TARGETS if target != "llvm"]


def correlate(x, weight):
    """A 3x3 convolution of one image, padded by one."""
    padded = np.pad(x[0], [(0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    return np.tensordot(weight, windows, ([1, 2, 3], [0, 3, 4]))[None]


def layer(name, x, weight, zero=0):
    """The layer on this array, and its value in 64 bits."""
    data, is_float = relay.var(name, shape=x.shape, dtype=x.dtype.name), x.dtype == "float32"
    if not is_float:
        data = relay.cast(data, "int16") - constant(zero, "int16")
    dtype, wide = ("float32", "float64") if is_float else ("int32", "int64")
    factor = constant(weight, "float32" if is_float else "int16")
    x, weight = x.astype(wide) - zero, weight.astype(wide)
    if weight.ndim == 2:
        return relay.nn.dense(data, factor, out_dtype=dtype), x @ weight.T
    attrs = {"padding": 1, "channels": len(weight), "kernel_size": (3, 3), "out_dtype": dtype}
    return relay.nn.conv2d(data, factor, **attrs), correlate(x, weight)


def check(cases, target, choose=None, **facts):
    """Each case is (input, weight, zero point). Returns the bytes of the kernels' constants."""
    inputs = {f"x{number}": case[0] for number, case in enumerate(cases)}
    outputs, expected = zip(
        *(layer(n, *c) for n, c in zip(inputs, cases, strict=True)), strict=True
    )
    optimized = tvm_ext.optimize(module(relay.Tuple(list(outputs))), target)
    selected = SelectKernels(replace(Cpu.of(resolve_target(target)), **facts), choose)(optimized)
    with tvm.transform.PassContext():
        results = run(compile_library(selected, resolve_target(target)), inputs)
    for result, wanted in zip(results, expected, strict=True):
        slack = 1e-5 * np.abs(wanted).max() if result.dtype == "float32" else 0
        np.testing.assert_allclose(result, wanted, rtol=0, atol=slack)
    constants = {x for call in calls(selected, OP) for x in call.inputs if x.kind is Kind.CONSTANT}
    return sum(x.tensor.size_bytes for x in constants)


def direct(kernel):
    return next(schedule for schedule in kernel.schedules() if not schedule.winograd)


@pytest.mark.parametrize("target", TARGETS)
def test_eight_bit_weights_take_a_byte_in_any_product(target):
    rng = np.random.default_rng(0)
    signed = rng.integers(-128, 128, (80, 200))
    offset = rng.integers(0, 256, (48, 32, 3, 3)) - rng.integers(0, 256, (48, 1, 1, 1))
    rows, image = (
        rng.integers(0, 256, (60, 200), "uint8"),
        rng.integers(0, 256, (1, 32, 3, 9), "uint8"),
    )
    cases = [
        (rows, signed, 7),
        (rows[:1], signed[::-1], 0),
        (rows.astype("float32") / 7, signed[:, ::-1], 0),
        (image, offset, 200),
        (image.astype("float32") / 7, offset[::-1], 0),
    ]
    assert check(cases, target, direct) < 1.1 * sum(weight.size for _, weight, _ in cases)


@pytest.mark.parametrize("target", WIDE_TARGETS)
@pytest.mark.parametrize("spread", [3, 18, 1000])
def test_seven_bit_weights_never_saturate(target, spread):
    """Some outputs have only the largest weights, and some rows only the largest input."""
    rng = np.random.default_rng(spread)

    def weights(*shape):
        values = np.clip(np.rint(rng.normal(0, spread, shape)), -64, 64)
        values[1, 8:16], values[-1, :8], values[20, 4::4] = 64, -64, 64
        values[-2, :8] = 0
        values[-2, [0, 1, 4]] = np.reshape([64, 64, 1], (3, *[1] * (len(shape) - 2)))
        return values

    rows, image = rng.integers(0, 256, (13, 640), "uint8"), np.full((1, 96, 3, 5), 127, "int8")
    rows[:2], image[..., 2] = 255, -128
    cases = [(rows, weights(112, 640), 3), (rows[:, :38], weights(24, 38), 0)]
    check([*cases, (image, weights(32, 96, 3, 3), -5)], target, direct)


@pytest.mark.parametrize("target", [None, "llvm"])
def test_bytes_in_the_packing_that_all_cpus_share(target):
    rng = np.random.default_rng(3)
    weight, rows = rng.integers(-128, 128, (21, 38)), rng.integers(-128, 128, (5, 38), "int8")
    weight[0], rows[0] = -128, 127
    check([(rows, weight, -9)], target, portable=True)


@pytest.mark.parametrize("target", WIDE_TARGETS)
def test_float16_weights_take_two_bytes(target):
    rng = np.random.default_rng(1)
    matrix, filters = (rng.normal(size=s).astype("float16") for s in ((80, 200), (32, 32, 3, 3)))
    rows, image = (rng.normal(size=s).astype("float32") for s in ((60, 200), (1, 32, 8, 8)))
    cases = [(rows, matrix, 0), (rows[:1], matrix[::-1], 0), (image, filters, 0)]
    assert check(cases, target) == sum(weight.nbytes for _, weight, _ in cases)


@pytest.mark.parametrize(("side", "target"), [(2, "llvm"), (3, None), (4, None)])
def test_winograd_is_exact_on_integers_and_keeps_their_size(side, target):
    """The signs follow the transforms', and the sums of the largest tile wrap on the way."""
    rng = np.random.default_rng(side)
    weight, image = (
        rng.integers(-128, 128, (24, 96, 3, 3)),
        rng.integers(0, 256, (1, 96, 9, 10), "uint8"),
    )
    weight[0], weight[1], weight[2, :, 1], weight[3, :, :, 1] = 127, -128, 127, -128
    image[..., :4, :4], image[..., 5::2, 5::2] = 255, 0

    def choose(kernel):
        chosen.append(next((s for s in kernel.schedules() if s.winograd == side), None))
        return chosen[-1]

    chosen = []
    assert check([(image, weight, 0)], target, choose) < 1.4 * weight.size
    assert any(chosen)


def test_winograd_is_not_offered_where_it_could_be_inexact():
    def sides(image, weight):
        offered = set()
        body, _ = layer("x", image, weight)
        select(module(body), None, lambda k: offered.update(s.winograd for s in k.schedules()))
        return offered

    image, largest = np.zeros((1, 128, 8, 8), "uint8"), np.full((16, 128, 3, 3), 127)
    assert sides(image, largest) == {0, 2, 3}
    assert sides(image, largest * 30) == {0}


def test_winograds_larger_weights_can_be_turned_off():
    rng = np.random.default_rng(2)
    weight, image = (
        rng.normal(size=s).astype("float32") for s in ((32, 32, 3, 3), (1, 32, 16, 16))
    )
    assert check([(image, weight, 0)], None) > 1.7 * weight.nbytes
    with tvm.transform.PassContext(disabled_pass=["tvm_ext.transform.Winograd"]):
        assert check([(image, weight, 0)], None) == weight.nbytes
