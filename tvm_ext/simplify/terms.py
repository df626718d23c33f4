"""The expressions that rewrites read and make.

A term is a Python object, so making one and dropping it again costs no foreign call and no type
inference. Only the terms that the result still needs become Relay expressions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir import free_calls, graph
from tvm_ext.ir.assumptions import broadcast_shapes
from tvm_ext.ir.graph import Expression, Kind, Node, TensorType, Type, is_static
from tvm_ext.ir.mutator import Mutator
from tvm_ext.ir.operators import Value, fits_numpy


@dataclass(eq=False, repr=False)
class Term(Expression):
    """A node of the graph on rewritten inputs or, if `node` is None, a new expression."""

    kind: Kind
    inputs: tuple[Term, ...] = ()
    op: str | None = None
    node: Node | None = None
    template: Node | None = None  # a call that has this one's attributes
    replaces: Node | None = None  # the node whose span a new expression takes
    settled: bool = False  # no rule applies any more
    uses: int = 0  # an estimate, good enough to tell whether a rewrite pays

    @staticmethod
    def of(node: Node, inputs: Sequence[Term]) -> Term:
        return Term(node.kind, tuple(inputs), node.op, node, node)

    @cached_property
    def type(self) -> Type:
        return self.node.type if self.node else inferred_type(self)

    @cached_property
    def attrs(self) -> dict[str, Any]:
        return self.template.attrs if self.template else {}

    @cached_property
    def index(self) -> int:
        assert self.node
        return self.node.index

    @cached_property
    def value(self) -> np.ndarray:
        """The data of a constant."""
        assert self.node
        return self.node.value

    def store(self) -> relay.Constant:
        """A constant as TVM holds it. From here on `value` views that copy."""
        if self.node is None:
            self.node = Node(graph.constant(self.value), Kind.CONSTANT, ())
            self.value = self.node.value
        return self.node.expr

    @property
    def is_constant(self) -> bool:
        """Whether this is a constant or a tuple of them."""
        if self.kind is Kind.TUPLE:
            return all(field.is_constant for field in self.inputs)
        return self.kind is Kind.CONSTANT

    @property
    def is_array(self) -> bool:
        """Whether this is a constant that NumPy can compute with."""
        return self.kind is Kind.CONSTANT and fits_numpy(self.type)

    def with_inputs(self, inputs: list[relay.Expr]) -> relay.Expr:
        if self.node:
            return self.node.with_inputs(inputs)
        if self.kind is Kind.CONSTANT:
            return self.store()
        span = self.replaces.expr.span if self.replaces else None
        if self.kind is Kind.TUPLE:
            return relay.Tuple(inputs, span)
        if self.kind is Kind.ITEM:
            return relay.TupleGetItem(inputs[0], self.index, span)
        return _new_call(self, inputs, span)

    def on(self, *inputs: Term, result: Type = None) -> Term:
        """A new call of the same operator with the same attributes and, by default, type."""
        made = Term(self.kind, inputs, self.op, None, self.template, self.node or self.replaces)
        made.type = result or self.type
        return made


def constant(value: Value) -> Term:
    if isinstance(value, tuple):
        return tuple_of([constant(field) for field in value])
    made = Term(Kind.CONSTANT)
    made.value = np.asarray(value)
    made.type = TensorType(made.value.shape, made.value.dtype.name)
    return made


def tuple_of(fields: Sequence[Term]) -> Term:
    made = Term(Kind.TUPLE, tuple(fields))
    made.type = tuple(field.type for field in fields)
    return made


def item(source: Term, index: int) -> Term:
    assert isinstance(source.type, tuple)
    made = Term(Kind.ITEM, (source,))
    made.index, made.type = index, source.type[index]
    return made


def call(make: Callable[..., Any], *inputs: Term, result: Type = None, **attrs: Any) -> Term:
    """The call `make(*inputs, **attrs)`. Giving its type as `result` saves inferring it."""
    expr = make(*(relay.Var("input") for _ in inputs), **attrs)
    if isinstance(expr, relay.expr.TupleWrapper):
        expr = expr.astuple()
    op = str(expr.op.name)
    made = Term(Kind.CALL, inputs, op, None, Node(expr, Kind.CALL, (), op))
    if result is not None:
        made.type = result
    return made


def elementwise(op: str, *inputs: Term) -> Term:
    """A call without attributes whose result has its inputs' dtype."""
    made = Term(Kind.CALL, inputs, op)
    shape = broadcast_shapes(*(source.shape for source in inputs))
    made.type = TensorType(shape, inputs[0].tensor.dtype)
    return made


def reshape(data: Term, shape: Sequence[int]) -> Term:
    if data.shape == tuple(shape):
        return data
    if data.is_array:
        return constant(data.value.reshape(shape))
    result = TensorType(tuple(shape), data.tensor.dtype)
    return call(free_calls.reshape, data, result=result, shape=shape, dtype=result.dtype)


def inferred_type(term: Term) -> Type:
    """The type that TVM gives a call, tuple or item on its present inputs, if all are static."""
    if term.kind is Kind.TUPLE:
        return tuple(field.type for field in term.inputs)
    if term.kind is Kind.ITEM:
        fields = term.inputs[0].type
        return fields[term.index] if isinstance(fields, tuple) else None
    if term.op is None or not all(is_static(source.type) for source in term.inputs):
        return None
    stand_ins = [relay.Var("input", _relay_type(source.type)) for source in term.inputs]
    return graph.read_type(relay.transform.InferTypeLocal(_new_call(term, stand_ins, None)))


def to_relay(result: Term) -> relay.Expr:
    """The expression of a term. Whatever did not change is the very same object as before."""
    return Mutator().mutate(result)


def _new_call(term: Term, inputs: list[relay.Expr], span: relay.Span | None) -> relay.Call:
    attrs = term.template.expr.attrs if term.template else None
    return relay.Call(relay.op.get(term.op), inputs, attrs, None, span)


def _relay_type(value_type: Type) -> tvm.ir.Type:
    if isinstance(value_type, tuple):
        return relay.TupleType([_relay_type(member) for member in value_type])
    assert value_type is not None
    return relay.TensorType(value_type.shape, value_type.dtype)
