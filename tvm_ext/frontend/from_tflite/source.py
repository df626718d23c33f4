"""Keeping the file's quantized operators beside their Relay; see `ir/source_layers.py`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite
from tvm import relay

from tvm_ext.frontend.from_tflite.options import names_in
from tvm_ext.frontend.from_tflite.storage import Model, Operator, Slot, Subgraph
from tvm_ext.ir import source_layers
from tvm_ext.ir.builder import Tensor, emit
from tvm_ext.ir.graph import Graph, Node, address, same
from tvm_ext.ir.source_layers import Fragment, Quantization, SourceLayer, SourceTensor

_TABLES = names_in(tflite.BuiltinOptions)


@dataclass(frozen=True)
class _Conversion:
    op: Operator
    operands: Sequence[Tensor | None]
    results: Sequence[Tensor]


class SourceKeeper:
    """Follows the conversion of a model. It keeps nothing unless activations are quantized."""

    def __init__(self, model: Model, entry: Subgraph) -> None:
        operators = entry.operators()
        ends = [*entry.inputs, *(slot for op in operators for slot in op.outputs)]
        self._is_wanted = any(slot.quantization for slot in ends)
        self._model = model
        self._count = 0
        self._conversions: dict[int, _Conversion] = {}
        self._identities: dict[tuple[Slot, int], int] = {}

    def next_number(self) -> int:
        """For the span of the next layer; 0 is no layer's."""
        self._count += self._is_wanted
        return self._count

    def keep(
        self,
        number: int,
        op: Operator,
        operands: Sequence[Tensor | None],
        written: Mapping[Slot, Tensor],
    ) -> Mapping[Slot, Tensor]:
        """Note a converted layer. Returns what it wrote, as calls that are its alone."""
        if not self._is_wanted:
            return written
        written = {slot: _apart(result, operands) for slot, result in written.items()}
        self._conversions[number] = _Conversion(op, operands, [written[s] for s in op.outputs])
        return written

    def attached(self, main: relay.Function) -> relay.Function:
        found = source_layers.fragments(Graph(main.body)) if self._conversions else {}
        layers = [
            layer
            for number, conversion in self._conversions.items()
            if number in found
            and self._is_describable(conversion)
            and (layer := self._layer(number, conversion, found[number]))
        ]
        if not layers:
            return main
        return main.with_attr(source_layers.ATTRIBUTE, source_layers.packed(layers))

    def _is_describable(self, conversion: _Conversion) -> bool:
        """Float layers are left out, as no NPU has a use for them."""
        op, values = conversion.op, [*conversion.operands, *conversion.results]
        pairs = [(s, x) for s, x in zip((*op.inputs, *op.outputs), values, strict=True) if s and x]
        if not hasattr(tflite.BuiltinOperator, op.name) or op.table.BuiltinOptions2Type():
            return False
        for slot, value in pairs:
            is_fresh = slot.data is None and value.array is not None
            is_fixed = all(type(extent) is int and extent >= 0 for extent in value.dims)
            if (slot.is_state and not is_fresh) or not is_fixed or slot.dtype != value.dtype:
                return False
        return not any(value.is_float for _, value in pairs)

    def _layer(
        self, number: int, conversion: _Conversion, fragment: Fragment
    ) -> SourceLayer | None:
        op, operands, results = conversion.op, conversion.operands, conversion.results
        reads, writes = _positions(fragment.inputs, operands), _positions(fragment.results, results)
        computed = {s for s, x in zip(op.inputs, operands, strict=True) if x and x.array is None}
        if not reads or not writes or computed != {op.inputs[position] for position in reads}:
            return None
        kind = op.table.BuiltinOptionsType() if op.table.BuiltinOptions() else 0
        if kind not in _TABLES:
            return None
        return SourceLayer(
            number=number,
            operator=op.name,
            version=self._model.table.OperatorCodes(op.table.OpcodeIndex()).Version(),
            options_table=_TABLES[kind] if kind else None,
            options=_options(op, _TABLES[kind]),
            inputs=tuple(
                self._tensor(s, x) if s else None for s, x in zip(op.inputs, operands, strict=True)
            ),
            outputs=tuple(map(self._tensor, op.outputs, results)),
            intermediates=tuple(self._tensor(slot, None) for slot in op.intermediates),
            reads=reads,
            writes=writes,
            digest=fragment.digest,
        )

    def _tensor(self, slot: Slot, value: Tensor | None) -> SourceTensor:
        """With the shape that it has here, and its value if that is known, as of a folded shape."""
        # A slot of a subgraph has another value each time that the subgraph is inlined.
        index = self._identities.setdefault((slot, id(value)), len(self._identities))
        shape = slot.shape if value is None else value.dims
        data = None if value is None or slot.is_state else value.array
        return SourceTensor(
            index, slot.name, shape, slot.dtype, _quantization(slot), data, slot.is_state
        )


def _apart(result: Tensor, operands: Sequence[Tensor | None]) -> Tensor:
    """A layer's result as a call of its own, which no later reshape merges with."""
    if result.array is not None:
        return result
    if any(x and x.array is None and same(x.expr, result.expr) for x in operands):
        return emit(relay.copy, result)
    if result.origin is result:
        return result
    return Tensor(result.expr, result.dims, result.dtype, result.depth)


def _positions(nodes: list[Node], values: Sequence[Tensor | None]) -> tuple[int, ...]:
    """Which of the values each node is; nothing if one is none of them."""
    known = {address(x.expr): i for i, x in enumerate(values) if x and x.array is None}
    keys = [address(node.expr) for node in nodes]
    return tuple(known[key] for key in keys) if known.keys() >= set(keys) else ()


def _quantization(slot: Slot) -> Quantization | None:
    if slot.quantization is None:
        return None
    zero_point = tuple(slot.zero_point.tolist()) if slot.zero_point.ndim else int(slot.zero_point)
    axis = slot.quantization.axis if slot.scale.ndim else 0
    return Quantization(tuple(np.ravel(slot.scale).tolist()), zero_point, axis)


def _options(op: Operator, table: str) -> dict[str, Any]:
    """Every number, and vector of numbers, that the schema has for this table."""
    prefix = f"{table}Add"
    fields = (name.removeprefix(prefix) for name in vars(tflite) if name.startswith(prefix))
    values = {name: op.option(name) for name in fields}
    return {name: v for name, v in values.items() if isinstance(v, int | float | tuple)}
