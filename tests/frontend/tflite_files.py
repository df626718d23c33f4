"""Writing small TFLite models with LiteRT's own schema, and running them in LiteRT."""

import flatbuffers
import numpy as np
import tvm
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tvm.contrib import graph_executor

import tvm_ext

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


class Writer:
    """Every operator's result is an output. A grid is (scale, zero point[, axis])."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()]
        )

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
        elif options:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            op.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self.graph.operators.append(op)
        self.graph.outputs.extend(outputs)
        return outputs[0]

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


def litert(path, resolver=OpResolverType.BUILTIN_REF):
    interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    return interpreter


def compiled(path, target=None, shapes=None):
    mod, params = tvm_ext.load(path, shapes=shapes)
    return graph_executor.GraphModule(
        tvm_ext.build(mod, target, params=params)["default"](tvm.cpu())
    )


def assert_matches_litert(path, *, runs=1, tolerance=1e-4, steps=0, reference=None, inputs=None):
    """Floats may differ by `tolerance` of the output's largest value, and integers by `steps`."""
    interpreter, executor, rng = reference or litert(path), compiled(path), np.random.default_rng(0)
    for _ in range(runs):
        interpreter.reset_all_variables()
        for number, info in enumerate(interpreter.get_input_details()):
            x = inputs[number] if inputs else random(rng, info["shape"], info["dtype"])
            interpreter.set_tensor(info["index"], x)
            if executor.get_input_index(info["name"]) >= 0:
                executor.set_input(info["name"], x)
        interpreter.invoke()
        executor.run()
        wrong = []
        for number, info in enumerate(interpreter.get_output_details()):
            want, got = interpreter.get_tensor(info["index"]), executor.get_output(number).numpy()
            assert (got.shape, got.dtype) == (want.shape, want.dtype), info["name"]
            allowed = tolerance * abs(want).max() if want.dtype.kind == "f" else steps
            if not (error := abs(got.astype("float64") - want).max()) <= allowed:
                wrong.append(f"{info['name']} is off by {error}")
        assert not wrong, wrong
