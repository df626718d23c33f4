"""Models that together hold each builtin operator, and each table of options."""

import numpy as np

from tests.frontend.tflite_files import RELU, RELU6, SAME, TANH, VALID


def arithmetic(m):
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


def movement(m):
    x, c = m.input((2, 4, 6, 8)), m.const
    bounds = c([1, 0, 0, -2]), c([1, 0, 0, 1]), c([1, 1, 1, -2])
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


def layers(m):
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


def hybrid_layers(m):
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


def local_response_normalization(m):
    fields = {"radius": 1, "bias": 1.5, "alpha": 0.3, "beta": 0.7}
    x = m.input((2, 3, 4, 5))
    m.op("LOCAL_RESPONSE_NORMALIZATION", [x], options="LocalResponseNormalization", **fields)


def common_operators(m):
    x, c = m.input((1, 4, 6, 2)), m.const
    for name in ("Add", "Sub", "Mul", "Div"):
        m.op(name.upper(), [x, m.weights(2)], options=name, fusedActivationFunction=RELU)
    m.op("LEAKY_RELU", [x], options="LeakyRelu", alpha=0.3)
    m.op("CONCATENATION", [x, x], options="Concatenation", axis=1)
    m.op("RESHAPE", [x], options="Reshape", newShape=[6, -1])
    m.op("SQUEEZE", [m.op("EXPAND_DIMS", [x, c(2)])], options="Squeeze", squeezeDims=[2])
    m.op("ARG_MIN", [x, c(1)], "int64", options="ArgMin", outputType=4)
    m.op("CAST", [x], "bool", options="Cast", outDataType=6)
    m.op("RANK", [x], "int32")
    m.op(
        "BROADCAST_ARGS",
        [m.op("SHAPE", [x], "int32", None, "Shape", outType=2), c([3, 1, 1, 1])],
        "int32",
    )
    m.op("ATAN2", [x, m.input((1, 4, 6, 2))])


def volumes(m):
    x, bias = m.input((1, 3, 4, 5, 2)), m.weights(3)
    fields = {"options": "Conv3D", "strideD": 1, "strideH": 2, "strideW": 3}
    m.op("CONV_3D", [x, m.weights(2, 3, 2, 2, 3), bias], **fields, dilationDFactor=2)
    operands = [m.const([1, 3, 7, 15, 3]), m.weights(2, 3, 2, 3, 2), x, bias]
    m.op("CONV_3D_TRANSPOSE", operands, **fields, fusedActivationFunction=RELU)


def indices(m, shape, low, high):
    """Computed at run time."""
    wrapped = m.op("FLOOR_MOD", [m.input(shape, "int32"), m.const(high - low)], "int32")
    return m.op("ADD", [wrapped, m.const(low)], "int32", options="Add")


def indexing(m):
    x, c, places = m.input((6, 3)), m.const, indices(m, (6, 2), 0, 2)
    m.op("SCATTER_ND", [places, x, c([3, 2, 3])])
    m.op("SCATTER_ND", [places, m.input((6,), "bool"), c([3, 2])], "bool")
    operands = [places, c([3, 4]), m.input((6,)), c(7, "float32")]
    m.op("SPARSE_TO_DENSE", operands, options="SparseToDense")
    m.op("SEGMENT_SUM", [x, c([0, 0, 1, 1, 1, 2])])
    ids = indices(m, (6,), -1, 3)
    for kind in ("SUM", "PROD", "MAX", "MIN"):
        y = m.op(f"UNSORTED_SEGMENT_{kind}", [x, ids, c(4)])
        m.op("TANH", [m.graph.outputs.pop(m.graph.outputs.index(y))])  # of the type's extremes too
    starts = indices(m, (2,), -2, 6)
    for shape in [(2, 2), (1, 3)]:
        m.op("DYNAMIC_UPDATE_SLICE", [x, m.weights(*shape), starts])
    m.op("MATRIX_DIAG", [x])
    m.op("GATHER_ND", [x, m.op("WHERE", [c(np.eye(6, 3), "bool")], "int64")])
    m.op("BUCKETIZE", [ids], "int32", options="Bucketize", boundaries=[-0.5, 1, 1, 2])
    m.op("HASHTABLE_LOOKUP", [ids, c([-7, -1, 1]), m.weights(3, 2)], ["float32", "uint8"])
    rows = indices(m, (4,), 0, 6)
    table = m.weights(6, 4, dtype="int8", grid=(m.rng.uniform(0.01, 0.02, 6), 0, 0))
    m.op("EMBEDDING_LOOKUP", [rows, table])
    operands = [rows, c([[0, 0], [0, 1], [0, 2], [2, 0]]), c([3, 3]), c([1, 2, 4, 3], "float32"), x]
    for combiner in range(3):
        m.op(
            "EMBEDDING_LOOKUP_SPARSE", operands, options="EmbeddingLookupSparse", combiner=combiner
        )


def bits(m):
    x, integers = m.input((3, 2)), m.input((5, 4), "int8")
    for source, dtype in [(x, "int32"), (x, "int16"), (x, "int64"), (integers, "uint32")]:
        m.op("BITCAST", [source], dtype)
    amounts = m.const(np.resize([0, 3, 7, 1, 9, -2], (5, 4)), "int8")
    m.op("RIGHT_SHIFT", [integers, amounts], "int8")
    m.op("STABLEHLO_SHIFT_LEFT", [integers, m.const(np.resize([0, 3, 9], (5, 4)), "int8")], "int8")
    for kind, width, weights in [(1, 1, []), (2, 3, [m.weights(4)]), (2, 6, [])]:
        operands = [m.weights(3, 4), m.input((4, width), "int32"), *weights]
        m.op("LSH_PROJECTION", operands, "int32", options="LSHProjection", type=kind)


def spectra(m):
    x = m.input((2, 3, 10))
    for lengths in ([1, 8], [4, 16]):
        z = m.op("RFFT2D", [x, m.const(lengths)], "complex64")
        flat = m.op("RESHAPE", [z, m.const([-1])], "complex64")
        square = m.op("MUL", [flat, flat], "complex64", options="Mul")
        del m.graph.outputs[-3:]
        for name in ("REAL", "IMAG", "COMPLEX_ABS", "CAST"):
            m.op(name, [square if name == "IMAG" else z])


def body(m, name):
    with m.callee() as number:
        operands = m.input(()), m.input(())
        m.op(name, operands) if name else m.graph.outputs.append(operands[1])
    return number


def stablehlo(m):
    x, y, c = m.input((5, 4, 3)), m.input((5, 4, 3)), m.const
    for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
        m.op(f"STABLEHLO_{name}", [x, y])
    m.op("STABLEHLO_AND", [m.input((9,), "int32"), m.input((9,), "int32")], "int32")
    value = c(0.25, "float32")
    m.op("DILATE", [x, c([1, 2, 3]), value])
    edges = {"edgePaddingLow": [1, -2, 0], "edgePaddingHigh": [0, 2, -1]}
    m.op("STABLEHLO_PAD", [x, value], options="StablehloPad", **edges, interiorPadding=[0, 2, 1])
    window = [c(field, "int64") for field in ([2, 1, 3], [1, 2, 1], [2, 1, 1])]
    m.op("REDUCE_WINDOW", [x, value, *window], options="ReduceWindow", reduceFunction=1)
    fields = {"windowDimensions": [1, 3, 2], "windowStrides": [2, 1, 1], "baseDilations": [1, 2, 1]}
    fields |= {"windowDilations": [1, 2, 1], "padding": [1, 0, 2, -1, 0, 1]}
    fields["bodySubgraphIndex"] = body(m, "MAXIMUM")
    m.op("STABLEHLO_REDUCE_WINDOW", [x, value], options="StablehloReduceWindow", **fields)
    starts = indices(m, (6, 2, 2), -1, 6)
    fields = {"offsetDims": [0, 2], "collapsedSliceDims": [0], "startIndexMap": [1, 0]}
    fields |= {"indexVectorDim": 1, "sliceSizes": [1, 2, 3]}
    y = m.op("STABLEHLO_GATHER", [x, starts], options="StablehloGather", **fields)
    m.graph.tensors[y].shape = [2, 6, 3, 2]
    fields = {"updateWindowDims": [0, 2], "insertedWindowDims": [0], "indexVectorDim": 1}
    fields |= {"options": "StablehloScatter", "scatterDimsToOperandDims": [1, 0]}
    operands = [x, indices(m, (6, 2, 2), 0, 6), m.input((2, 6, 3, 2))]
    for name in ("STABLEHLO_ADD", None):
        m.op("STABLEHLO_SCATTER", operands, **fields, updateComputationSubgraphIndex=body(m, name))


def matrix(m, *shape, hybrid=False):
    if hybrid:
        return m.weights(*shape, dtype="int8", grid=(m.rng.uniform(0.005, 0.01), 0))
    return m.weights(*shape)


def state(m, *shape, dtype="float32", grid=None):
    return m.tensor(shape, dtype, grid, isVariable=True)


def recurrent_layers(m, hybrid=False):
    def cell():
        weights = [matrix(m, 5, depth, hybrid=hybrid) for depth in (4, 5)]
        return [*weights, m.weights(5), state(m, 2, 5)]

    row, x, extra = m.input((2, 4)), m.input((2, 2, 4)), m.input((2, 2, 4))
    fields, operands = {"fusedActivationFunction": TANH}, cell()
    for _ in range(2):  # the second goes on from the first one's state
        m.op("RNN", [row, *operands], options="RNN", **fields)
    m.op("UNIDIRECTIONAL_SEQUENCE_RNN", [x, *cell()], options="SequenceRNN", **fields)
    fields["options"] = "BidirectionalSequenceRNN"
    m.op("BIDIRECTIONAL_SEQUENCE_RNN", [x, *cell(), *cell(), extra, -1, -1], count=2, **fields)
    operands = [x, *cell(), *cell(), extra, *(matrix(m, 5, 4, hybrid=hybrid) for _ in "fb")]
    others = {"count": 2} if hybrid else {"mergeOutputs": True, "timeMajor": True}
    m.op("BIDIRECTIONAL_SEQUENCE_RNN", operands, **fields, **others)
    operands = [matrix(m, 6, depth, hybrid=hybrid) for depth in (4, 3)]
    operands += [m.weights(3), state(m, 2, 18)]
    for _ in range(2):
        m.op("SVDF", [row, *operands], options="SVDF", rank=2, fusedActivationFunction=RELU)


def hybrid_recurrent_layers(m):
    recurrent_layers(m, hybrid=True)


def lstm_operands(m, *, extras, hybrid=False, diagonal=False):
    """The weights, the states and the norms. Without extras, it has no input gate either."""
    cells, width = 6, 5 if extras else 6

    def gates(*shape, hybrid=False):
        return [matrix(m, *shape, hybrid=hybrid) if gate or extras else -1 for gate in range(4)]

    weights = gates(cells, 4, hybrid=hybrid)
    weights += gates(cells) if diagonal else gates(cells, width, hybrid=hybrid)
    weights += [matrix(m, cells, hybrid=hybrid) if extras else -1 for _ in range(3)] + gates(cells)
    weights += [matrix(m, width, cells, hybrid=hybrid), m.weights(width)] if extras else [-1, -1]
    return weights, [state(m, 2, width), state(m, 2, cells)], gates(cells) if extras else []


def lstms(m, hybrid=False):
    row, x = m.input((2, 4)), m.input((2, 2, 4))
    fields = {"fusedActivationFunction": TANH, "cellClip": 0.4, "projClip": 0.6}
    weights, states, norms = lstm_operands(m, extras=True, hybrid=hybrid)
    m.op("LSTM", [row, *weights, *states, *norms], options="LSTM", **fields)
    name, options = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
    m.op(name, [x, *weights, *states, *norms], options=options, **fields, timeMajor=True)
    forward, backward = (lstm_operands(m, extras=True, hybrid=hybrid) for _ in "fb")
    operands = [x, *forward[0], *backward[0], *forward[1], *backward[1], *[-1] * 9]
    m.op(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        operands,
        options="BidirectionalSequenceLSTM",
        count=2,
        **fields,
    )


def hybrid_lstms(m):
    lstms(m, hybrid=True)


def rarer_lstms(m):
    x, fields = m.input((2, 2, 4)), {"fusedActivationFunction": TANH}
    weights, states, _ = lstm_operands(m, extras=False, diagonal=True)
    name, options = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
    m.op(name, [x, *weights, *states], options=options, **fields, diagonalRecurrentTensors=True)
    forward, backward = (lstm_operands(m, extras=False) for _ in "fb")
    operands = [x, *forward[0], *backward[0], *forward[1], *backward[1], m.input((2, 2, 4))]
    operands += [m.weights(6, 4) if gate % 4 else -1 for gate in range(8)]
    options = {"options": "BidirectionalSequenceLSTM", "mergeOutputs": True}
    m.op("BIDIRECTIONAL_SEQUENCE_LSTM", operands, **options, **fields)
    operands = [m.input((2, 4)), m.input((2, 3)), m.weights(12, 7), m.weights(12), m.input((2, 3))]
    m.op("LSTM", operands, options="LSTM", count=4, kernelType=1, **fields)


# With the kernels to compare with. The reference lacks some operators, and LRN's is wrong.
_BY_DEFAULT = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
MODELS = {
    **dict.fromkeys([arithmetic, movement, layers, hybrid_layers, common_operators], "BUILTIN_REF"),
    **dict.fromkeys([volumes, spectra, recurrent_layers, hybrid_recurrent_layers], "BUILTIN_REF"),
    **dict.fromkeys([lstms, hybrid_lstms, rarer_lstms], "BUILTIN_REF"),
    **dict.fromkeys([local_response_normalization, indexing, bits, stablehlo], _BY_DEFAULT),
}
