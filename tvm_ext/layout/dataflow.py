"""A function's body as operations on tensors, with tuples seen through."""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir import free_calls
from tvm_ext.ir.builder import spanned
from tvm_ext.ir.graph import DYNAMIC, Graph, Kind, Node, TensorType
from tvm_ext.ir.index_map import Shape
from tvm_ext.ir.layouts import Layout
from tvm_ext.ir.operators import NUMPY_DTYPES, evaluate_call
from tvm_ext.ir.sizes import read_extent, typical
from tvm_ext.support.errors import Error

_ASSUMED_EXTENT = 8  # stands for a dynamic extent in costs


@dataclass(eq=False, repr=False)
class Value:
    shape: Shape
    dtype: str
    producer: Operation
    uses: list[tuple[Operation, int]] = field(default_factory=list)  # with the port's number

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def plain(self) -> Layout:
        return Layout.plain(self.rank)

    @cached_property
    def size_bytes(self) -> int:
        extents = (_ASSUMED_EXTENT if extent == DYNAMIC else extent for extent in self.shape)
        return typical(math.prod(extents)) * np.dtype(self.dtype).itemsize

    @property
    def array(self) -> np.ndarray | None:
        """The data, if NumPy can compute it from constants."""
        return self.producer.evaluate()


@dataclass(eq=False, repr=False)
class Operation:
    """A node that makes or needs tensors. Its ports are its operands, then its results."""

    node: Node
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    is_constant: bool = False  # depends on no input, so transforming it is free
    is_readable: bool = False  # an operator call on tensors only, so a rule may apply
    _evaluated: list[np.ndarray | None] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.node.op or ""

    @property
    def attrs(self) -> dict[str, Any]:
        return self.node.attrs

    @property
    def ports(self) -> list[Value]:
        return self.operands + self.results

    @property
    def is_dynamic(self) -> bool:
        return any(DYNAMIC in value.shape for value in self.ports)

    def call(self, arguments: Sequence[relay.Expr], **changes: Any) -> relay.Call:
        """This operator on other arguments, with some attributes changed."""
        old = self.node.expr
        attrs = old.attrs
        if changes:
            is_dict = isinstance(attrs, tvm.ir.DictAttrs)
            fields = {key: attrs[key] if is_dict else getattr(attrs, key) for key in self.attrs}
            type_key = "DictAttrs" if is_dict else repr(attrs).partition("(")[0]
            attrs = tvm.ir.make_node(type_key, **fields | changes)
        return relay.Call(old.op, list(arguments), attrs, None, old.span)

    def spanned(self, call: relay.Call) -> relay.Call:
        """A new call that stands for this operation in reports and profiles."""
        return spanned(call, self.node.expr.span)

    def evaluate(self) -> np.ndarray | None:
        pending = [self] if self.is_constant else []
        while pending:
            op = pending[-1]
            missing = [v.producer for v in op.operands if not v.producer._evaluated]
            pending += missing
            if not missing and not pending.pop()._evaluated:
                op._evaluated.append(op._compute())
        return self._evaluated[0] if self._evaluated else None

    def _compute(self) -> np.ndarray | None:
        if self.node.kind is Kind.CONSTANT:
            return self.node.value
        arrays: Any = [value.producer._evaluated[0] for value in self.operands]
        on_tensors = all(isinstance(source.type, TensorType) for source in self.node.inputs)
        if not on_tensors or len(self.results) != 1 or any(array is None for array in arrays):
            return None
        result = evaluate_call(self.name, self.attrs, arrays, self.node.type)
        return result if isinstance(result, np.ndarray) else None


class Dataflow:
    """The operations of a graph in order. The last one stands for whoever takes the result."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.operations: list[Operation] = []
        self.values: dict[Node, list[Value]] = {}  # a tensor's one value, or a flat tuple's fields
        self.tuples: set[Node] = set()
        for node in graph.nodes:
            self._read(node)
        self._add(Operation(graph.result, self.values[graph.result]))

    def _read(self, node: Node) -> None:
        operands = [value for source in node.inputs for value in self.values[source]]
        understood = all(self.values[source] for source in node.inputs)
        if node.kind is Kind.TUPLE and understood and self.tuples.isdisjoint(node.inputs):
            self.values[node] = operands
            self.tuples.add(node)
        elif node.kind is Kind.ITEM and understood and node.inputs[0].kind is Kind.CALL:
            self.values[node] = [operands[node.index]]
        else:
            op = Operation(node, operands)
            op.results = self.values[node] = [Value(*t, op) for t in self._tensors(node)]
            op.is_readable = node.op is not None and understood and bool(op.results)
            op.is_constant = node.kind is Kind.CONSTANT or (
                op.is_readable
                and node.op not in free_calls.OPS
                and all(value.producer.is_constant for value in operands)
            )
            self._add(op)

    def _add(self, op: Operation) -> None:
        self.operations.append(op)
        for port, value in enumerate(op.operands):
            value.uses.append((op, port))

    def _tensors(self, node: Node) -> list[tuple[Shape, str]]:
        """The shapes and dtypes of a tensor or a flat tuple; nothing for any other value."""
        if isinstance(node.type, TensorType):
            tensors = [(node.type.shape, node.type.dtype)]
        else:
            whole = node.expr._checked_type_
            fields = list(whole.fields) if isinstance(whole, relay.TupleType) else [whole]
            if isinstance(whole, relay.TupleType):
                self.tuples.add(node)
            if not all(isinstance(member, relay.TensorType) for member in fields):
                return []
            tensors = [(tuple(map(_extent, t.shape)), str(t.dtype)) for t in fields]
        usable = all(dtype in NUMPY_DTYPES and 0 not in shape for shape, dtype in tensors)
        return tensors if usable else []


def known_operator(name: str) -> None:
    names = [str(known) for known in tvm.ir.Op.list_op_names()]
    if name not in names:
        close = difflib.get_close_matches(str(name), names, 1)
        remedy = f'Did you mean "{close[0]}"?' if close else 'Use its full name, as in "nn.conv2d".'
        raise Error(f'TVM has no operator "{name}". {remedy}')


def _extent(extent: tvm.tir.PrimExpr) -> int:
    return DYNAMIC if (known := read_extent(extent)) is None else known
