"""Reading a TFLite flatbuffer into plain data."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite

from tvm_ext.frontend import limits
from tvm_ext.ir.builder import supported
from tvm_ext.support.errors import Error, Unsupported


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_OPERATORS, _OPTIONS = _names(tflite.BuiltinOperator), _names(tflite.BuiltinOptions)
_DTYPES = {code: name.lower() for code, name in _names(tflite.TensorType).items()}


@dataclass(frozen=True, eq=False)
class Quantization:
    scale: np.ndarray  # float32: a scalar, or one an entry of `axis`
    zero_point: np.ndarray  # int32, likewise
    axis: int

    def same_as(self, other: "Quantization") -> bool:
        equal_scales = np.array_equal(self.scale, other.scale)
        return equal_scales and np.array_equal(self.zero_point, other.zero_point)


@dataclass(frozen=True, eq=False)
class Slot:
    """What the file says of a tensor."""

    index: int
    name: str
    shape: tuple[int, ...]
    signature: tuple[int, ...]  # the shape with -1 for free dimensions, if the file has that
    dtype: str
    quantization: Quantization | None
    data: np.ndarray | None
    is_state: bool
    table: tflite.Tensor

    @property
    def scale(self) -> np.ndarray:
        return self._quantization.scale

    @property
    def zero_point(self) -> np.ndarray:
        return self._quantization.zero_point

    @property
    def _quantization(self) -> Quantization:
        if self.quantization is None:
            raise Error(f'the {self.dtype} tensor "{self.name}" has no scale')
        return self.quantization


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot, ...]
    intermediates: tuple[Slot, ...]
    table: tflite.Operator

    def operand(self, position: int) -> Slot:
        if position >= len(self.inputs) or (slot := self.inputs[position]) is None:
            raise Error(f"its input number {position + 1} is missing")
        return slot

    def option(self, name: str, default: Any = 0) -> Any:
        """A field of the operator's options, by its name in the schema's accessors."""
        table = self.table.BuiltinOptions()
        if table is None or not self.table.BuiltinOptionsType():
            return default
        options = getattr(tflite, _OPTIONS[self.table.BuiltinOptionsType()])()
        options.Init(table.Bytes, table.Pos)
        if hasattr(options, f"{name}AsNumpy"):
            return _integers(getattr(options, f"{name}AsNumpy")())
        return getattr(options, name)() if hasattr(options, name) else default


class Model:
    """The main subgraph of a file."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self.table = tflite.Model.GetRootAs(content)
        if self.table.Version() != 3:
            raise Unsupported(
                f"version {self.table.Version()} of the TFLite schema is not supported"
            )
        self._graph = _entry(self.table, "Subgraphs", 0)
        self._slot = functools.cache(self._read_slot)
        self.inputs = [self._slot(index) for index in _integers(self._graph.InputsAsNumpy())]
        self.outputs = [self._slot(index) for index in _integers(self._graph.OutputsAsNumpy())]
        if self._graph.OperatorsLength() > limits.LAYERS:
            raise Unsupported(f"the model has over {limits.LAYERS:,} layers")
        self._tables = [self._graph.Operators(i) for i in range(self._graph.OperatorsLength())]
        self.operator_names = [self._name(table) for table in self._tables]

    def operators(self) -> list[Operator]:
        return [
            Operator(
                name,
                tuple(None if i == -1 else self._slot(i) for i in _integers(table.InputsAsNumpy())),
                tuple(map(self._slot, _integers(table.OutputsAsNumpy()))),
                tuple(map(self._slot, _integers(table.IntermediatesAsNumpy()))),
                table,
            )
            for name, table in zip(self.operator_names, self._tables, strict=True)
        ]

    def _name(self, operator: tflite.Operator) -> str:
        entry = _entry(self.table, "OperatorCodes", operator.OpcodeIndex())
        code = max(entry.BuiltinCode(), entry.DeprecatedBuiltinCode())
        if code == tflite.BuiltinOperator.CUSTOM:
            return f"{_text(entry.CustomCode())} (custom)"
        return _OPERATORS.get(code, f"builtin operator {code}")

    def _read_slot(self, index: int) -> Slot:
        tensor = _entry(self._graph, "Tensors", index)
        shape = _integers(tensor.ShapeAsNumpy())
        limits.check_shape(shape)
        dtype = _DTYPES.get(tensor.Type(), f"number {tensor.Type()}")
        data = self._data(tensor, shape, dtype)
        return Slot(
            index,
            _text(tensor.Name()) or f"tensor_{index}",
            shape,
            _integers(tensor.ShapeSignatureAsNumpy()),
            "int8" if dtype == "int4" and data is not None else dtype,
            _quantization(tensor.Quantization(), shape) if "int" in dtype else None,
            data,
            tensor.IsVariable(),
            tensor,
        )

    def _data(self, tensor: tflite.Tensor, shape: tuple[int, ...], dtype: str) -> np.ndarray | None:
        if not tensor.Buffer():
            return None
        buffer = _entry(self.table, "Buffers", tensor.Buffer())
        if buffer.Offset() > 1:  # a large model keeps its buffers after the flatbuffer
            raw = np.frombuffer(self._content, "uint8", buffer.Size(), buffer.Offset())
        elif buffer.DataLength():
            raw = buffer.DataAsNumpy()
        else:
            return None
        if dtype == "int4":
            nibbles = np.stack([raw << 4, raw], axis=1).view("int8") >> 4
            values = nibbles.ravel()[: math.prod(shape)]
        else:
            values = raw.view(supported(dtype))
        sparsity = tensor.Sparsity()
        return values.reshape(shape) if sparsity is None else _densified(values, shape, sparsity)


def _entry(table: Any, vector: str, index: int) -> Any:
    """Flatbuffers' own accessors do not check an index."""
    if not 0 <= index < getattr(table, f"{vector}Length")():
        raise IndexError(f"it has no entry {index} among its {vector.lower()}")
    return getattr(table, vector)(index)


def _integers(vector: np.ndarray | int) -> tuple[int, ...]:
    return tuple(vector.tolist()) if isinstance(vector, np.ndarray) else ()


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _quantization(
    table: tflite.QuantizationParameters | None, shape: tuple[int, ...]
) -> Quantization | None:
    if table is not None and table.DetailsType():
        raise Unsupported("blockwise and custom quantization are not supported")
    if table is None or not table.ScaleLength():
        return None
    scale, axis = table.ScaleAsNumpy(), table.QuantizedDimension()
    zero_point = table.ZeroPointAsNumpy() if table.ZeroPointLength() else np.zeros(1, "int64")
    if not scale.any():
        return None
    if not (np.isfinite(scale) & (scale >= 0)).all() or abs(zero_point).max() > 2**16:
        raise ValueError("a tensor has an impossible scale or zero point")
    if len(shape) == 1:  # some writers give a bias the axis of its weights
        axis = 0
    if scale.size > 1 and not (0 <= axis < len(shape) and shape[axis] == scale.size):
        raise ValueError(f"{scale.size} scales do not fit axis {axis} of the shape {shape}")
    uniform = (zero_point == zero_point[0]).all()
    zero_point = zero_point[0] if uniform else zero_point.reshape(scale.shape)
    return Quantization(scale.squeeze(), np.asarray(zero_point, "int32"), axis)


def _densified(
    values: np.ndarray, shape: tuple[int, ...], sparsity: tflite.SparsityParameters
) -> np.ndarray:
    """Each level of the traversal is dense or compressed; the last levels lie within blocks."""
    limits.check_shape(shape, elements=limits.MADE_ELEMENTS)
    order, blocked = _integers(sparsity.TraversalOrderAsNumpy()), sparsity.BlockMapAsNumpy()
    limits.check_shape([1] * len(order))
    levels = [_entry(sparsity, "DimMetadata", level) for level in range(len(order))]
    paths = np.zeros((1, 0), "int64")  # the coordinates of each stored entry, level by level
    for level in levels:
        if level.Format() == tflite.DimensionType.DENSE:
            limits.check_shape([len(paths), level.DenseSize()], elements=math.prod(shape))
            counts = np.full(len(paths), level.DenseSize())
            indices = np.tile(np.arange(level.DenseSize()), len(paths))
        else:
            counts = np.diff(_index_vector(level.ArraySegmentsType(), level.ArraySegments()))
            indices = _index_vector(level.ArrayIndicesType(), level.ArrayIndices())
        if counts.sum() != len(indices) or counts.min(initial=0) < 0:
            raise ValueError("the segments of a sparse tensor do not fit its indices")
        paths = np.column_stack([paths.repeat(counts, axis=0), indices])
    where = [paths[:, order.index(axis)] for axis in range(len(shape))]
    for number, axis in enumerate(_integers(blocked)):
        inner = order.index(len(shape) + number)
        where[axis] = where[axis] * levels[inner].DenseSize() + paths[:, inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(where)] = values
    return dense


def _index_vector(kind: int, table: Any) -> np.ndarray:
    vector = getattr(tflite, _names(tflite.SparseIndexVector)[kind])()
    vector.Init(table.Bytes, table.Pos)
    return np.array(_integers(vector.ValuesAsNumpy()), "int64")
