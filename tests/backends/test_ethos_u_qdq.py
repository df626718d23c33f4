"""The integer layers that a QDQ model becomes are those that the Ethos-U back end takes."""

import numpy as np
import pytest

import tvm_ext
from tests.backends.networks import needs_vela
from tests.quantized.onnx_layers import Layers
from tests.support import calls, run
from tvm_ext.checking.peers import run_onnx_runtime


@needs_vela
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_qdq_model_is_one_region(dtype, tmp_path):
    m = Layers()

    def on_grid(real, size=0.05):
        grid = m.grid(dtype, size)
        return m.op("DequantizeLinear", m.op("QuantizeLinear", real, *grid), *grid)

    x = m.data(dtype, 1, 8, 8, 8)
    y = m.op("Conv<pads=[1,1,1,1]>", x, m.weight("int8", 8, 8, 3, 3, axis=0), m.floats(8))
    y = on_grid(m.op("Add", on_grid(m.op("Relu", y)), x))
    y = on_grid(m.op("Conv<group=8>", y, m.weight("int8", 8, 1, 3, 3, axis=0)))
    y = on_grid(m.op("GlobalAveragePool", m.op("MaxPool<kernel_shape=[2,2]>", y)))
    m.quantized(m.op("Gemm<transB=1>", m.op("Flatten", y), m.weight("int8", 20, 8)), dtype)
    path = m.save(tmp_path)

    offloaded = tvm_ext.optimize(tvm_ext.load(path)[0], backends=["ethos-u"])

    assert [node.op for node in calls(offloaded)] == [None]
    (got,) = run(tvm_ext.build(offloaded), m.inputs)
    (want,) = run_onnx_runtime(path, m.inputs)
    assert len(np.unique(want)) > 8
    assert np.abs(got.astype("int32") - want).max() <= 1
