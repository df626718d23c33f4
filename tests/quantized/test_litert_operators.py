"""The rarer 8-bit operators, and all with 16-bit activations, against LiteRT's reference."""

import numpy as np
import pytest

from tests.frontend.tflite_files import RELU, RELU6, SAME, VALID, Writer, assert_matches_litert

SIGNED = pytest.mark.parametrize("dtype", ["int8", "int16"])
ALL = pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
INT32 = 2  # the schema's TensorType


def grid(m, dtype, scale):
    """Near the real range of an 8-bit tensor with this scale."""
    scale *= m.rng.uniform(0.7, 1.4)
    if dtype == "int16":
        return scale / 256, 0
    return scale, m.rng.integers(-100, 100) + 128 * (dtype == "uint8")


def every_value(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


@SIGNED
def test_functions_of_every_value(dtype, tmp_path):
    m, values, is_wide = Writer(), every_value(dtype), dtype == "int16"
    x = m.input(values.shape, dtype, grid(m, dtype, 0.04))
    for name in ("ABS", "EXP", "LOG", "GELU", *(("RELU", "RELU6") if is_wide else ("ELU",))):
        m.op(name, [x], dtype, grid(m, dtype, 0.03))
    m.op("GELU", [x], dtype, grid(m, dtype, 0.03), "Gelu", approximate=True)
    for alpha in (0.2, -0.3):
        m.op("LEAKY_RELU", [x], dtype, grid(m, dtype, 0.1), "LeakyRelu", alpha=alpha)
    m.op("QUANTIZE", [x], "int16", grid(m, "int16", 0.05))
    m.op("QUANTIZE", [x], "int8", grid(m, "int8", 0.05))
    lowest = 0 if is_wide else -128
    positive = m.input(values.shape, dtype, (grid(m, dtype, 0.04)[0], lowest))
    for name in ("SQRT", "RSQRT"):
        m.op(name, [positive], dtype, (grid(m, dtype, 0.015)[0], lowest))
    assert_matches_litert(m.save(tmp_path), inputs=[values, values.clip(lowest)])


def test_16_bit_gates_of_every_value(tmp_path):
    m, scales = Writer(), (2**-12, 2**-11, 2**-15, 1.3e-4, 7e-4)
    for scale in scales:
        x = m.input((2**16,), "int16", (scale, 0))
        for name in ("LOGISTIC", "TANH"):
            m.op(name, [x], "int16", (2**-15, 0))
    assert_matches_litert(m.save(tmp_path), inputs=[every_value("int16")] * len(scales))


@ALL
def test_functions_of_rows(dtype, tmp_path):
    m, info = Writer(), np.iinfo(dtype)
    for shape, scale, beta in [((9000, 3), 0.3, 1), ((300, 70), 0.02, 0.7)]:
        x = m.input(shape, dtype, grid(m, dtype, scale))
        wide = (2**-15, 0) if dtype == "int16" else (2**-16, -(2**15))
        m.op("SOFTMAX", [x], "int16", wide, "Softmax", beta=beta)
        if dtype != "int16":
            m.op("LOG_SOFTMAX", [x], dtype, (1 / 16, info.max))
            m.op("L2_NORMALIZATION", [x], dtype, (1 / 128, info.min + 128), "L2Norm")
    assert_matches_litert(m.save(tmp_path), runs=5)


@ALL
def test_pairs(dtype, tmp_path):
    m, values = Writer(), every_value(dtype)
    b_grid = grid(m, dtype, 0.02)
    a, b = m.input((256, 1), dtype, grid(m, dtype, 0.05)), m.input((1, 255), dtype, b_grid)
    for name in ("EQUAL", "GREATER", "LESS"):
        m.op(name, [a, b], "bool")
    m.op("DIV", [a, b], dtype, grid(m, dtype, 0.05), "Div", fusedActivationFunction=RELU6)
    if dtype == "int8":
        m.op("SQUARED_DIFFERENCE", [a, b], dtype, (0.43, -128))
    if dtype == "int16":
        for name in ("Add", "Sub", "Mul"):
            m.op(name.upper(), [a, b], dtype, grid(m, dtype, 0.05), name)
    x, narrow = m.op("TILE", [a, m.const([1, 9])], dtype, (0.05, 0)), dtype.replace("16", "8")
    slopes = m.weights(9, dtype=narrow, grid=grid(m, narrow, 0.004))
    m.op("PRELU", [x, slopes], dtype, (0.06, 0))
    distances = abs(values.astype(int) - b_grid[1])
    divisors = values[(distances > 0) & (distances < len(values) // 2)]  # larger ones break LiteRT
    inputs = [m.rng.permutation(values)[:256, None], m.rng.choice(divisors, (1, 255))]
    assert_matches_litert(m.save(tmp_path), inputs=inputs)


def test_16_bit_pairs_with_powers_of_two_as_scales(tmp_path):
    m = Writer()
    a, b = (m.input((4000,), "int16", (2.0**-bits, 0)) for bits in (12, 15))
    for is_shifted in (False, True):
        m.op("ADD", [a, b], "int16", (2**-12, 0), "Add", potScaleInt16=is_shifted)
        m.op("SUB", [b, a], "int16", (2**-12, 0), "Sub", potScaleInt16=is_shifted)
    m.op("MUL", [b, b], "int8", (2**-7, 0), "Mul")
    assert_matches_litert(m.save(tmp_path))


@ALL
def test_reductions(dtype, tmp_path):
    m = Writer()
    x_grid = grid(m, dtype, 0.02)
    x = m.input((9, 5, 4, 16), dtype, x_grid)
    m.op("SUM", [x, m.const([1, -1])], dtype, grid(m, dtype, 0.9), "Reducer")
    m.op("MEAN", [x, m.const([1, 2])], dtype, grid(m, dtype, 0.01), "Reducer", keepDims=True)
    if dtype != "uint8":
        m.op("REDUCE_PROD", [x, m.const([2])], dtype, grid(m, dtype, 0.1), "Reducer", keepDims=True)
    window = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 1}
    m.op("AVERAGE_POOL_2D", [x], dtype, x_grid, "Pool2D", **window)
    assert_matches_litert(m.save(tmp_path), runs=30)


def layer(m, dtype, x_grid, shape, axis=0, bias="int32", weights=None):
    """The weights and the bias, and a grid that the results fill."""
    weights = weights or dtype.replace("16", "8")
    is_signed = weights != "uint8"
    scales = 0.01 * m.rng.uniform(0.5, 2, shape[axis]) if is_signed else 0.01
    operands = [m.weights(*shape, dtype=weights, grid=(scales, 0 if is_signed else 119, axis))]
    operands += [m.weights(shape[axis], dtype=bias, grid=(x_grid[0] * scales, 0))]
    spread = np.sqrt(np.prod(shape) / shape[axis]) * (256 if weights == "int16" else 1)
    return operands, grid(m, dtype, 0.08 * spread)


@ALL
def test_transposed_convolutions(dtype, tmp_path):
    m = Writer()
    x_grid = grid(m, dtype, 0.05)
    x = m.input((2, 5, 6, 4), dtype, x_grid)
    for size, kernel, strides, padding in [
        ((10, 12), (3, 4), (2, 2), SAME),
        ((13, 6), (7, 3), (3, 1), SAME),
        ((15, 15), (2, 5), (3, 2), VALID),
    ]:
        bias_type = "int64" if dtype == "int16" else "int32"
        (weights, bias), out = layer(m, dtype, x_grid, (5, *kernel, 4), bias=bias_type)
        fields = {"strideH": strides[0], "strideW": strides[1], "padding": padding}
        operands = [m.const([2, *size, 5]), weights, x, bias]
        fields["fusedActivationFunction"] = RELU * padding
        m.op("TRANSPOSE_CONV", operands, dtype, out, "TransposeConv", **fields)
    assert_matches_litert(m.save(tmp_path), runs=30)


def test_16_bit_layers(tmp_path):
    m, dtype, strides = Writer(), "int16", {"strideH": 1, "strideW": 2}
    x_grid = grid(m, dtype, 0.05)
    x = m.input((2, 5, 6, 16), dtype, x_grid)
    for name, options, shape, fields in [
        ("CONV_2D", "Conv2D", (8, 3, 3, 16), strides | {"fusedActivationFunction": RELU}),
        ("CONV_2D", "Conv2D", (8, 1, 1, 16), strides | {"quantizedBiasType": INT32}),
        ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", (1, 3, 3, 32), strides),
        ("FULLY_CONNECTED", "FullyConnected", (9, 16), {}),
    ]:
        bias = "int32" if "quantizedBiasType" in fields else "int64"
        operands, out = layer(m, dtype, x_grid, shape, 3 * (shape[0] == 1), bias)
        m.op(name, [x, *operands], dtype, out, options, **fields)
    operands, out = layer(m, dtype, x_grid, (9, 16), bias="int64", weights="int16")
    m.op("FULLY_CONNECTED", [x, *operands], dtype, out, "FullyConnected", quantizedBiasType=4)
    assert_matches_litert(m.save(tmp_path), runs=30)


def test_16_bit_sums_pass_32_bits(tmp_path):
    m = Writer()
    x = m.input((1, 1, 3, 1024), "int16", (1, 0))
    weights = m.const(np.resize([127] * 1024 + [-127] * 1024, (4, 1, 1, 1024)), "int8", (1, 0))
    operands = [x, weights, m.const([2**32, 0, 0, 7], "int64", (1, 0))]
    m.op("CONV_2D", operands, "int16", (3e5, 0), "Conv2D", strideH=1, strideW=1)
    values = np.int16([32767, -32768, 12345]).repeat(1024).reshape(1, 1, 3, 1024)
    assert_matches_litert(m.save(tmp_path), inputs=[values])


@SIGNED
def test_batch_matmul(dtype, tmp_path):
    m = Writer()
    a = m.input((2, 3, 7, 300), dtype, grid(m, dtype, 0.05))
    b = m.input((3, 5, 300), dtype, grid(m, dtype, 0.01))
    weights = m.weights(300, 6, dtype="int8", grid=(0.01, 0))
    m.op("BATCH_MATMUL", [a, b], dtype, grid(m, dtype, 3), "BatchMatMul", adjY=True)
    m.op("BATCH_MATMUL", [a, weights], dtype, grid(m, dtype, 1.5), "BatchMatMul")
    if dtype == "int8":
        m.op("BATCH_MATMUL", [a, weights], "int32", None, "BatchMatMul")
    assert_matches_litert(m.save(tmp_path), runs=30)


def test_the_multiplier_of_batch_matmul_to_its_last_bit(tmp_path):
    m = Writer()
    a, b = (m.input(shape, "int8", grid(m, "int8", 0.05)) for shape in [(1500, 16), (16, 1500)])
    for _ in range(3):
        m.op("BATCH_MATMUL", [a, b], "int8", grid(m, "int8", 1.5), "BatchMatMul")
    assert_matches_litert(m.save(tmp_path))


def resized(m, dtype, shape, size):
    x_grid = grid(m, dtype, 0.05)
    x = m.input(shape, dtype, x_grid)
    for corners, centres in [(False, False), (True, False), (False, True)]:
        how = {"alignCorners": corners, "halfPixelCenters": centres}
        y = m.op("RESIZE_BILINEAR", [x, m.const(size)], dtype, x_grid, "ResizeBilinear", **how)
        m.graph.tensors[y].shape = [shape[0], *size, shape[3]]  # or XNNPACK does not take it


@ALL
def test_bilinear_resizes(dtype, tmp_path):
    resized(m := Writer(), dtype, (2, 5, 14, 8), [15, 6])
    assert_matches_litert(m.save(tmp_path), runs=30)


def test_large_bilinear_resizes_follow_the_default_kernel(tmp_path):
    resized(m := Writer(), "int8", (1, 100, 7, 4), [300, 90])
    assert_matches_litert(m.save(tmp_path), kernels="AUTO")
