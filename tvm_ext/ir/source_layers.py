"""The operators of a TFLite file, kept beside the Relay that was made of them.

A back end whose own compiler reads TFLite then needs to recognise no chain of operators. Each
call's span has the number of its layer, and the function has the layers as an attribute. A digest
ties a layer to its calls, so one that a pass or the user has changed since is no longer found.
"""

import dataclasses
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, Node, TensorType, array_view

ATTRIBUTE = "source_layers"
_VERSION = 1  # a module may be saved; the layers of another version are ignored


@dataclass(frozen=True)
class Quantization:
    scales: tuple[float, ...]  # several for a weight or a bias, along `axis`
    zero_point: int | tuple[int, ...]
    axis: int = 0


@dataclass(frozen=True, eq=False)
class SourceTensor:
    index: int  # the same in each layer that has this tensor
    name: str
    shape: tuple[int, ...]
    dtype: str
    quantization: Quantization | None
    data: np.ndarray | None
    is_state: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class SourceLayer:
    number: int  # from 1, in the order of the file
    operator: str
    version: int
    options_table: str | None
    options: Mapping[str, Any]  # by the names of the schema's accessors
    inputs: tuple[SourceTensor | None, ...]
    outputs: tuple[SourceTensor, ...]
    intermediates: tuple[SourceTensor, ...]
    reads: tuple[int, ...]  # for each of its fragment's inputs, a position in `inputs`
    writes: tuple[int, ...]  # for each of its fragment's results, a position in `outputs`
    digest: str


@dataclass(frozen=True)
class Fragment:
    """The nodes of one layer, in the order of the graph."""

    nodes: tuple[Node, ...]

    @property
    def inputs(self) -> list[Node]:
        inside = set(self.nodes)
        used = dict.fromkeys(source for node in self.nodes for source in node.inputs)
        return [node for node in used if node not in inside and node.kind is not Kind.CONSTANT]

    @property
    def results(self) -> list[Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not (node.users and inside.issuperset(node.users))]

    @property
    def digest(self) -> str:
        """Covers the operators, their attributes and constants, and how they are wired."""
        position = {node: i for i, node in enumerate([*self.inputs, *self.nodes])}

        def meaning(node: Node) -> object:
            if node.kind is Kind.CALL:
                callee = node.op or tvm.ir.structural_hash(node.expr.op)
                return callee, tvm.ir.structural_hash(node.expr.attrs)
            return node.index if node.kind is Kind.ITEM else node.kind.name

        def operand(node: Node) -> object:
            return [position[node]] if node in position else tvm.ir.structural_hash(node.expr)

        steps = [(meaning(node), list(map(operand, node.inputs))) for node in self.nodes]
        text = repr((steps, [position[node] for node in self.results]))
        return hashlib.sha256(text.encode()).hexdigest()[:32]


def fragments(graph: Graph) -> dict[int, Fragment]:
    """The fragment of each layer, by its number. A tuple belongs to its user."""
    numbers: dict[Node, int] = {}
    for node in graph.nodes:
        if node.kind is Kind.CALL:
            numbers[node] = getattr(node.expr.span, "column", 0)
            numbers |= {x: numbers[node] for x in node.inputs if x.kind is Kind.TUPLE}
        elif node.kind is Kind.ITEM:
            numbers[node] = numbers.get(node.inputs[0], 0)
    members = defaultdict(list)
    for node in graph.nodes:
        if numbers.get(node):
            members[numbers[node]].append(node)
    return {number: Fragment(tuple(nodes)) for number, nodes in members.items()}


def intact_layers(function: relay.Function, graph: Graph) -> list[tuple[SourceLayer, Fragment]]:
    """The layers of a typed function whose operators are still as the importer wrote them."""
    layers = source_layers(function)
    found = fragments(graph) if layers else {}
    return [
        (layer, found[layer.number])
        for layer in layers
        if layer.number in found and _is_intact(layer, found[layer.number])
    ]


def _is_intact(layer: SourceLayer, fragment: Fragment) -> bool:
    read = (layer.inputs[position] for position in layer.reads)
    types = [TensorType(tensor.shape, tensor.dtype) for tensor in read if tensor]
    return [node.type for node in fragment.inputs] == types and fragment.digest == layer.digest


def packed(layers: Sequence[SourceLayer]) -> list[tvm.nd.NDArray]:
    """The value of the attribute: a table in JSON, and the constants' bytes.

    Both are arrays, which TVM saves and compares, and leaves out when it prints a module.
    """
    constants = bytearray()

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            start = len(constants)
            constants.extend(value.tobytes())
            return start
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    table = json.dumps({"version": _VERSION, "layers": list(layers)}, default=encode).encode()
    return [tvm.nd.array(np.frombuffer(part, "uint8")) for part in (table, constants + b"\0")]


def source_layers(function: relay.Function) -> list[SourceLayer]:
    """The layers that a function has as its attribute."""
    parts = function.attrs.get(ATTRIBUTE) if function.attrs is not None else None
    if parts is None or not all(isinstance(part, tvm.nd.NDArray) for part in parts):
        return []
    table, constants = json.loads(array_view(parts[0]).tobytes()), array_view(parts[1])
    if table["version"] != _VERSION:
        return []

    def tensor(fields: dict[str, Any] | None) -> SourceTensor | None:
        if fields is None:
            return None
        fields = _with_tuples(fields)
        if fields["quantization"]:
            fields["quantization"] = Quantization(**_with_tuples(fields["quantization"]))
        if (start := fields["data"]) is not None:
            fields["data"] = np.ndarray(fields["shape"], fields["dtype"], constants, start)
        return SourceTensor(**fields)

    groups = "inputs", "outputs", "intermediates"
    return [
        SourceLayer(**_with_tuples(fields | {g: list(map(tensor, fields[g])) for g in groups}))
        for fields in table["layers"]
    ]


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
