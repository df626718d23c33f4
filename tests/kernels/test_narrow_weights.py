"""Weights that are stored narrower than the product takes them, and sums that are kept in int16."""

import numpy as np
import pytest
import tvm
from tvm import relay

from tests.kernels.graphs import TARGETS, select
from tests.support import calls, module, run
from tvm_ext.codegen import compile_library
from tvm_ext.ir.graph import Kind, constant
from tvm_ext.ir.kernel_call import OP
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


def check(cases, target, choose=None):
    """Each case is (input, weight, zero point). Returns the bytes of the kernels' constants."""
    inputs = {f"x{number}": case[0] for number, case in enumerate(cases)}
    outputs, expected = zip(
        *(layer(n, *c) for n, c in zip(inputs, cases, strict=True)), strict=True
    )
    selected = select(module(relay.Tuple(list(outputs))), target, choose)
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
