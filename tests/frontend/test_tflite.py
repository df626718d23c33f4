"""The TFLite importer against LiteRT, on models that hold many operators each."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tvm_ext
from tests.frontend.tflite_files import (
    Writer,
    assert_matches_litert,
    compiled,
)
from tests.frontend.tflite_models import MODELS
from tests.support import calls
from tvm_ext.checking.peers import run_litert


@pytest.mark.parametrize("write", MODELS, ids=lambda write: write.__name__)
def test_operators(write, tmp_path):
    write(m := Writer())
    assert_matches_litert(m.save(tmp_path), kernels=MODELS[write])


def test_mediapipe_transposed_convolution(tmp_path):
    m = Writer()
    x, weights, bias = m.input((1, 4, 6, 3)), m.weights(2, 2, 2, 3), m.weights(2)
    m.op("Convolution2DTransposeBias", [x, weights, bias], options=struct.pack("<3i", 1, 2, 2))
    values = m.rng.random((1, 4, 6, 3), "float32")
    executor = compiled(m.save(tmp_path))
    executor.run(t0=values)
    w, b = (m.model.buffers[i].data.view("float32") for i in (1, 2))
    expected = (
        np.einsum("nhwc,oijc->nhiwjo", values, w.reshape(2, 2, 2, 3)).reshape(1, 8, 12, 2) + b
    )
    np.testing.assert_allclose(executor.get_output(0).numpy(), expected, atol=1e-5)


def test_sizes_and_grids_are_computed_in_float32(tmp_path):
    m = Writer()
    x, one = m.input((999,)), m.input((1,))
    for bounds in [(0, 0.3, 0.1), (1, -0.2, -0.4), (0.1, 99, 0.07)]:
        m.op("MUL", [m.op("RANGE", [m.const(value, "float32") for value in bounds]), one])
    for low, high, bits in [(-1, 1, 8), (-10, 10, 8), (-2.5, 252.5, 8), (0.2, 0.9, 3)]:
        m.op("FAKE_QUANT", [x], options="FakeQuant", min=low, max=high, numBits=bits)
    assert_matches_litert(m.save(tmp_path), tolerance=0, runs=5)


def test_a_slice_of_a_length_counts_from_its_resolved_start(tmp_path):
    m = Writer()
    x = m.input((8, 5))
    for begin, length, stride, mask in [(2, 3, 1, 0), (-3, 3, 2, 0), (2, 3, 1, 1), (-2, -4, -1, 0)]:
        bounds = m.const([begin, -2]), m.const([length, 2]), m.const([stride, 1])
        m.op("STRIDED_SLICE", [x, *bounds], options="StridedSlice", offset=True, beginMask=mask)
    assert_matches_litert(m.save(tmp_path))

    m.op("STRIDED_SLICE", [x, *map(m.const, ([6], [3], [1]))], options="StridedSlice", offset=True)
    with pytest.raises(tvm_ext.Error, match="its end lies outside an axis of 8"):
        tvm_ext.load(m.save(tmp_path))


def test_the_data_may_say_where_a_slice_starts(tmp_path):
    m = Writer()
    x, begin, ones = m.input((8, 5)), m.input((2,), "int32"), m.const([1, 1])
    m.op("SLICE", [x, begin, m.const([3, 2])])
    fields = {"options": "StridedSlice"}
    m.op("STRIDED_SLICE", [x, begin, m.const([4, 2]), m.const([2, 1])], **fields, offset=True)
    m.op(
        "STRIDED_SLICE", [x, begin, begin, ones], **fields, beginMask=1, endMask=1, shrinkAxisMask=2
    )
    m.op("POW", [begin, m.const([13, 19])], "int32")
    inputs = [m.rng.random((8, 5), "float32"), np.int32([4, 3])]
    assert_matches_litert(m.save(tmp_path), inputs=inputs, tolerance=0)


def test_moves_copy_the_bytes_whatever_the_scales(tmp_path):
    m, other = Writer(), ("int8", (0.1, 5))
    x = m.input((4, 6), "int8", (0.05, 0))
    m.op("TRANSPOSE", [x, m.const([1, 0])], *other)
    m.op("GATHER", [x, m.const([3, 0])], *other, "Gather")
    m.op("SLICE", [x, m.const([1, 1]), m.const([2, 4])], *other)
    m.op("NEG", [x], *other)
    m.op("BITWISE_XOR", [x, m.weights(6, dtype="int8", grid=(0.3, 9))], *other)
    m.op("MAXIMUM", [x, m.weights(6, dtype="int8", grid=(0.3, 9))], *other)
    assert_matches_litert(m.save(tmp_path))


def test_block_sparse_half_precision_weights(tmp_path):
    m, values = Writer(), np.arange(1, 13, dtype="float16")

    def vector(*entries):
        return schema.Uint8VectorT(list(entries))

    kind = schema.SparseIndexVector.Uint8Vector
    compressed = schema.DimensionMetadataT(1, 0, kind, vector(0, 2, 3), kind, vector(0, 2, 1))
    dense = schema.DimensionMetadataT(0, 2)
    sparsity = schema.SparsityParametersT([0, 1, 2, 3], [0, 1], [dense, compressed, dense, dense])
    stored = m.stored(values, (4, 6), "float16", sparsity=sparsity)
    weights = m.op("DEQUANTIZE", [m.op("DENSIFY", [stored], "float16")])
    m.op("ADD", [m.input((4, 6)), weights], options="Add")
    assert_matches_litert(m.save(tmp_path))


def test_four_bit_weights(tmp_path):
    m = Writer()
    weights = m.stored(m.rng.integers(0, 256, 32).astype("uint8"), (8, 8), "int4", (0.1, 0))
    x = m.input((3, 8), "int8", (0.1, 4))
    m.op("FULLY_CONNECTED", [x, weights, -1], "int8", (0.3, 1), "FullyConnected")
    assert_matches_litert(m.save(tmp_path))


def test_buffers_after_the_flatbuffer(tmp_path):
    m = Writer()
    m.op("ADD", [m.input((2, 8)), m.weights(8)], options="Add")
    raw = m.model.buffers[1].data.tobytes()
    m.model.buffers[1] = schema.BufferT(offset=4096, size=len(raw))
    (path := tmp_path / "large.tflite").write_bytes(m.content().ljust(4096, b"\0") + raw)
    assert_matches_litert(path)

    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(tvm_ext.Error, match="cut short"):
        tvm_ext.load(path)


def test_a_file_that_litert_runs_is_not_called_damaged(tmp_path):
    m = Writer()
    m.op("ADD", [m.input((3,)), m.stored(np.float32([1, 2, 3, 0]), (3,), "float32")], options="Add")
    assert_matches_litert(m.save(tmp_path))

    m = Writer()
    m.op("DEQUANTIZE", [m.input((3,), "int8", (-0.5, 0))])
    assert run_litert(m.content(), {"x": np.int8([2, 4, 6])})[0].tolist() == [-1, -2, -3]
    with pytest.raises(tvm_ext.Error, match=r"impossible scale.*this form of the model is not"):
        tvm_ext.load(m.save(tmp_path))


def test_a_free_batch_follows_the_given_shape(tmp_path):
    m = Writer()
    x = m.input((1, 2, 3), name="serving_default_x:0", shapeSignature=[-1, 2, 3])
    bounds = m.const([0]), m.const([1]), m.const([1])
    shape = m.op("SHAPE", [x], "int32", options="Shape")
    batch = m.op("STRIDED_SLICE", [shape, *bounds], "int32", None, "StridedSlice", shrinkAxisMask=1)
    flat = m.op("PACK", [batch, m.const(6)], "int32", options="Pack", valuesCount=2)
    m.graph.outputs = [m.op("RESHAPE", [x, flat])]

    for shapes, rows in [(None, 1), ({"serving_default_x:0": (5, 2, 3)}, 5)]:
        mod, _ = tvm_ext.load(m.save(tmp_path), shapes=shapes)
        assert [(node.op, node.tensor.shape) for node in calls(mod)] == [("reshape", (rows, 6))]


def test_a_placeholder_image_size_is_not_taken_silently(tmp_path):
    m = Writer()
    m.op("RELU", [m.input((1, 1, 1, 3), name="image", shapeSignature=[-1, -1, -1, 3])])
    with pytest.raises(tvm_ext.Error, match=r"free dimensions \(\?, \?, \?, 3\).*--shape image="):
        tvm_ext.load(m.save(tmp_path), up_to={})


def test_prelu_keeps_its_small_alpha_and_its_name(tmp_path):
    m = Writer()
    m.op("PRELU", [m.input((1, 9, 9, 4)), m.weights(1, 1, 4)])
    (call,) = calls(tvm_ext.load(m.save(tmp_path))[0])
    assert (call.op, call.inputs[1].tensor.shape, call.layer) == ("nn.prelu", (4,), "PRELU:2")


def test_one_error_lists_all_unsupported_operators(tmp_path):
    m = Writer()
    x = m.input((4,))
    for name in ("FlexErf", "RELU", "UNIQUE", "MyLayer", "UNIQUE"):
        x = m.op(name, [x])
    with pytest.raises(tvm_ext.Error, match=r": FlexErf \(custom\), MyLayer \(custom\), UNIQUE\. "):
        tvm_ext.load(m.save(tmp_path))
