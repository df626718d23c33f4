"""Reading a TFLite flatbuffer into plain data."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite

from tvm_ext.frontend import limits
from tvm_ext.frontend.errors import Refusal
from tvm_ext.frontend.from_tflite.options import Options, names_in, refuse_newer_fields
from tvm_ext.ir.builder import supported
from tvm_ext.support.errors import Error, Unsupported

# Those that are numbered here are newer than the `tflite` package.
_OPERATORS = names_in(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
_DTYPES = {code: name.lower() for code, name in names_in(tflite.TensorType).items()}
_DTYPES |= {19: "int2", 20: "uint4"}
_PACKED = {"int2": ("int8", 2), "int4": ("int8", 4), "uint4": ("uint8", 4)}  # widened, and bits
# A complex number is the bits of its two parts, so operators that move values need not know.
_HELD_AS = {"complex64": "uint64", "resource": "int32"}


@dataclass(frozen=True, eq=False)
class Quantization:
    scale: np.ndarray  # float32: a scalar, or one an entry of `axis`
    zero_point: np.ndarray  # int32, likewise
    axis: int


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
    def held_as(self) -> str:
        """The dtype of its value in Relay."""
        return _HELD_AS.get(self.dtype, self.dtype)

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
    options: Options
    custom_options: bytes
    table: tflite.Operator

    def operand(self, position: int) -> Slot:
        if position >= len(self.inputs) or (slot := self.inputs[position]) is None:
            raise Error(f"its input number {position + 1} is missing")
        return slot

    def option(self, name: str, default: Any = 0) -> Any:
        """A field of the operator's options, by its name in the schema's accessors."""
        return self.options.get(name, default)


@dataclass(frozen=True)
class Signature:
    """An entry point. Its names of tensors go by their indices in its subgraph."""

    subgraph: int
    inputs: dict[int, str]
    outputs: dict[int, str]


class Model:
    def __init__(self, content: bytes) -> None:
        self.content = content
        self.table = tflite.Model.GetRootAs(content)
        if self.table.Version() != 3:
            raise Unsupported(
                f"version {self.table.Version()} of the TFLite schema is not supported"
            )
        self.subgraph = functools.cache(functools.partial(Subgraph, self))
        self.signatures = {
            _text(entry.SignatureKey()): Signature(
                entry.SubgraphIndex(), _ports(entry, "Inputs"), _ports(entry, "Outputs")
            )
            for entry in _entries(self.table, "SignatureDefs")
        }

    def entry_point(self, signature: str | None) -> str | None:
        """The signature to run. A file that has none runs its first subgraph."""
        keys = ", ".join(f'"{key}"' for key in self.signatures) or "none"
        if signature is not None and signature not in self.signatures:
            raise Refusal(f'the model has no signature "{signature}". Its signatures are: {keys}.')
        if signature is not None or len(self.signatures) < 2:
            return next(iter(self.signatures), None) if signature is None else signature
        if "serving_default" not in self.signatures:
            raise Refusal(
                f"the model has several signatures: {keys}. "
                "Choose one with --signature (in Python, signature=name)."
            )
        return "serving_default"


class Subgraph:
    def __init__(self, model: Model, index: int) -> None:
        self._model, self._graph = model, _entry(model.table, "Subgraphs", index)
        self._slot = functools.cache(self._read_slot)
        self.inputs = [self._slot(index) for index in _integers(self._graph.InputsAsNumpy())]
        self.outputs = [self._slot(index) for index in _integers(self._graph.OutputsAsNumpy())]
        self._tables = _entries(self._graph, "Operators")
        self.operator_names = [self._name(table) for table in self._tables]

    def operators(self) -> list[Operator]:
        return [
            Operator(
                name,
                tuple(None if i == -1 else self._slot(i) for i in _integers(table.InputsAsNumpy())),
                tuple(map(self._slot, _integers(table.OutputsAsNumpy()))),
                tuple(map(self._slot, _integers(table.IntermediatesAsNumpy()))),
                Options(table),
                self._custom_options(table),
                table,
            )
            for name, table in zip(self.operator_names, self._tables, strict=True)
        ]

    def _custom_options(self, operator: tflite.Operator) -> bytes:
        if (start := operator.LargeCustomOptionsOffset()) > 1:
            return self._model.content[start : start + operator.LargeCustomOptionsSize()]
        return operator.CustomOptionsAsNumpy().tobytes() if operator.CustomOptionsLength() else b""

    def _name(self, operator: tflite.Operator) -> str:
        entry = _entry(self._model.table, "OperatorCodes", operator.OpcodeIndex())
        code = max(entry.BuiltinCode(), entry.DeprecatedBuiltinCode())
        if code == tflite.BuiltinOperator.CUSTOM:
            return f"{_text(entry.CustomCode())} (custom)"
        return _OPERATORS.get(code, f"builtin operator {code}")

    def _read_slot(self, index: int) -> Slot:
        tensor = _entry(self._graph, "Tensors", index)
        shape = _integers(tensor.ShapeAsNumpy())
        limits.check_shape(shape)
        refuse_newer_fields(tensor, "a tensor has external data, or another field")
        dtype = _DTYPES.get(tensor.Type(), f"number {tensor.Type()}")
        data = self._data(tensor, shape, dtype)
        return Slot(
            index,
            _text(tensor.Name()) or f"tensor_{index}",
            shape,
            _integers(tensor.ShapeSignatureAsNumpy()),
            data.dtype.name if dtype in _PACKED and data is not None else dtype,
            _quantization(tensor.Quantization(), shape) if "int" in dtype else None,
            data,
            tensor.IsVariable(),
            tensor,
        )

    def _data(self, tensor: tflite.Tensor, shape: tuple[int, ...], dtype: str) -> np.ndarray | None:
        if not tensor.Buffer():
            return None
        buffer = _entry(self._model.table, "Buffers", tensor.Buffer())
        if buffer.Offset() > 1:  # a large model keeps its buffers after the flatbuffer
            raw = np.frombuffer(self._model.content, "uint8", buffer.Size(), buffer.Offset())
        elif buffer.DataLength():
            raw = buffer.DataAsNumpy()
        else:
            return None
        if dtype in _PACKED:
            wide, bits = _PACKED[dtype]
            on_top = np.stack([raw << shift for shift in range(8 - bits, -1, -bits)], axis=1)
            values = (on_top.view(wide) >> 8 - bits).ravel()[: math.prod(shape)]
        else:
            values = raw.view(supported(_HELD_AS.get(dtype, dtype)))
        if (sparsity := tensor.Sparsity()) is not None:
            return _densified(values, shape, sparsity)
        return values[: math.prod(shape)].reshape(shape)  # some writers pad their buffers


def _entry(table: Any, vector: str, index: int) -> Any:
    """Flatbuffers' own accessors do not check an index."""
    if not 0 <= index < getattr(table, f"{vector}Length")():
        raise IndexError(f"it has no entry {index} among its {vector.lower()}")
    return getattr(table, vector)(index)


def _entries(table: Any, vector: str) -> list[Any]:
    if (count := getattr(table, f"{vector}Length")()) > limits.LAYERS:
        raise Unsupported(f"the model has over {limits.LAYERS:,} {vector.lower()}")
    return [getattr(table, vector)(index) for index in range(count)]


def _ports(signature: tflite.SignatureDef, side: str) -> dict[int, str]:
    return {port.TensorIndex(): _text(port.Name()) for port in _entries(signature, side)}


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
        raise Error("a tensor has an impossible scale or zero point")
    if len(shape) == 1:  # some writers give a bias the axis of its weights
        axis = 0
    if scale.size > 1 and not (0 <= axis < len(shape) and shape[axis] == scale.size):
        raise Error(f"{scale.size} scales do not fit axis {axis} of the shape {shape}")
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
    vector = getattr(tflite, names_in(tflite.SparseIndexVector)[kind])()
    vector.Init(table.Bytes, table.Pos)
    return np.array(_integers(vector.ValuesAsNumpy()), "int64")
