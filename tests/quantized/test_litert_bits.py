"""Each 8-bit operator alone, against LiteRT's reference kernels."""

import numpy as np
import pytest

from tests.frontend.tflite_files import RELU, RELU6, SAME, VALID, Writer, assert_matches_litert

BOTH = pytest.mark.parametrize("dtype", ["int8", "uint8"])


def grid(m, dtype, scale, zero=None):
    """A scale near the given one, and a zero point given as for int8."""
    zero = m.rng.integers(-100, 100) if zero is None else zero
    return scale * m.rng.uniform(0.7, 1.4), zero + 128 * (dtype == "uint8")


def layer(m, name, dtype, source, shape, gain, zero=None, bias=True, **fields):
    x, x_grid = source
    axis = 3 if name == "DEPTHWISE_CONV_2D" else 0
    if dtype == "int8" and fields.pop("per_channel", True):
        # The channels' multipliers span many powers of two, on both sides of one half.
        w_grid = (0.01 * 2 ** m.rng.uniform(-5, 5, shape[axis]), 0, axis)
    else:
        fields.pop("per_channel", None)
        w_grid = grid(m, dtype, 0.01, None if dtype == "uint8" else 0)
    operands = [x, m.weights(*shape, dtype=dtype, grid=w_grid), -1]
    if bias:
        bias_grid = (np.float32(x_grid[0]) * np.float32(w_grid[0]), 0)
        operands[2] = m.weights(shape[axis], dtype="int32", grid=bias_grid)
    m.op(name, operands, dtype, grid(m, dtype, x_grid[0] * 0.01 / gain, zero), **fields)


def source(m, shape, dtype, scale=0.05, zero=None):
    x_grid = grid(m, dtype, scale, zero)
    return m.input(shape, dtype, x_grid), x_grid


@BOTH
def test_convolutions(dtype, tmp_path):
    m = Writer()
    x, plane = source(m, (2, 9, 11, 8), dtype), source(m, (1, 12, 12, 1), dtype, zero=0)
    conv = {"options": "Conv2D", "strideH": 1, "strideW": 1}
    layer(m, "CONV_2D", dtype, x, (16, 3, 3, 8), 1e-3, **conv | {"strideH": 2}, padding=SAME)
    layer(
        m, "CONV_2D", dtype, x, (5, 2, 3, 8), 1e-3, -128, **conv, dilationWFactor=2, padding=VALID
    )
    layer(m, "CONV_2D", dtype, plane, (32, 1, 1, 1), 0.06, **conv, fusedActivationFunction=RELU6)
    padded = m.op("PAD", [x[0], m.const([[0, 0], [1, 0], [2, 3], [0, 0]])], dtype, x[1]), x[1]
    layer(m, "CONV_2D", dtype, padded, (8, 3, 3, 8), 1e-3, **conv, padding=SAME)
    conv |= {"options": "DepthwiseConv2D", "depthMultiplier": 1}
    layer(
        m, "DEPTHWISE_CONV_2D", dtype, x, (1, 3, 3, 8), 4e-3, **conv, fusedActivationFunction=RELU
    )
    layer(m, "DEPTHWISE_CONV_2D", dtype, x, (1, 3, 2, 16), 4e-3, **conv | {"depthMultiplier": 2})
    layer(m, "DEPTHWISE_CONV_2D", dtype, plane, (1, 3, 3, 8), 4e-3, **conv | {"depthMultiplier": 8})
    assert_matches_litert(m.save(tmp_path), runs=300)


@BOTH
def test_multipliers_to_their_last_bit(dtype, tmp_path):
    """With a tiny multiplier, and sums that sweep across each step, no rounding error can hide."""
    m, strides = Writer(), {"strideH": 1, "strideW": 1}
    x, x_grid = source(m, (1, 16, 16, 32), dtype)
    for name, shape, fields in [
        ("CONV_2D", (32, 1, 1, 32), {"options": "Conv2D", **strides}),
        ("DEPTHWISE_CONV_2D", (1, 1, 1, 32), {"options": "DepthwiseConv2D", **strides}),
        ("FULLY_CONNECTED", (32, 32), {"options": "FullyConnected"}),
    ]:
        w_grid, out_grid = grid(m, dtype, 0.01, 0), grid(m, dtype, 2000, 0)
        ones = np.ones(shape) if name == "DEPTHWISE_CONV_2D" else np.eye(32).reshape(shape)
        weights, product = m.const(ones + w_grid[1], dtype, w_grid), x_grid[0] * w_grid[0]
        bias = m.const((np.arange(-124, 128, 8) + 0.5) * out_grid[0] / product, grid=(product, 0))
        m.op(name, [x, weights, bias], dtype, out_grid, **fields)
    sweep = np.arange(256).repeat(32).reshape(1, 16, 16, 32).astype(dtype)
    assert_matches_litert(m.save(tmp_path), inputs=[sweep])


def test_sums_do_not_saturate(tmp_path):
    """x86's 8-bit dot product saturates at 16 bits when two neighbouring products are large."""
    m = Writer()
    x = m.input((1, 4, 4, 64), "int8", (1, -128))
    weights = m.const(np.resize([127] * 64 + [-127] * 64, (16, 1, 1, 64)), "int8", (1, 0))
    operands = [x, weights, m.const([0] * 16, grid=(1, 0))]
    m.op("CONV_2D", operands, "int8", (2e4, 0), "Conv2D", strideH=1, strideW=1)
    assert_matches_litert(m.save(tmp_path), inputs=[np.full((1, 4, 4, 64), 127, "int8")])


@BOTH
def test_dense(dtype, tmp_path):
    m = Writer()
    x, dense = source(m, (4, 50, 24), dtype), {"options": "FullyConnected"}
    layer(m, "FULLY_CONNECTED", dtype, x, (33, 24), 2e-3, **dense)
    layer(m, "FULLY_CONNECTED", dtype, x, (32, 24), 2e-3, **dense, per_channel=False, bias=False)
    layer(
        m, "FULLY_CONNECTED", dtype, x, (7, 24), 0.1, **dense, per_channel=False, keepNumDims=True
    )
    assert_matches_litert(m.save(tmp_path), runs=300)


@BOTH
def test_every_pair_of_operands(dtype, tmp_path):
    m = Writer()
    (a, a_grid), (b, _) = source(m, (256, 1), dtype), source(m, (1, 256), dtype, 0.003)
    c = m.input((1, 256), dtype, a_grid)
    for name, scale in [("Add", 0.05), ("Sub", 0.03), ("Mul", 0.02)]:
        m.op(name.upper(), [a, b], dtype, grid(m, dtype, scale), name)
        m.op(name.upper(), [c, a], dtype, grid(m, dtype, 0.1), name, fusedActivationFunction=RELU6)
    m.op("ADD", [a, c], dtype, (2 * np.float32(a_grid[0]), a_grid[1]), "Add")  # many exact halves
    values = np.arange(256).astype(dtype)
    assert_matches_litert(m.save(tmp_path), inputs=[values[:, None], values[None], values[None]])


@BOTH
def test_pools_means_pads_and_concatenation(dtype, tmp_path):
    m = Writer()
    (x, x_grid), (y, y_grid) = (source(m, (2, 7, 6, 16), dtype) for _ in "xy")
    for name, size, padding in [("AVERAGE", 2, VALID), ("AVERAGE", 3, SAME), ("MAX", 3, SAME)]:
        window = {"filterHeight": size, "filterWidth": 2, "strideH": 2, "strideW": 1}
        m.op(f"{name}_POOL_2D", [x], dtype, x_grid, "Pool2D", padding=padding, **window)
    whole = {"filterHeight": 7, "filterWidth": 6, "strideH": 1, "strideW": 1, "padding": VALID}
    m.op("AVERAGE_POOL_2D", [x], dtype, x_grid, "Pool2D", **whole)
    for axes, keep, out in [([1, 2], True, x_grid), ([1, 2], False, y_grid), ([-1], True, y_grid)]:
        m.op("MEAN", [x, m.const(axes)], dtype, out, "Reducer", keepDims=keep)
    m.op("PAD", [x, m.const([[0, 0], [1, 2], [0, 1], [0, 3]])], dtype, x_grid)
    # LiteRT rescales the parts only for uint8.
    m.op(
        "CONCATENATION", [x, y if dtype == "uint8" else x], dtype, x_grid, "Concatenation", axis=-1
    )
    assert_matches_litert(m.save(tmp_path), runs=200)


@BOTH
def test_functions_of_every_value(dtype, tmp_path):
    m, lowest = Writer(), np.iinfo(dtype).min
    for scale in (0.01, 0.09):
        x, _ = source(m, (256,), dtype, scale)
        m.op("LOGISTIC", [x], dtype, (1 / 256, lowest))
        m.op("TANH", [x], dtype, (1 / 128, lowest + 128))
        m.op("LEAKY_RELU", [x], dtype, grid(m, dtype, scale), "LeakyRelu", alpha=0.2)
        for name in ("HARD_SWISH", "RELU6", "QUANTIZE"):
            m.op(name, [x], dtype, grid(m, dtype, scale))
    other = "uint8" if dtype == "int8" else "int8"
    m.op("QUANTIZE", [x], other, grid(m, other, 0.02))
    m.op("DEQUANTIZE", [x])
    assert_matches_litert(m.save(tmp_path), tolerance=0, inputs=[np.arange(256).astype(dtype)] * 2)


@BOTH
def test_quantize_around_halves(dtype, tmp_path):
    m = Writer()
    x, scales = m.input((2, 3, 1200)), np.float32([0.25, 0.0123])
    for scale in scales:
        m.op("QUANTIZE", [x], dtype, (scale, 5))
    halves = np.arange(-600, 600, dtype="float32") / 2 * scales[:, None]
    around = np.stack([np.nextafter(halves, -np.inf), halves, np.nextafter(halves, np.inf)], 1)
    assert_matches_litert(m.save(tmp_path), inputs=[around])


@BOTH
def test_softmax_on_100_000_rows(dtype, tmp_path):
    m = Writer()
    for shape, scale, beta in [
        ((100_000, 12), 0.06, 1),
        ((9000, 2), 0.9, 1),
        ((90, 400), 0.02, 0.7),
    ]:
        x, _ = source(m, shape, dtype, scale)
        m.op("SOFTMAX", [x], dtype, (1 / 256, np.iinfo(dtype).min), "Softmax", beta=beta)
    assert_matches_litert(m.save(tmp_path))
