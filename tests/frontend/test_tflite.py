"""The TFLite importer against LiteRT, on models that hold many operators each."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import tvm_ext
from tests.frontend.tflite_files import (
    RELU6,
    SAME,
    TANH,
    VALID,
    Writer,
    assert_matches_litert,
    compiled,
    loaded_and_compiled,
    spanning_inputs,
)
from tests.support import calls
from tvm_ext.checking.peers import run_litert
from tvm_ext.checking.running import run_executor


def test_arithmetic(tmp_path):
    m = Writer()
    x, y = m.input((2, 3, 4, 5)), m.input((4, 1))
    positive = m.op("EXP", [x])
    for name in ("ABS", "COS", "ELU", "FLOOR", "HARD_SWISH", "LOG_SOFTMAX", "RELU_0_TO_1", "SIGN"):
        m.op(name, [x])
    m.op("RSQRT", [positive])
    m.op("ROUND", [m.op("MUL", [m.op("CEIL", [positive]), m.const(0.5, "float32")])])
    for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "MINIMUM", "POW", "SQUARED_DIFFERENCE"):
        m.op(name, [positive, y])
    m.op("SELECT_V2", [m.op("LESS", [x, y], "bool"), x, y])
    m.op("GELU", [x], options="Gelu", approximate=True)
    m.op("SOFTMAX", [x], options="Softmax", beta=0.5)
    m.op("PRELU", [x, m.weights(4, 5)])
    m.op("L2_NORMALIZATION", [x], options="L2Norm")
    m.op("FAKE_QUANT", [x], options="FakeQuant", min=-0.5, max=0.8, numBits=8)
    for name in ("SUM", "REDUCE_MAX", "REDUCE_PROD"):
        m.op(name, [x, m.const([-1, 1, 1])], options="Reducer")
    m.op("CUMSUM", [x, m.const(2)], options="Cumsum", exclusive=True, reverse=True)
    best = m.op("ARG_MAX", [x, m.const(-1)], "int32", options="ArgMax", outputType=2)
    hot = [m.const(value, "float32") for value in (3, -1)]
    m.op("ONE_HOT", [best, m.const(5), *hot], options="OneHot", axis=1)
    m.op("TOPK_V2", [x, m.const(2)], ["float32", "int32"])
    assert_matches_litert(m.save(tmp_path))


def test_local_response_normalization(tmp_path):
    """Against LiteRT's default kernel: its reference kernel ends the window a channel early."""
    m, fields = Writer(), {"radius": 1, "bias": 1.5, "alpha": 0.3, "beta": 0.7}
    x = m.input((2, 3, 4, 5))
    m.op("LOCAL_RESPONSE_NORMALIZATION", [x], options="LocalResponseNormalization", **fields)
    path = m.save(tmp_path)
    assert_matches_litert(path, kernels="AUTO")


def test_movement(tmp_path):
    m = Writer()
    x, c = m.input((2, 4, 6, 8)), m.const
    bounds = c([1, 0, 0, -2]), c([2, 0, 0, 1]), c([1, 1, 1, -2])
    m.op("STRIDED_SLICE", [x, *bounds], options="StridedSlice", shrinkAxisMask=1, endMask=6)
    masks = {"beginMask": 1, "newAxisMask": 2, "ellipsisMask": 4}
    m.op("STRIDED_SLICE", [x, *bounds], options="StridedSlice", **masks)
    m.op("SLICE", [x, c([0, 1, 2, 3]), c([-1, 2, -1, 4])])
    m.op("SPLIT", [c(-1), x], options="Split", count=2, numSplits=2)
    m.op("SPLIT_V", [x, c([1, -1, 2]), c(2)], options="SplitV", count=3, numSplits=3)
    m.op("UNPACK", [x], options="Unpack", count=2, num=2)
    m.op("PACK", [x, x], options="Pack", valuesCount=2, axis=-2)
    pads = c([[0, 0], [1, 2], [2, 0], [0, 0]])
    m.op("PADV2", [x, pads, c(3, "float32")])
    for mode in (0, 1):
        m.op("MIRROR_PAD", [x, pads], options="MirrorPad", mode=mode)
    m.op("GATHER", [x, c([[3, 0], [1, 1]])], options="Gather", axis=2, batchDims=1)
    m.op("GATHER_ND", [x, c([[1, 3], [0, 2]])])
    m.op("REVERSE_V2", [x, c([2])])
    m.op("REVERSE_SEQUENCE", [x, c([3, 5])], options="ReverseSequence", seqDim=2)
    m.op("MATRIX_SET_DIAG", [x, m.weights(2, 4, 6)])
    m.op("TILE", [x, c([1, 2, 1, 3])])
    m.op("SPACE_TO_DEPTH", [x], options="SpaceToDepth", blockSize=2)
    m.op("DEPTH_TO_SPACE", [x], options="DepthToSpace", blockSize=2)
    batches = m.op("SPACE_TO_BATCH_ND", [x, c([2, 3]), c([[1, 1], [3, 0]])])
    m.op("BATCH_TO_SPACE_ND", [batches, c([2, 3]), c([[0, 1], [2, 0]])])
    for corners, centres in [(False, False), (True, False), (False, True)]:
        for name, size in [("NearestNeighbor", [7, 4]), ("NearestNeighbor", [8, 18])]:
            how = {"alignCorners": corners, "halfPixelCenters": centres}
            m.op("RESIZE_NEAREST_NEIGHBOR", [x, c(size)], options=f"Resize{name}", **how)
        m.op("RESIZE_BILINEAR", [x, c([1, 11])], options="ResizeBilinear", **how)
    assert_matches_litert(m.save(tmp_path))


def test_layers(tmp_path):
    m = Writer()
    x, bias = m.input((2, 5, 6, 4)), m.weights(8)
    strides = {"strideH": 2, "strideW": 3}
    for depth in (2, 1):  # in groups
        operands = [x, m.weights(8, 3, 3, depth), bias]
        m.op("CONV_2D", operands, options="Conv2D", fusedActivationFunction=RELU6, **strides)
    for size, padding in [((9, 18), SAME), ((12, 18), VALID)]:
        operands = [m.const([2, *size, 8]), m.weights(8, 3, 3, 4), x, bias]
        m.op("TRANSPOSE_CONV", operands, options="TransposeConv", padding=padding, **strides)
    m.op("L2_POOL_2D", [x], options="Pool2D", filterHeight=2, filterWidth=3, **strides)
    m.op("BATCH_MATMUL", [x, m.weights(5, 3, 6)], options="BatchMatMul", adjX=True, adjY=True)
    assert_matches_litert(m.save(tmp_path))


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


def test_hybrid_layers_quantize_their_input_as_litert_does(tmp_path):
    m = Writer()
    x, bias, strides = m.input((2, 4, 4, 8)), m.weights(8), {"strideH": 1, "strideW": 1}
    scales = m.rng.uniform(0.005, 0.02, 8)
    for grid in [(0.01, 0), (scales, 0, 0)]:
        weights = m.weights(8, 3, 3, 8, dtype="int8", grid=grid)
        m.op("CONV_2D", [x, weights, bias], options="Conv2D", **strides)
    weights = m.weights(1, 3, 3, 8, dtype="int8", grid=(scales, 0, 3))
    m.op("DEPTHWISE_CONV_2D", [x, weights, bias], options="DepthwiseConv2D", **strides)
    for asymmetric in (False, True):
        operands = [x, m.weights(8, 16, dtype="int8", grid=(0.01, 0)), bias]
        m.op(
            "FULLY_CONNECTED",
            operands,
            options="FullyConnected",
            asymmetricQuantizeInputs=asymmetric,
        )
    signed = m.rng.integers(-127, 128, (8, 16), "int8")  # older files call these bytes uint8
    operands = [x, m.const(signed.view("uint8"), "uint8", (0.01, 0)), bias]
    m.op("FULLY_CONNECTED", operands, options="FullyConnected")
    assert_matches_litert(m.save(tmp_path))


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


def test_moves_copy_the_bytes_whatever_the_scales(tmp_path):
    m, other = Writer(), ("int8", (0.1, 5))
    x = m.input((4, 6), "int8", (0.05, 0))
    m.op("TRANSPOSE", [x, m.const([1, 0])], *other)
    m.op("GATHER", [x, m.const([3, 0])], *other, "Gather")
    m.op("SLICE", [x, m.const([1, 1]), m.const([2, 4])], *other)
    m.op("MAXIMUM", [x, m.weights(6, dtype="int8", grid=(0.3, 9))], *other)
    assert_matches_litert(m.save(tmp_path))


@pytest.mark.parametrize("extras", [False, True], ids=["no input gate", "everything"])
def test_lstm(extras, tmp_path):
    m, cells, width = Writer(), 6, 5 if extras else 6

    def gates(*shape):
        return [m.weights(*shape) if gate or extras else -1 for gate in range(4)]

    operands = [m.input((2, 2, 4)), *gates(cells, 4), *gates(cells, width)]
    operands += [m.weights(cells) if extras else -1 for _ in range(3)] + gates(cells)
    operands += [m.weights(width, cells), m.weights(width)] if extras else [-1, -1]
    operands += [m.tensor((2, size), isVariable=True) for size in (width, cells)]
    operands += gates(cells) if extras else []
    options = {"fusedActivationFunction": TANH, "cellClip": 0.4, "timeMajor": extras}
    m.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, options="UnidirectionalSequenceLSTM", **options)
    assert_matches_litert(m.save(tmp_path))


@pytest.mark.parametrize("background", [0, 1])
def test_detection_post_processing(background, tmp_path):
    m = Writer()
    anchors = m.const(m.rng.uniform(0.3, 0.7, (30, 4)), "float32")
    options = {"max_detections": 12, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"nms_score_threshold": 0.625, "nms_iou_threshold": 0.25}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    operands = [m.input((1, 30, 4)), m.input((1, 30, 3 + background)), anchors]
    m.op("TFLite_Detection_PostProcess", operands, options=flexbuffers.Dumps(options), count=4)
    mod, executor = loaded_and_compiled(path := m.save(tmp_path))
    for _ in range(5):
        inputs = spanning_inputs(mod, m.rng)
        run_executor(executor, inputs)
        *fields, (count,) = run_litert(path.read_bytes(), inputs)
        assert executor.get_output(3).numpy() == count > 0
        for number, field in enumerate(fields):
            field[:, int(count) :] = 0  # LiteRT leaves these unset
            np.testing.assert_allclose(executor.get_output(number).numpy(), field, atol=1e-5)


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
