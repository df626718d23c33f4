"""Seeded random TFLite models of the operators that Vela knows, and of a few that it does not."""

import contextlib
import copy

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.frontend.tflite_files import RELU, RELU6, SAME, VALID, Writer, random, schema

STEP = {"int8": 2.0**-4, "uint8": 2.0**-4, "int16": 2.0**-12}


class Network(Writer):
    """Each layer maps an NHWC tensor to another. LiteRT works out the shapes."""

    def __init__(self, seed, dtype):
        super().__init__(seed)
        self.dtype = dtype
        self.last = self.input((1, 8, 8, 4), dtype, self.grid())
        self.earlier = [self.last]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def zero(self, offset):
        return {"int8": offset, "uint8": offset + 128, "int16": 0}[self.dtype]

    def grid(self):
        return STEP[self.dtype] * self.rng.uniform(0.7, 1.4), self.zero(self.rng.integers(-9, 9))

    def unit_grid(self, span, offset):
        return span / (32768 * span if self.dtype == "int16" else 256), self.zero(offset)

    def grid_of(self, x):
        found = self.graph.tensors[x].quantization
        return found.scale[0], found.zeroPoint[0]

    def shape(self, x):
        return list(self.graph.tensors[x].shape)

    def emit(self, name, inputs, grid=None, options=None, dtype=None, **fields):
        result = self.op(name, inputs, dtype or self.dtype, grid, options, **fields)
        op = self.graph.operators[-1]
        for index, shape in zip(op.outputs, self.result_shapes(op), strict=True):
            self.graph.tensors[index].shape = shape
        return result

    def result_shapes(self, op):
        """From a run of the operator alone."""
        alone, count = Writer(), len(op.inputs)
        for index in (*op.inputs, *op.outputs):
            tensor = copy.copy(self.graph.tensors[index])
            alone.model.buffers.append(self.model.buffers[tensor.buffer])
            if not tensor.buffer and index in op.inputs:
                alone.graph.inputs.append(len(alone.graph.tensors))
            tensor.buffer = len(alone.model.buffers) - 1
            alone.graph.tensors.append(tensor)
        alone.model.operatorCodes.append(self.model.operatorCodes[op.opcodeIndex])
        alone.graph.outputs = list(range(count, len(alone.graph.tensors)))
        alone.graph.operators.append(op := copy.copy(op))
        op.opcodeIndex, op.inputs, op.outputs = 0, list(range(count)), alone.graph.outputs
        interpreter = Interpreter(
            model_content=alone.content(), experimental_op_resolver_type=OpResolverType.BUILTIN_REF
        )
        interpreter.allocate_tensors()
        for detail in interpreter.get_input_details():
            interpreter.tensor(detail["index"])().fill(detail["quantization"][1] + 9)
        interpreter.invoke()
        return [detail["shape"].tolist() for detail in interpreter.get_output_details()]

    def rescaling(self, name, *inputs, options=None, **fields):
        return self.emit(name, list(inputs), self.grid(), options, **fields)

    def moving(self, name, x, *constants, options=None, **fields):
        inputs = [x, *map(self.const, constants)]
        return self.emit(name, inputs, self.grid_of(x), options, **fields)

    def like(self, x):
        """An earlier tensor of this shape, or else a constant."""
        same = [y for y in self.earlier if self.shape(y) == self.shape(x) and y != x]
        return self.pick(*same) if same else self.values(self.shape(x)[-1:], self.grid())

    def values(self, shape, grid):
        return self.const(random(self.rng, shape, self.dtype), self.dtype, grid)

    def product(self, x, *shape, axis=0):
        """Weights and a bias, scaled so that the result keeps the input's range."""
        channels, step = shape[axis], 0.012 / (np.prod(shape) / shape[axis]) ** 0.5
        if self.dtype == "uint8":
            weight = self.weights(*shape, dtype="uint8", grid=(step, 128))
        else:
            step = step * self.rng.uniform(0.8, 1.2, channels if len(shape) == 4 else 1)
            weight = self.weights(*shape, dtype="int8", grid=(step, 0, axis))
        wide = "int64" if self.dtype == "int16" else "int32"
        grid = np.float32(step) * self.grid_of(x)[0], 0
        return weight, self.const(self.rng.integers(-999, 999, channels), wide, grid)

    def add(self, name):
        """Append a layer, unless LiteRT has none for this type and shape."""
        graph, x = self.graph, self.last
        counts = len(graph.operators), len(graph.outputs), len(graph.tensors)
        with contextlib.suppress(RuntimeError):
            result = LAYERS[name](self, x)
            if len(shape := self.shape(result)) == 4 and 0 < np.prod(shape) <= 4096:
                self.earlier.append(result)
                self.last = result
                return True
        del graph.operators[counts[0] :], graph.outputs[counts[1] :], graph.tensors[counts[2] :]
        return False

    def finished(self):
        read = {x for op in self.graph.operators for x in op.inputs}
        self.graph.outputs = [x for x in self.graph.outputs if x not in read]
        return self


def chain(seed, dtype, names):
    """Each layer reads the one before."""
    network = Network(seed, dtype)
    for name in names:
        network.add(name)
    return network.finished()


def side_by_side(seed, dtype, names):
    """Each layer reads the result of one convolution."""
    network = Network(seed, dtype)
    network.add("CONV_2D")
    for name in names:
        network.last = network.earlier[1]
        network.add(name)
    return network.finished()


def random_network(seed, dtype, layers=10):
    network = Network(seed, dtype)
    while len(network.earlier) <= layers:
        if network.rng.random() < 0.15:
            network.last = network.pick(*network.earlier)
        network.add(network.pick(*LAYERS, *["CONV_2D"] * 8))
    return network.finished()


def rare_operators():
    """The rest of Vela's list for the U85. LiteRT lacks some of them for int8."""
    m = Network(0, "int8")
    x = m.last
    shape, grid = m.shape(x), m.grid_of(x)

    def declared(name, inputs, dtype="int8", options=None, shape=shape, **fields):
        result = m.op(name, inputs, dtype, grid if dtype == "int8" else None, options, **fields)
        m.graph.tensors[result].shape = shape
        return result

    less, other, more = (
        declared(name, [x, m.values(shape, grid)], "bool")
        for name in ("LESS", "NOT_EQUAL", "GREATER_EQUAL")
    )
    mask = declared("LOGICAL_OR", [declared("LOGICAL_AND", [less, other], "bool"), more], "bool")
    for name in ("REDUCE_ALL", "REDUCE_ANY"):
        declared(name, [mask, m.const([3])], "bool", "Reducer", shape[:3])
    quotient = declared("DIV", [declared("NEG", [x]), m.const([50], "int8", grid)], options="Div")
    declared("CAST", [declared("SCATTER_ND", [m.const([[0]]), quotient, m.const(shape)])], "int32")
    return m.finished()


def _window(m):
    stride, activation = m.pick(1, 1, 1, 2), m.pick(0, RELU, RELU6)
    return {"strideW": stride, "strideH": stride, "fusedActivationFunction": activation}


def _convolution(m, x):
    size = m.pick(1, 3)
    operands = m.product(x, m.pick(4, 6, 8), size, size, m.shape(x)[3])
    return m.rescaling("CONV_2D", x, *operands, options="Conv2D", padding=SAME, **_window(m))


def _depthwise(m, x):
    operands = m.product(x, 1, 3, 3, m.shape(x)[3], axis=3)
    fields = {"depthMultiplier": 1, **_window(m)}
    return m.rescaling("DEPTHWISE_CONV_2D", x, *operands, options="DepthwiseConv2D", **fields)


def _transposed(m, x):
    _, height, width, depth = m.shape(x)
    weight, bias = m.product(x, 4, 3, 3, depth)
    inputs = m.const([1, 2 * height, 2 * width, 4]), weight, x, bias
    return m.rescaling("TRANSPOSE_CONV", *inputs, options="TransposeConv", strideW=2, strideH=2)


def _dense(m, x):
    operands = m.product(x, 8, m.shape(x)[3])
    return m.rescaling("FULLY_CONNECTED", x, *operands, options="FullyConnected", keepNumDims=True)


def _pool(name):
    fields = {"filterWidth": 2, "filterHeight": 2, "strideW": 1, "strideH": 1}
    return lambda m, x: m.moving(name, x, options="Pool2D", padding=m.pick(SAME, VALID), **fields)


def _unary(name, options=None, **fields):
    return lambda m, x: m.rescaling(name, x, options=options, **fields)


def _binary(name, options, **fields):
    return lambda m, x: m.rescaling(name, x, m.like(x), options=options, **fields)


def _extreme(name):
    return lambda m, x: m.emit(name, [x, m.values(m.shape(x), m.grid_of(x))], m.grid_of(x))


def _bounded(name, span, offset, options=None, **fields):
    return lambda m, x: m.emit(name, [x], m.unit_grid(span, offset), options, **fields)


def _positive(name):
    def layer(m, x):
        one = m.grid_of(x)[1] + round(1 / STEP[m.dtype])
        floor = m.const([min(one, np.iinfo(m.dtype).max)], m.dtype, m.grid_of(x))
        return m.rescaling(name, m.emit("MAXIMUM", [x, floor], m.grid_of(x)))

    return layer


def _through_floats(name):
    def layer(m, x):
        real = m.emit("DEQUANTIZE", [x], dtype="float32")
        return m.rescaling("QUANTIZE", m.emit(name, [real], dtype="float32"))

    return layer


def _reduction(name):
    return lambda m, x: m.moving(name, x, m.pick([1, 2], [1], [3]), options="Reducer", keepDims=1)


def _resize(name, options):
    return lambda m, x: m.moving(name, x, [2 * n for n in m.shape(x)[1:3]], options=options)


def _joined(m, pieces, axis):
    return m.emit("CONCATENATION", pieces, m.grid_of(pieces[0]), "Concatenation", axis=axis)


def _split(m, x):
    first = m.emit("SPLIT", [m.const(3), x], m.grid_of(x), "Split", count=2, numSplits=2)
    return _joined(m, [first + 1, first], m.pick(1, 3))


def _uneven_split(m, x):
    if (height := m.shape(x)[1]) < 2:
        return x
    return 1 + m.moving("SPLIT_V", x, [1, height - 1], 1, options="SplitV", count=2, numSplits=2)


def _unpack_and_pack(m, x):
    plane = m.moving("UNPACK", x, options="Unpack", num=1, axis=0)
    return m.emit("PACK", [plane], m.grid_of(x), "Pack", valuesCount=1, axis=0)


def _squeeze_and_expand(m, x):
    return m.moving("EXPAND_DIMS", m.moving("SQUEEZE", x, options="Squeeze", squeezeDims=[0]), 0)


def _padding_with_a_value(m, x):
    inputs = [x, m.const([[0, 0], [1, 0], [0, 1], [0, 0]]), m.values([], m.grid_of(x))]
    return m.emit("PADV2", inputs, m.grid_of(x))


def _arg_max(m, x):
    kind = schema.TensorType.INT32
    m.emit("ARG_MAX", [x, m.const(3)], None, "ArgMax", "int32", outputType=kind)
    return m.moving("RELU6", x)


def _selection(m, x):
    other = m.values(m.shape(x), m.grid_of(x))
    mask = m.emit(m.pick("GREATER", "LESS_EQUAL", "EQUAL"), [x, other], dtype="bool")
    mask = m.emit("LOGICAL_NOT", [mask], dtype="bool")
    return m.emit(m.pick("SELECT", "SELECT_V2"), [mask, x, other], m.grid_of(x))


def _slice(m, x):
    return m.moving("SLICE", x, [0, 0, m.shape(x)[2] // 3, 0], [1, -1, -1, -1])


_AROUND = [[0, 0], [1, 1], [1, 1], [0, 0]]
LAYERS = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": lambda m, x: m.rescaling("BATCH_MATMUL", x, x, options="BatchMatMul", adjY=1),
    **{name: _pool(name) for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D")},
    **{name: _unary(name) for name in ("ABS", "EXP", "HARD_SWISH", "QUANTIZE", "ELU")},
    **{name: _unary(name) for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")},
    "GELU": _unary("GELU", "Gelu"),
    "LEAKY_RELU": _unary("LEAKY_RELU", "LeakyRelu", alpha=0.1),
    "PRELU": lambda m, x: m.rescaling(
        "PRELU", x, m.values([1, 1, m.shape(x)[3]], (STEP[m.dtype] / 16, m.zero(0)))
    ),
    "LOGISTIC": _bounded("LOGISTIC", 1, -128),
    "TANH": _bounded("TANH", 2, 0),
    "SOFTMAX": _bounded("SOFTMAX", 1, -128, "Softmax", beta=1.0),
    **{name: _positive(name) for name in ("LOG", "RSQRT")},
    "ADD": _binary("ADD", "Add", potScaleInt16=False),
    "SUB": _binary("SUB", "Sub", potScaleInt16=False),
    "MUL": _binary("MUL", "Mul"),
    "SQUARED_DIFFERENCE": _binary("SQUARED_DIFFERENCE", None),
    **{name: _extreme(name) for name in ("MAXIMUM", "MINIMUM")},
    **{name: _reduction(name) for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")},
    "RESIZE_BILINEAR": _resize("RESIZE_BILINEAR", "ResizeBilinear"),
    "RESIZE_NEAREST_NEIGHBOR": _resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    "CONCATENATION": lambda m, x: _joined(m, [x, x], m.pick(1, 2, 3)),
    "SPLIT": _split,
    "SPLIT_V": _uneven_split,
    "SLICE": _slice,
    "STRIDED_SLICE": lambda m, x: m.moving(
        "STRIDED_SLICE", x, [0] * 4, m.shape(x), [1, m.pick(1, 2), 1, 1], options="StridedSlice"
    ),
    "TRANSPOSE": lambda m, x: m.moving("TRANSPOSE", x, m.pick([0, 2, 1, 3], [0, 3, 1, 2])),
    "RESHAPE": lambda m, x: m.moving("RESHAPE", x, [m.shape(x)[i] for i in (0, 2, 1, 3)]),
    "PACK": _unpack_and_pack,
    "SQUEEZE": _squeeze_and_expand,
    "PAD": lambda m, x: m.moving("PAD", x, _AROUND),
    "PADV2": _padding_with_a_value,
    "MIRROR_PAD": lambda m, x: m.moving("MIRROR_PAD", x, _AROUND, options="MirrorPad", mode=1),
    "REVERSE_V2": lambda m, x: m.moving("REVERSE_V2", x, [m.pick(1, 2, 3)]),
    "TILE": lambda m, x: m.moving("TILE", x, [1, 2, 1, 1]),
    "GATHER": lambda m, x: m.moving("GATHER", x, [0, 0], options="Gather", axis=1),
    "ARG_MAX": _arg_max,
    "SELECT": _selection,
    "SIN of floats": _through_floats("SIN"),
    "SPACE_TO_DEPTH": lambda m, x: m.moving(
        "SPACE_TO_DEPTH", x, options="SpaceToDepth", blockSize=2
    ),
}
