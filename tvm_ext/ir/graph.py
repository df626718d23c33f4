"""A Relay expression, read once into Python objects.

Every attribute of a TVM object costs a foreign call, and TVM's own visitors recurse. Passes
therefore read a `Graph`, decide on it, and rebuild only what changed.
"""

from __future__ import annotations

import enum
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir.sizes import is_free, most, read_extent


class Kind(enum.Enum):
    VAR = enum.auto()
    CONSTANT = enum.auto()
    CALL = enum.auto()
    TUPLE = enum.auto()
    ITEM = enum.auto()
    OTHER = enum.auto()  # Let, If, closures, references, Match, global names


@dataclass(frozen=True)
class TensorType:
    """A tensor whose shape is known at compile time: as numbers, or as sizes of free dimensions."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_free(self) -> bool:
        return is_free(*self.shape)

    @property
    def size_bytes(self) -> int:
        """At the bounds of the free dimensions."""
        return most(self.true_bytes)

    @property
    def true_bytes(self) -> int:
        dtype = tvm.DataType(self.dtype)
        return self.elements * ((dtype.bits * dtype.lanes + 7) // 8)


DYNAMIC = -1  # an extent that is known only at run time
# None stands for everything else: dynamic shapes, functions, references, ADTs.
Type = TensorType | tuple["Type", ...] | None


def is_static(value_type: Type) -> bool:
    if isinstance(value_type, tuple):
        return all(is_static(member) for member in value_type)
    return value_type is not None


def has_free_extents(value_type: Type) -> bool:
    if isinstance(value_type, tuple):
        return any(has_free_extents(member) for member in value_type)
    return value_type is not None and value_type.is_free


class Expression:
    """What the readers of `ir/` take: a `Node`, or what a rewrite makes in its place."""

    kind: Kind
    op: str | None
    inputs: Sequence[Expression]

    @cached_property
    def type(self) -> Type:
        raise NotImplementedError

    @cached_property
    def attrs(self) -> dict[str, Any]:
        """A CALL's attributes as plain Python values; arrays become tuples."""
        raise NotImplementedError

    @cached_property
    def index(self) -> int:
        """The field that an ITEM takes."""
        raise NotImplementedError

    @cached_property
    def value(self) -> np.ndarray:
        """A CONSTANT's data, as a read-only view where TVM allows one."""
        raise NotImplementedError

    @property
    def tensor(self) -> TensorType:
        """The type of what is known to be a static tensor."""
        assert isinstance(self.type, TensorType), self
        return self.type

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def is_static(self) -> bool:
        """Whether the shapes of the result and of every input are fixed."""
        return is_static(self.type) and all(is_static(source.type) for source in self.inputs)

    @property
    def is_free(self) -> bool:
        """Whether the shape of the result or of an input has a free dimension."""
        return any(has_free_extents(value.type) for value in (self, *self.inputs))


@dataclass(eq=False, repr=False)
class Node(Expression):
    """One expression. Calls of functions have `op` None, and only their arguments as inputs."""

    expr: relay.Expr
    kind: Kind
    inputs: tuple[Node, ...]
    op: str | None = None
    users: list[Node] = field(default_factory=list)  # one entry per use

    @cached_property
    def type(self) -> Type:
        return read_type(self.expr._checked_type_)

    @cached_property
    def attrs(self) -> dict[str, Any]:
        attrs = self.expr.attrs if self.kind is Kind.CALL else None
        if attrs is None:
            return {}
        if isinstance(attrs, tvm.ir.DictAttrs):
            return {str(key): plain(value) for key, value in attrs.items()}
        if (names := _ATTRIBUTE_NAMES.get(self.op)) is None or self.op is None:
            fields = tvm.ir._ffi_api.AttrsListFieldInfo(attrs)
            names = _ATTRIBUTE_NAMES[self.op] = [str(info.name) for info in fields]
        return {key: plain(attrs.__getattr__(key)) for key in names}

    @cached_property
    def index(self) -> int:
        return int(self.expr.index)

    @cached_property
    def layer(self) -> str:
        """The model's own name for the layer that this came from, or "" if it has none."""
        source = getattr(self.expr.span, "source_name", None)
        return "" if source is None else str(source.name)

    @cached_property
    def value(self) -> np.ndarray:
        return array_view(self.expr.data)

    def with_inputs(self, inputs: Sequence[relay.Expr]) -> relay.Expr:
        """This expression on other inputs, with its span and attributes; itself if unchanged."""
        if all(same(new, old.expr) for new, old in zip(inputs, self.inputs, strict=True)):
            return self.expr
        return _rebuild(self.expr, list(inputs))

    def __repr__(self) -> str:
        return f"<{self.op or self.kind.name} {self.type}>"


class Graph:
    """The nodes of an expression, inputs before users. The last one is the result.

    Let, If, Match and closures are OTHER nodes whose inputs are their parts, so a pass reaches
    the operators inside them. Primitive, composite and external functions are not entered.
    """

    def __init__(self, expr: relay.Expr) -> None:
        self.nodes: list[Node] = []
        known: dict[int, Node] = {}
        stack: list[tuple[relay.Expr, list[relay.Expr] | None]] = [(expr, None)]
        while stack:
            current, parts = stack.pop()
            if parts is not None:
                node = _make_node(current, tuple(known[address(part)] for part in parts))
                known[address(current)] = node
                self.nodes.append(node)
            elif address(current) not in known:
                parts = _parts(current)
                stack.append((current, parts))
                stack.extend((part, None) for part in reversed(parts))

    @staticmethod
    def of(expr: relay.Expr) -> Graph:
        """The graph of an expression. A typed one is read once for as long as its graph is held."""
        if (graph := _HELD.get(address(expr))) is None:
            graph = Graph(expr)
            if expr._checked_type_ is not None:  # the graph holds it, so the address stays its own
                _HELD[address(expr)] = graph
        return graph

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    def calls(self, *ops: str) -> list[Node]:
        """The calls of the named operators, or all calls."""
        return [n for n in self.nodes if n.kind is Kind.CALL and (not ops or n.op in ops)]


def address(tvm_object: tvm.Object) -> int:
    """The identity of a TVM object while it lives; its Python wrappers come and go."""
    return tvm_object.handle.value


def same(a: tvm.Object, b: tvm.Object) -> bool:
    return a is b or address(a) == address(b)


def is_sealed(function: relay.Function) -> bool:
    """Whether fusion or a back end has already claimed this function's body."""
    attrs = function.attrs
    return attrs is not None and any(key in attrs for key in ("Primitive", "Composite", "Compiler"))


def members(array: tvm.ir.Array) -> list[Any]:
    """`list(array)`, which would ask for the length at every step and end in an exception."""
    return [tvm.runtime._ffi_api.ArrayGetItem(array, i) for i in range(len(array))]


def read_type(relay_type: tvm.ir.Type | None) -> Type:
    if isinstance(relay_type, relay.TensorType):
        return _read_tensor_type(relay_type)
    if isinstance(relay_type, relay.TupleType):
        return tuple(read_type(member) for member in members(relay_type.fields))
    return None


def _read_tensor_type(relay_type: relay.TensorType) -> TensorType | None:
    """A model has few distinct types. Finding one takes two foreign calls, reading it a dozen."""
    key = _structural_hash(relay_type, False)
    if (known := _TYPES.get(key)) and _structural_equal(relay_type, known[0], False, False):
        return known[1]
    extents: list[Any] = [*map(read_extent, members(relay_type.shape))]
    if None in extents:
        return None
    found = TensorType(tuple(extents), str(relay_type.dtype))
    if len(_TYPES) >= _MOST_TYPES:
        _TYPES.clear()
    if not found.is_free:
        _TYPES[key] = relay_type, found
    return found


def plain(value: Any) -> Any:
    """An attribute value as Python's own int, float, str or tuple, where there is one."""
    if isinstance(value, tvm.ir.Array):
        return tuple(plain(member) for member in members(value))
    if isinstance(value, tvm.tir.IntImm | tvm.tir.FloatImm | tvm.tir.StringImm):
        return value.value
    if isinstance(value, tvm.tir.PrimExpr) and (size := read_extent(value)) is not None:
        return size
    return str(value) if isinstance(value, str) else value


def array_view(array: tvm.nd.NDArray) -> np.ndarray:
    if array.dtype not in _VIEWABLE or array.device != tvm.cpu() or 0 in array.shape:
        return array.numpy()
    view = np.from_dlpack(array)
    view.flags.writeable = False
    return view


def constant(value: Any, dtype: str | None = None) -> relay.Constant:
    """A Relay constant of exactly this array's dtype; `relay.const` narrows 64-bit ones."""
    return relay.Constant(tvm.nd.array(np.asarray(value, dtype, order="C")))


_VIEWABLE = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)} | {
    f"float{bits}" for bits in (16, 32, 64)
}
_HELD: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()
_ATTRIBUTE_NAMES: dict[str | None, list[str]] = {}  # by operator
_OPERATORS: dict[int, tuple[tvm.ir.Op, str]] = {}  # by address
_TYPES: dict[int, tuple[relay.TensorType, TensorType]] = {}  # by structural hash
_MOST_TYPES = 1024
_structural_hash = tvm.get_global_func("node.StructuralHash")
_structural_equal = tvm.get_global_func("node.StructuralEqual")
_KINDS = {
    relay.Var: Kind.VAR,
    relay.Constant: Kind.CONSTANT,
    relay.Call: Kind.CALL,
    relay.Tuple: Kind.TUPLE,
    relay.TupleGetItem: Kind.ITEM,
}
_PART_NAMES = {
    relay.TupleGetItem: ("tuple_value",),
    relay.Let: ("value", "body"),
    relay.If: ("cond", "true_branch", "false_branch"),
    relay.RefCreate: ("value",),
    relay.RefRead: ("ref",),
    relay.RefWrite: ("ref", "value"),
}


def _make_node(expr: relay.Expr, inputs: tuple[Node, ...]) -> Node:
    node = Node(expr, _KINDS.get(type(expr), Kind.OTHER), inputs)
    if node.kind is Kind.CALL and isinstance(op := expr.op, tvm.ir.Op):
        if address(op) not in _OPERATORS:
            _OPERATORS[address(op)] = op, str(op.name)
        node.op = _OPERATORS[address(op)][1]
    for source in inputs:
        source.users.append(node)
    return node


def _parts(expr: relay.Expr) -> list[relay.Expr]:
    if isinstance(expr, relay.Call):
        return members(expr.args)
    if isinstance(expr, relay.Tuple):
        return members(expr.fields)
    if isinstance(expr, relay.Function):
        return [] if is_sealed(expr) else [expr.body]
    if isinstance(expr, relay.Match):
        return [expr.data, *(clause.rhs for clause in expr.clauses)]
    return [getattr(expr, name) for name in _PART_NAMES.get(type(expr), ())]


def _rebuild(expr: relay.Expr, parts: list[relay.Expr]) -> relay.Expr:
    if isinstance(expr, relay.Call):
        # An operator's type arguments are its old input types; inference fills them in again.
        type_args = None if isinstance(op := expr.op, tvm.ir.Op) else expr.type_args
        return relay.Call(op, parts, expr.attrs, type_args, expr.span)
    if isinstance(expr, relay.Tuple):
        return relay.Tuple(parts, expr.span)
    if isinstance(expr, relay.TupleGetItem):
        return relay.TupleGetItem(parts[0], expr.index, expr.span)
    if isinstance(expr, relay.Let):
        return relay.Let(expr.var, *parts, expr.span)
    if isinstance(expr, relay.Function):
        return with_body(expr, parts[0])
    if isinstance(expr, relay.Match):
        pairs = zip(expr.clauses, parts[1:], strict=True)
        clauses = [relay.Clause(clause.lhs, rhs) for clause, rhs in pairs]
        return relay.Match(parts[0], clauses, expr.complete)
    return type(expr)(*parts, expr.span)


def with_body(function: relay.Function, body: relay.Expr) -> relay.Function:
    """The function with another body; its signature, attributes and span stay."""
    if same(body, function.body):
        return function
    # TVM takes two spellings of one size for two types.
    result = None if has_free_extents(read_type(function.ret_type)) else function.ret_type
    return relay.Function(
        function.params, body, result, function.type_params, function.attrs, function.span
    )
