"""The operators on 8-bit data that ONNX Runtime's quantizer and optimiser write."""

import numpy as np

import tvm_ext
from tests.kernels.graphs import select
from tests.quantized.onnx_layers import Layers
from tests.support import calls
from tvm_ext.ir.kernel_call import OP

MS = "com.microsoft."


def seven_bits(m, dtype, *shape):
    """ONNX Runtime's own products saturate with more."""
    return m.levels(dtype, *shape) // 2


def test_dynamic_products(tmp_path):
    m = Layers()
    x, bias = m.input(m.floats(2, 3, 128)), m.floats(48)
    signed, unsigned = seven_bits(m, "int8", 128, 48), m.levels("uint8", 128, 48)
    levels, scale, zero = m.op("DynamicQuantizeLinear", x, results=3)
    zeros, scales = m.levels("uint8", 48), m.scales(0.01, 48)
    weight = m.op("DequantizeLinear", signed, scales)
    m.outputs += [
        m.op("MatMulInteger", levels, unsigned, zero, zeros),
        m.op(MS + "DynamicQuantizeMatMul", x, signed, scales, None, bias),
        m.op(MS + "MatMulIntegerToFloat", levels, unsigned, scale, scales, zero, zeros),
        m.op("MatMul", m.op("DequantizeLinear", levels, scale, zero), weight),
    ]
    m.check(tmp_path)
    assert m.library_bytes < 1.3 * (signed.size + unsigned.size)


def test_unsigned_weights_and_shared_bytes_make_no_wide_tensors(tmp_path):
    m = Layers(5)
    zero = np.uint8(3), np.uint8(100)
    rows = m.input(m.levels("uint8", 20, 32))
    m.outputs.append(m.op("MatMulInteger", rows, m.levels("uint8", 32, 48), *zero))
    m.check(tmp_path / "product")
    assert m.kinds == ["reduce", "dense"]
    m, grid = Layers(6), (np.float32(0.05), np.uint8(120))
    y = m.op("Conv", m.data("uint8", 1, 16, 6, 6), m.weight("int8", 32, 16, 1, 1))
    y = m.op("DequantizeLinear", m.op("QuantizeLinear", y, *grid), *grid)
    m.quantized(m.op("GlobalAveragePool", y), "uint8", 0.01)
    m.quantized(m.op("Mul", y, m.data("uint8", 1, 32, 1, 1)), "uint8")
    m.check(tmp_path / "shared")
    kernels = calls(select(tvm_ext.load(m.save(tmp_path))[0]), OP)
    assert {kernel.tensor.dtype for kernel in kernels if kernel.tensor.elements > 32} == {"uint8"}


def test_the_range_is_found_by_the_kernel_that_makes_the_data(tmp_path):
    """Each is far from zero on one side, and its extreme is in a part of a vector."""
    m = Layers(4)
    rows, bias = m.input(m.floats(125, 8).round()), np.full(37, 50, "float32")
    bias[-1] = 200
    product = m.op("Add", m.op("MatMul", rows, m.floats(8, 37).round()), bias)
    negative = m.op(
        "Neg", m.op("Abs", m.input(m.floats(4099) * np.linspace(0, 9, 4099, dtype="f") ** 9))
    )
    for real in (product, negative):
        m.outputs += [*m.op("DynamicQuantizeLinear", real, results=3), real]
    m.check(tmp_path)
    assert {"dense_range", "elementwise_range"} <= {*m.kinds}


def test_attention_and_lstm(tmp_path):
    m = Layers(1)
    x, mask = m.input(m.levels("uint8", 2, 4, 16)), m.input(np.int32([4, 2]))
    projection = seven_bits(m, "int8", 16, 48), m.floats(48), m.scales(0.01), m.scales(0.01, 48)
    m.outputs.append(m.op(MS + "QAttention<num_heads=2>", x, *projection, mask, np.uint8(120)))
    matrices = m.levels("uint8", 2, 6, 16), m.levels("uint8", 2, 4, 16)
    grids = (
        m.scales(0.005, 2, 16),
        np.full((2, 16), 120, "uint8"),
        m.scales(0.005, 2),
        np.uint8([99, 130]),
    )
    head = MS + 'DynamicQuantizeLSTM<hidden_size=4, direction="bidirectional">'
    operands = m.input(m.floats(2, 2, 6)), *matrices, m.floats(2, 32), *[None] * 4, *grids
    m.outputs += m.op(head, *operands, results=3)
    m.check(tmp_path, tolerance=1e-4)


def test_operators_on_fixed_grids(tmp_path):
    m = Layers(2)

    def grids(count):
        return [part for _ in range(count) for part in m.grid("uint8")]

    x, y = (m.input(m.levels("uint8", 1, 5, 5, 4)) for _ in range(2))
    rows, result = m.input(m.levels("uint8", 6, 8)), m.grid("uint8", 0.2)
    filters = seven_bits(m, "int8", 6, 4, 2, 2), m.scales(0.01, 6), np.zeros(6, "int8")
    matrix = seven_bits(m, "int8", 8, 6), *filters[1:]
    bias, flags = m.levels("int16", 6).astype("int32"), m.floats(5, 4) > 0
    m.outputs += [
        m.op(MS + "QLinearConv<channels_last=1>", x, *grids(1), *filters, *result, bias),
        m.op("QLinearMatMul", rows, *grids(1), *matrix, *result),
        m.op(MS + "QGemm", rows, *grids(1), *matrix, bias, *result),
        m.op(MS + "NhwcMaxPool<kernel_shape=[2,2]>", x),
        m.op(MS + "QLinearAveragePool<kernel_shape=[2,2], channels_last=1>", x, *grids(2)),
        m.op(MS + "QLinearWhere", flags, x, *grids(1), y, *grids(2)),
        m.op(
            MS + "QLinearSoftmax<axis=3, opset=11>", x, *grids(1), np.float32(1 / 256), np.uint8(0)
        ),
    ]
    m.check(tmp_path)


def test_embeddings(tmp_path):
    m = Layers(3)
    ids = m.input(np.int32([[3, 0, 9]]))
    tables = m.levels("uint8", 10, 16), m.levels("uint8", 4, 16), None
    scales, zeros = zip(*(m.grid("uint8") for _ in range(4)), strict=True)
    grids = *scales[:2], None, *scales[2:], *zeros[:2], None, *zeros[2:]
    operands = ids, None, *tables, *m.levels("uint8", 2, 16), None, *grids
    m.outputs.append(m.op(MS + "QEmbedLayerNormalization", *operands, results=2)[0])
    m.check(tmp_path)
