"""Writing small TFLite models with LiteRT's own schema, and running them in LiteRT."""

import contextlib

import flatbuffers
import numpy as np
import tvm
from ai_edge_litert import schema_py_generated as schema
from tvm.contrib import graph_executor

import tvm_ext
from tests.support import within
from tvm_ext.checking.comparison import difference, proves_nothing
from tvm_ext.checking.inputs import input_types
from tvm_ext.checking.peers import run_litert
from tvm_ext.checking.running import run_executor

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


class Writer:
    """Every operator's result is an output. A grid is (scale, zero point[, axis])."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()], signatureDefs=[]
        )
        self.subgraph()

    def subgraph(self):
        """Go on in a new subgraph, and return its number."""
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)
        return len(self.model.subgraphs) - 1

    @contextlib.contextmanager
    def callee(self):
        caller = self.graph
        yield self.subgraph()
        self.graph = caller

    def sign(self, key):
        """Give the present subgraph a signature. Its names sort against the tensors' order."""
        ports = [
            [schema.TensorMapT(f"p{99 - i}", i) for i in reversed(side)]
            for side in (self.graph.inputs, self.graph.outputs)
        ]
        number = self.model.subgraphs.index(self.graph)
        self.model.signatureDefs.append(schema.SignatureDefT(*ports, key, number))

    def tensor(self, shape, dtype="float32", grid=None, name=None, **fields):
        index = len(self.graph.tensors)
        kind = getattr(schema.TensorType, dtype.upper())
        tensor = schema.TensorT(list(shape), kind, name=name or f"t{index}", **fields)
        if grid:
            scale = np.atleast_1d(np.float32(grid[0]))
            tensor.quantization = schema.QuantizationParametersT(
                scale=scale, zeroPoint=[int(grid[1])] * len(scale), quantizedDimension=sum(grid[2:])
            )
        self.graph.tensors.append(tensor)
        return index

    def input(self, shape, dtype="float32", grid=None, **fields):
        self.graph.inputs.append(self.tensor(shape, dtype, grid, **fields))
        return self.graph.inputs[-1]

    def stored(self, raw, shape, dtype, grid=None, **fields):
        self.model.buffers.append(schema.BufferT(np.frombuffer(raw.tobytes(), "uint8")))
        return self.tensor(shape, dtype, grid, buffer=len(self.model.buffers) - 1, **fields)

    def const(self, value, dtype="int32", grid=None):
        array = np.asarray(value, dtype)
        return self.stored(array, array.shape, dtype, grid)

    def weights(self, *shape, dtype="float32", grid=None):
        return self.const(random(self.rng, shape, dtype).clip(-127), dtype, grid)

    def op(self, name, inputs, dtype="float32", grid=None, options=None, count=1, **fields):
        """`options` names the table that `fields` fill, or is a custom operator's bytes."""
        code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        custom = name if code == schema.BuiltinOperator.CUSTOM else None
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), custom, 1, code))
        dtypes = [dtype] * count if isinstance(dtype, str) else dtype
        first = len(self.graph.tensors)
        outputs = [
            self.tensor([], kind, grid, name=f"{name}:{first + i}") for i, kind in enumerate(dtypes)
        ]
        op = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, outputs)
        if custom:
            op.customOptions = list(options or b"")
        elif hasattr(schema.BuiltinOptions2, f"{options}Options"):
            op.builtinOptions2Type = getattr(schema.BuiltinOptions2, f"{options}Options")
            op.builtinOptions2 = getattr(schema, f"{options}OptionsT")(**fields)
        elif options:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            op.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self.graph.operators.append(op)
        self.graph.outputs.extend(outputs)
        return outputs[0] if outputs else None

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, folder):
        path = folder / "model.tflite"
        path.write_bytes(self.content())
        return path


def random(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return rng.uniform(-1, 1, shape).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize < 4 else (-999, 999)
    return rng.integers(low, high + 1, shape).astype(dtype)


def loaded_and_compiled(path, shapes=None):
    mod, params = tvm_ext.load(path, shapes=shapes)
    library = tvm_ext.build(mod, params=params)
    return mod, graph_executor.GraphModule(library["default"](tvm.cpu()))


def compiled(path):
    return loaded_and_compiled(path)[1]


def spanning_inputs(mod, rng):
    """Integers take their whole range, so that saturation and wrapping are reached."""
    return {name: random(rng, t.shape, t.dtype) for name, t in input_types(mod).items()}


def assert_matches_litert(
    path, *, runs=1, tolerance=1e-4, steps=0, reference=None, kernels="BUILTIN_REF", inputs=None
):
    """`reference` is a file for LiteRT to run in place of `path`."""
    (mod, executor), rng = loaded_and_compiled(path), np.random.default_rng(0)
    for _ in range(runs):
        values = spanning_inputs(mod, rng)
        if inputs:
            values = dict(zip(values, inputs, strict=True))
        expected = run_litert((reference or path).read_bytes(), values, kernels)
        assert not proves_nothing(expected)
        found = difference(expected, run_executor(executor, values), within(tolerance, steps))
        assert not found, found
