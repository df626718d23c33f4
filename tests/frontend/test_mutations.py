"""Damaged files end in a result or a `tvm_ext.Error`: no crash, no hang, no flood of memory."""

import subprocess
import sys

import numpy as np
import pytest

import tvm_ext
from tests.frontend.onnx_files import floats, write
from tests.frontend.tflite_files import Writer
from tests.support import ROOT
from tvm_ext.frontend import limits


def onnx_file(folder):
    text = """g (float[1,4,6,6] x) => (y) {
        a = Conv<group=2, pads=[1, 1, 1, 1], strides=[1, 1], dilations=[1, 1]>(x, w)
        b = ConvTranspose<strides=[2, 2], output_padding=[1, 1]>(a, w)
        c = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(b)
        d = Resize<mode="cubic", antialias=1>(c, "", "", sizes)
        e = Pad<mode="reflect">(d, pads)
        f = SpaceToDepth<blocksize=2>(e)
        h, i = Split<axis=1, num_outputs=2>(f)
        j = Tile(h, sizes)
        k = ConstantOfShape(sizes)
        l = Concat<axis=3>(d, k)
        m, n = TopK<axis=-1>(l, two)
        o = Reshape(j, flat)
        p = LRN<size=3>(m)
        q = ReduceSum(p, two)
        y = Einsum<equation="ab,cdef->a">(o, q) }"""
    weights = {"sizes": [1, 2, 4, 4], "pads": [0, 0, 1, 1] * 2, "two": [2], "flat": [2, -1]}
    return write(folder, text, w=floats(4, 2, 3, 3), **weights)


def tflite_file(folder):
    m, grid, strides = Writer(), (0.1, 3), {"strideH": 1, "strideW": 1}
    x = m.op("QUANTIZE", [m.input((1, 6, 6, 2))], "int8", grid)
    weights = m.weights(4, 1, 1, 2, dtype="int8", grid=(np.full(4, 0.1), 0, 0))
    x = m.op("CONV_2D", [x, weights, m.const([0] * 4)], "int8", grid, "Conv2D", **strides)
    x = m.op(
        "AVERAGE_POOL_2D", [x], "int8", grid, "Pool2D", filterHeight=2, filterWidth=2, **strides
    )
    x = m.op("PAD", [x, m.const([[0, 1]] * 4)], "int8", grid)
    x = m.op("DEQUANTIZE", [m.op("CONCATENATION", [x, x], "int8", grid, "Concatenation")])
    x = m.op("RESIZE_NEAREST_NEIGHBOR", [x, m.const([8, 8])])
    x = m.op("SPACE_TO_DEPTH", [x], options="SpaceToDepth", blockSize=2)
    operands = [m.const([4, 4, 4, 1]), m.weights(1, 1, 1, 20), x]
    x = m.op("TRANSPOSE_CONV", operands, options="TransposeConv", **strides)
    m.op("RESHAPE", [m.op("MEAN", [x, m.const([1])], options="Reducer"), m.const([2, -1])])
    return m.save(folder)


def relay_file(folder):
    (path := folder / "model.rly").write_text(tvm_ext.load(tflite_file(folder))[0].astext(True))
    return path


@pytest.mark.parametrize(
    ("make", "count"), [(onnx_file, 250), (tflite_file, 250), (relay_file, 50)]
)
def test_mutations(make, count, tmp_path):
    tvm_ext.load(path := make(tmp_path))
    command = [sys.executable, "-m", "tests.frontend.mutations", path, str(count)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    last = result.stdout.splitlines()[-1]
    assert (result.returncode, result.stderr) == (0, ""), last
    assert 0 < int(last.removeprefix("loaded ")) < count


def test_a_path_too_long_is_refused_before_any_layer_is_converted(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DEPTH", 10)
    chain = " ".join(f"x{i + 1} = Relu(x{i})" for i in reversed(range(11)))
    path = write(tmp_path, f"g (float[4] y) => (x11) {{ x0 = Transpose<perm=[7]>(y) {chain} }}")
    with pytest.raises(tvm_ext.Error, match=r'"x10": the graph is over 10 operators deep'):
        tvm_ext.load(path)


def test_a_graph_too_deep_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DEPTH", 10)
    chain = " ".join(f"x{i + 1} = Softsign(x{i})" for i in range(4))  # three operators each
    with pytest.raises(tvm_ext.Error, match=r'"x4.*": the graph is over 10 operators deep'):
        tvm_ext.load(write(tmp_path, f"g (float[4] x0) => (x4) {{ {chain} }}"))
