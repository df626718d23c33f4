"""The kernels that ONNX models need, in their NEON forms, against ONNX Runtime on the host."""

import numpy as np
import pytest

import tvm_ext
from tests.arm.standalone import aarch64, armv7
from tests.kernels.graphs import kinds, select
from tests.lengths import graphs
from tests.quantized.onnx_layers import Layers
from tests.quantized.test_blocks import GATHER, matmul
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.peers import run_onnx_runtime


@pytest.mark.parametrize("machine", [aarch64("neoverse-v1"), armv7("cortex-a7")], ids=["64", "32"])
def test_quantized_layers(machine, tmp_path):
    m = Layers()

    def on_byte_grid(count):
        """Whether ONNX Runtime rounds each block to bytes depends on its settings and the CPU."""
        x = m.floats(count, 2, 32)
        step = np.abs(x).max(-1, keepdims=True) / 127
        return m.input((np.rint(x / step) * step).reshape(count, 64))

    rows, row = on_byte_grid(13), on_byte_grid(1)
    symmetric, _ = matmul(m, rows, 64, 12, level=4)
    symmetric |= 0x11  # the lowest level is unused
    tied = m.op("Reshape", "w0", np.array([12, 32]))
    m.outputs.append(m.op(GATHER + "<block_size=32>", tied, m.input(np.array([0, 11, 5])), "w1"))
    matmul(m, row, 64, 21, level=4, zeros="packed")
    matmul(m, rows, 64, 4, bits=8, level=4)
    narrow, _ = matmul(m, row, 64, 4, level=4)
    narrow[...] = (narrow & 0x33) + 0x77  # they are stored in two bits
    matmul(m, row, 64, 8)
    levels, scale, zero = m.op("DynamicQuantizeLinear", rows, results=3)
    weights = m.levels("int8", 64, 20) >> 1  # without VNNI, ONNX Runtime saturates on larger ones
    sums = m.op("Cast<to=1>", m.op("MatMulInteger", levels, weights, zero))
    m.outputs.append(m.op("Mul", sums, scale))
    y = m.op(
        "Conv<pads=[1,1,1,1]>", m.data("uint8", 1, 8, 6, 7), m.weight("int8", 12, 8, 3, 3, axis=0)
    )
    m.quantized(m.op("Relu", y), "uint8")
    m.quantized(m.op("MaxPool<kernel_shape=[2,2]>", m.data("int8", 1, 8, 6, 7)), "int8")
    halves = m.input(np.arange(-40, 40, dtype="float32") / 2)
    m.outputs.append(m.op("QuantizeLinear", halves, np.float32(1), np.int8(3)))
    mod, _ = tvm_ext.load(path := m.save(tmp_path))
    expected = run_onnx_runtime(path, m.inputs)
    assert kinds(select(mod, machine.target)).count("blocked_dense") == 5
    assert_close(expected, machine.build(mod, tmp_path)(m.inputs, expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("machine", [aarch64("cortex-a76"), armv7("cortex-a7")], ids=["64", "32"])
def test_free_lengths(machine, tmp_path):
    path, channels = graphs.random_model(tmp_path, 0, [graphs.attention, graphs.products])
    run = machine.build(tvm_ext.load(path, up_to=graphs.BOUNDS)[0], tmp_path)
    rng = np.random.default_rng(0)
    for batch, first, second in ((1, 1, 1), (2, 1, 37), (3, 70, 5), (1, 13, 22)):
        shapes = {"x": (batch, first, channels), "y": (batch, second, 16)}
        inputs = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
        expected = run_onnx_runtime(path, inputs)
        assert_close(expected, run(inputs, expected), rtol=1e-4, atol=1e-4)
