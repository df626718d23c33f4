"""Weights of a few bits, with a scale for each block."""

import numpy as np
import pytest

import tvm_ext
from tests.kernels.graphs import TARGETS
from tests.quantized.onnx_layers import INT4, UINT4, Layers
from tvm_ext.checking.peers import run_onnx_runtime

GATHER = "com.microsoft.GatherBlockQuantized"


def matmul(m, x, depth, units, bits=4, block=32, level=0, zeros=None, groups=None, bias=None):
    blocks = -(-depth // block)
    weights = m.levels("uint8", units, blocks, block * bits // 8), m.scales(0.1, units, blocks)
    if zeros:
        packed = m.levels("uint8", units, -(-blocks * bits // 8))
        zeros = packed if zeros == "packed" else m.scales(8, units, blocks)
    attrs = f"K={depth}, N={units}, bits={bits}, block_size={block}, accuracy_level={level}"
    m.outputs.append(m.op(f"com.microsoft.MatMulNBits<{attrs}>", x, *weights, zeros, groups, bias))
    return weights


@pytest.mark.parametrize("target", TARGETS)
def test_matmul_n_bits(target, tmp_path):
    m = Layers()
    rounded = {}

    def in_bytes(block, *shape):
        """Whether ONNX Runtime rounds depends on the CPU, so it gets the data rounded."""
        x = m.floats(*shape)
        for start in range(0, shape[-1], block):
            part = x[..., start : start + block]
            step = np.abs(part).max(-1, keepdims=True) / 127
            whole = np.rint(part / step) * step
            rounded.setdefault(f"x{len(m.inputs)}", x.copy())[..., start : start + block] = whole
        return m.input(x)

    matmul(m, in_bytes(32, 1, 37, 128), 128, 21, level=4, bias=m.floats(21))
    matmul(m, m.input(m.floats(1, 37, 128)), 128, 16, block=64, zeros="packed")
    matmul(m, in_bytes(64, 1, 72), 72, 40, block=64, level=4, zeros="packed")
    matmul(m, in_bytes(16, 1, 72), 72, 19, bits=8, block=16, level=4)
    matmul(m, m.input(m.floats(1, 72)), 72, 20, bits=2)
    matmul(m, in_bytes(32, 2, 64), 64, 4, bits=2, level=4)
    m.check(tmp_path, target, run_onnx_runtime(m.save(tmp_path), m.inputs | rounded))
    assert m.kinds.count("blocked_dense") == 6


def test_sums_of_the_largest_levels_do_not_saturate(tmp_path):
    m = Layers(1)
    signs = np.float32([[1], [-1]]) * np.ones(256, "float32")
    levels, scales = matmul(m, m.input(signs), 256, 16, block=128, level=4)
    levels[...] = 255
    m.check(tmp_path, expected=[signs[:, :1] * (7 * 128 * scales.sum(1))])


def test_reordered_groups_and_fractional_zero_points(tmp_path):
    m = Layers(2)
    rows = m.input(m.floats(2, 64))
    matmul(m, rows, 64, 10, groups=m.rng.permutation(np.arange(64, dtype="int32") // 32))
    matmul(m, rows, 64, 10, zeros="float")
    m.check(tmp_path)


def test_weights_and_tables_stay_packed_and_are_stored_once(tmp_path):
    m = Layers(3)
    rows, ids = m.input(m.floats(2, 256)), m.input(np.array([[0, 79], [-2, 33]]))
    matmul(m, rows, 256, 80)
    tied = m.op("Reshape", "w0", np.array([80, 128]))
    m.outputs.append(m.op(GATHER + "<block_size=32>", tied, ids, "w1"))
    table = (m.levels("int8", 80, 64) >> 4).astype(INT4)
    m.outputs.append(m.op(GATHER + "<block_size=16>", table, ids, m.scales(1, 80, 4)))
    matrix, zeros = ((m.levels("uint8", n, 64) >> 4).astype(UINT4) for n in (256, 2))
    weight = m.op("DequantizeLinear<axis=0, block_size=128>", matrix, m.scales(1, 2, 64), zeros)
    m.outputs.append(m.op("MatMul", rows, weight))
    by_column = m.op(
        "DequantizeLinear", (m.levels("int8", 256, 32) >> 4).astype(INT4), m.scales(1, 32)
    )
    m.outputs.append(m.op("MatMul", rows, by_column))
    m.check(tmp_path)
    assert m.kinds.count("lookup") == 2
    assert m.library_bytes < m.file_bytes


def test_blocks_of_any_size_and_axis(tmp_path):
    m = Layers(4)
    rows, ids = m.input(m.floats(2, 20)), m.input(np.array([1, 19, 20, -21]))
    for axis, block, shape in ((0, 16, (2, 12)), (0, 3, (7, 12)), (1, 8, (20, 2))):
        head = f"DequantizeLinear<axis={axis}, block_size={block}>"
        m.outputs.append(
            m.op("MatMul", rows, m.op(head, m.levels("int8", 20, 12), m.scales(1, *shape)))
        )
    zeros = m.levels("uint8", 20, 1)
    m.outputs.append(
        m.op(GATHER + "<block_size=16>", m.levels("uint8", 20, 12), ids, m.scales(1, 20, 2), zeros)
    )
    m.check(tmp_path)


def test_weights_of_another_size_are_refused(tmp_path):
    m = Layers()
    matmul(m, m.input(m.floats(1, 64)), 64, 8)
    m.weights["w0"] = m.weights["w0"][1:]
    with pytest.raises(tvm_ext.Error, match=r"its weights .* are not 8 rows of 32"):
        tvm_ext.load(m.save(tmp_path))
