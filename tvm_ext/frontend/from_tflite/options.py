"""An operator's options. A field that is set is read by its converter, or the model is refused."""

import functools
import sys
from typing import Any

import flatbuffers
import numpy as np
import tflite

from tvm_ext.support.errors import Unsupported

# LiteRT takes these from the operator's tensors too, or has no use for them.
RESTATED = frozenset(
    (
        *("DepthMultiplier", "Num", "NumSplits", "ValuesCount", "ValidateIndices"),
        "DiagonalRecurrentTensors",
        *("InDataType", "OutDataType", "OutputType", "OutType"),
        *("IndicesAreSorted", "UniqueIndices"),  # promises that only allow a faster kernel
        # A composite's decomposition is its whole meaning.
        *("Name", "Version", "CompositeAttributes", "CompositeAttributesFormat"),
    )
)
# These have a meaning only with some types of tensors, or with an optional operand.
_CONDITIONAL = frozenset(
    ("AsymmetricQuantizeInputs", "NewShape", "PotScaleInt16", "ProjClip", "QuantizedBiasType")
)
_EMPTY_TABLE = b"\x08\0\0\0\x04\0\x04\0\x04\0\0\0"


def names_in(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


class _CaseOptions(tflite.ReshapeOptions):
    """Newer than our accessors. It is laid out as its base is: one vector of integers."""

    BranchSubgraphIndices = tflite.ReshapeOptions.NewShape
    BranchSubgraphIndicesAsNumpy = tflite.ReshapeOptions.NewShapeAsNumpy


_UNIONS = {
    union: {
        code: getattr(tflite, name)
        for code, name in names_in(getattr(tflite, union)).items()
        if code
    }
    for union in ("BuiltinOptions", "BuiltinOptions2")
}
_UNIONS["BuiltinOptions2"].setdefault(23, _CaseOptions)


class Options:
    def __init__(self, operator: tflite.Operator) -> None:
        self._table: Any = None
        self.read: set[str] = set()
        for union, kinds in _UNIONS.items():
            kind, table = getattr(operator, f"{union}Type")(), getattr(operator, union)()
            if kind in kinds and table is not None:
                self._table = kinds[kind]()
                self._table.Init(table.Bytes, table.Pos)

    def get(self, name: str, default: Any) -> Any:
        self.read.add(name)
        return _field(self._table, name) if hasattr(self._table, name) else default

    def refuse_unread(self) -> None:
        if self._table is None or isinstance(self._table, _CaseOptions):
            return
        refuse_newer_fields(self._table, "it has an option")
        for name, default in _defaults(self._table.__class__).items():
            if name not in self.read and (value := _field(self._table, name)) != default:
                raise Unsupported(f"its option {name} = {value} is not supported")


def refuse_newer_fields(table: Any, subject: str) -> None:
    """The schema grows at the end of its tables, where the accessors that we have do not look."""
    known, view = _field_count(table.__class__), table._tab
    vtable = view.Pos - view.Get(flatbuffers.number_types.SOffsetTFlags, view.Pos)
    end = view.Get(flatbuffers.number_types.VOffsetTFlags, vtable)
    if any(map(view.Offset, range(4 + 2 * known, end, 2))):
        raise Unsupported(f"{subject} of a newer TFLite schema, which is not supported")


def _field(table: Any, name: str) -> Any:
    if not hasattr(table, f"{name}AsNumpy"):
        return getattr(table, name)()
    vector = getattr(table, f"{name}AsNumpy")()
    return tuple(vector.tolist()) if isinstance(vector, np.ndarray) else ()


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    """Of the fields that a converter must read."""
    empty, prefix = kind.GetRootAs(_EMPTY_TABLE), f"{kind.__name__}Add"
    adders = [name for name in vars(sys.modules[kind.__module__]) if name.startswith(prefix)]
    names = {adder.removeprefix(prefix) for adder in adders} - RESTATED - _CONDITIONAL
    return {name: _field(empty, name) for name in sorted(names)}


@functools.cache
def _field_count(kind: type) -> int:
    builder = flatbuffers.Builder(0)
    getattr(sys.modules[kind.__module__], f"{kind.__name__}Start")(builder)
    return len(builder.current_vtable)
