"""QDQ models become integer layers, each within a step of ONNX's definition."""

import numpy as np
import pytest
import tvm

import tvm_ext
from tests.quantized.onnx_layers import INT4, Layers
from tests.support import calls
from tvm_ext.transform import FuseQdq, Simplify

PADDED = "Conv<pads=[1,1,1,1]"


def fused(layers, folder):
    """The result of the pass, which changes nothing when it runs again."""
    once = FuseQdq()(Simplify()(tvm_ext.load(layers.save(folder))[0]))
    tvm.ir.assert_structural_equal(FuseQdq()(once), once)
    return once


@pytest.mark.parametrize(("data", "weights"), [("uint8", "int8"), ("int8", "uint8")])
def test_convolutions_and_products(data, weights, tmp_path):
    m = Layers()
    x, rows = m.data(data, 1, 8, 3, 4), m.data(data, 2, 3, 40)
    bias = m.op("DequantizeLinear", m.levels("int16", 12).astype("int32"), np.float32(2e-5))
    y = m.op(PADDED + ">", x, m.weight(weights, 12, 8, 3, 3, axis=0), bias)
    m.quantized(m.op("Relu", y), data)
    y = m.op(PADDED + ", group=8>", x, m.weight(weights, 8, 1, 3, 3), m.floats(8))
    m.quantized(m.op("Clip", y, np.float32(-1), np.float32(2)), weights)
    m.quantized(m.op("Conv<group=2>", x, m.weight(weights, 6, 4, 1, 1, axis=0)), data)
    m.quantized(
        m.op("ConvTranspose<strides=[2,2]>", x, m.weight(weights, 8, 3, 2, 2, axis=1)), data
    )
    m.quantized(
        m.op("Conv", m.data(data, 1, 4, 9), m.weight(weights, 5, 4, 2, axis=0), m.floats(5)), data
    )
    m.quantized(m.op("MatMul", rows, m.weight(weights, 40, 10, axis=1)), data)
    m.outputs.append(
        m.op("Gemm<transB=1>", m.data(data, 1, 24), m.weight(weights, 7, 24), m.floats(7))
    )
    m.check(tmp_path)
    layers = calls(fused(m, tmp_path), "qnn.conv2d", "qnn.dense", "nn.conv2d_transpose")
    assert [layer.tensor.dtype for layer in layers] == ["int32"] * 7


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_the_operators_between_layers(dtype, tmp_path):
    m = Layers(1)
    x, y = m.data(dtype, 1, 6, 6, 6), m.data(dtype, 1, 6, 1, 6)
    for head in ("Add", "Sub", "Mul", "Concat<axis=2>"):
        m.quantized(m.op(head, x, y), dtype)
    window = "<kernel_shape=[3,3], pads=[1,1,0,1], strides=[2,2]"
    for head in ("MaxPool" + window + ">", "AveragePool" + window + ", count_include_pad=1>"):
        m.quantized(m.op(head, x), dtype, 0.02)
    for head in ("GlobalAveragePool", "Sigmoid", "Tanh", "LeakyRelu<alpha=0.2>", "Transpose"):
        m.quantized(m.op(head, x), dtype, 0.01)
    m.quantized(m.op("Resize", x, None, np.float32([1, 1, 2, 2])), dtype)
    m.quantized(m.op("Pad", m.op("Relu", x), np.array([0, 0, 1, 0, 0, 0, 0, 2])), dtype)
    m.quantized(m.op("Split<axis=1, num_outputs=2>", x, results=2)[1], dtype)
    m.check(tmp_path)
    assert not calls(fused(m, tmp_path), "qnn.quantize", "qnn.dequantize")


def test_extreme_scales_and_biases_saturate(tmp_path):
    m = Layers(2)
    x = m.data("uint8", 1, 4, 6, 6)
    bias = np.float32([1e12, -1e12, 0.3, 1e-3, 0, 0])
    m.quantized(m.op("Conv", x, m.weight("int8", 6, 4, 1, 1, axis=0), bias), "int8")
    numbers = m.input(np.append(m.floats(60), np.float32([np.inf, -np.inf, 3e38, -5e9])))
    m.quantized(numbers, "uint8")
    m.check(tmp_path)


def test_a_dead_channels_bias_may_nearly_fill_int32(tmp_path):
    m = Layers(3)
    levels, scales = m.levels("int8", 4, 8, 1, 1), np.float32([1e-2, 1e-2, 1e-8, 1e-8])
    levels[2:] //= 64
    x = m.op("DequantizeLinear", m.input(m.levels("uint8", 1, 8, 5, 5)), np.float32(0.02))
    weight = m.op("DequantizeLinear<axis=0>", levels, scales)
    steps = np.int32([5, -9, 2**31 - 2**17, 2**17 - 2**31])
    bias = m.op("DequantizeLinear<axis=0>", steps, scales * np.float32(0.02))
    m.quantized(m.op("Conv", x, weight, bias), "uint8", 0.1)
    m.check(tmp_path)
    assert calls(fused(m, tmp_path), "qnn.requantize")


def test_float_layers_keep_their_weights_in_bytes(tmp_path):
    m = Layers(3)
    image, rows = m.input(m.floats(1, 32, 4, 4)), m.input(m.floats(3, 256))
    table, ids = m.weight("uint8", 200, 256, axis=0), m.input(np.array([[0, 199, -3]]))
    m.outputs += [
        m.op(PADDED + ">", image, m.weight("int8", 64, 32, 3, 3, axis=0)),
        m.op("MatMul", rows, m.op("Transpose", table)),
        m.op("Gather", table, ids),
        m.op("Gather", m.weight("int8", 200, 64, axis=1), ids),
    ]
    m.check(tmp_path, tolerance=1e-4)
    assert m.library_bytes < 1.1 * m.file_bytes


def test_constants_pass_through_quantization(tmp_path):
    m = Layers(4)

    def through(values, scale, zero, head=""):
        levels = m.op("QuantizeLinear" + head, np.float32(values), scale, zero)
        return m.op("DequantizeLinear" + head, levels, scale, zero)

    x, grid = m.input(m.floats(1, 2, 4, 4)), (np.float32(0.125), np.uint8(8))
    pads = m.op("Concat<axis=0>", *(through([[0, 0, n, 1]], *grid) for n in (0, 2)))
    pads = m.op("Cast<to=7>", m.op("Reshape", pads, np.array([8])))
    trained = through(m.floats(3, 2, 1, 1), m.scales(0.3, 3), np.zeros(3, INT4), "<axis=0>")
    m.outputs += [
        m.op("Pad", x, pads, through(0.5, *grid)),
        m.op("Resize", x, None, through([1, 1, 2, 1.5], *grid)),
        m.op("Clip", x, through(-0.5, *grid), through(1, *grid)),
        m.op("Conv", x, trained),
    ]
    m.check(tmp_path)


def test_scales_of_another_shape_are_refused(tmp_path):
    m = Layers()
    weight = m.op("DequantizeLinear", m.levels("int8", 4, 3), m.scales(1, 4))
    m.outputs.append(m.op("MatMul", m.input(m.floats(2, 4)), weight))
    with pytest.raises(tvm_ext.Error, match=r"shapes \(4,\) and \(\) do not fit \(4, 3\)"):
        tvm_ext.load(m.save(tmp_path))
