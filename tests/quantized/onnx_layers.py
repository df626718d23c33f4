"""ONNX models with one quantized layer for each output."""

import numpy as np
from onnx import TensorProto, helper

import tvm_ext
from tests.frontend.onnx_files import write
from tests.kernels.graphs import kinds, select
from tests.support import run
from tvm_ext.checking.peers import run_onnx_runtime
from tvm_ext.codegen import compile_library
from tvm_ext.support.target import resolve_target

INT4, UINT4 = map(helper.tensor_dtype_to_np_dtype, (TensorProto.INT4, TensorProto.UINT4))
_TYPES = {"float32": "float"}


class Layers:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.inputs, self.weights, self.lines, self.outputs = {}, {}, [], []

    def levels(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def floats(self, *shape):
        return self.rng.normal(size=shape).astype("float32")

    def scales(self, size, *shape):
        return (size * self.rng.uniform(0.5, 1.5, shape)).astype("float32")

    def input(self, array):
        self.inputs[name := f"x{len(self.inputs)}"] = array
        return name

    def name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or '""'
        self.weights[name := f"w{len(self.weights)}"] = operand
        return name

    def op(self, head, *operands, results=1):
        names = [f"t{len(self.lines)}_{number}" for number in range(results)]
        self.lines.append(f"{', '.join(names)} = {head}({', '.join(map(self.name, operands))})")
        return names[0] if results == 1 else names

    def grid(self, dtype, size=0.03):
        return self.scales(size), (self.rng.integers(90, 160) + np.iinfo(dtype).min).astype(dtype)

    def data(self, dtype, *shape):
        """A dequantized input."""
        return self.op(
            "DequantizeLinear", self.input(self.levels(dtype, *shape)), *self.grid(dtype)
        )

    def weight(self, dtype, *shape, axis=None):
        """Its values are about 1 / sqrt(depth). Unsigned ones have zero points."""
        count = () if axis is None else (shape[axis],)
        scale = self.scales(0.012 / np.sqrt(np.prod(shape) / shape[axis or 0]), *count)
        zero = self.rng.integers(110, 146, count) * (dtype == "uint8")
        head = f"DequantizeLinear<axis={axis or 0}>"
        return self.op(head, self.levels(dtype, *shape), scale, np.array(zero, dtype))

    def quantized(self, real, dtype, size=0.05):
        self.outputs.append(self.op("QuantizeLinear", real, *self.grid(dtype, size)))

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        types = {name: _TYPES.get(x.dtype.name, x.dtype.name) for name, x in self.inputs.items()}
        signature = ", ".join(f"{types[n]}{list(x.shape)} {n}" for n, x in self.inputs.items())
        body = "\n".join(self.lines)
        text = f"layers ({signature}) => ({', '.join(self.outputs)}) {{ {body} }}"
        return write(folder, text, **self.weights)

    def check(self, folder, target=None, expected=None, tolerance=1e-5):
        """Integers are within a step of ONNX Runtime's plain operators, and nearly all equal."""
        path = self.save(folder)
        expected = expected or run_onnx_runtime(path, self.inputs)
        selected = select(tvm_ext.load(path)[0], target)
        library = compile_library(selected, resolve_target(target))
        results = run(library, self.inputs)
        for name, want, got in zip(self.outputs, expected, results, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            assert len(np.unique(want)) > min(want.size // 4, 8), name
            gap = np.abs(got.astype("float64") - want)
            if want.dtype.kind == "f":
                assert gap.max() <= tolerance * np.abs(want).max(), name
            else:
                assert gap.max() <= 1 and gap.sum() <= 1 + gap.size / 100, name
        self.kinds = kinds(selected)
        self.library_bytes = sum(array.numpy().nbytes for array in library.get_params().values())
        self.file_bytes = path.stat().st_size
