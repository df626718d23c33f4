"""Matching a `DFPattern` as TVM does, in time that does not depend on the size of the graph.

TVM's matcher indexes everything upstream of an expression, and infers the types of all of it for
each test of a type, shape or dtype.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import tvm
from tvm import relay
from tvm.relay import dataflow_pattern as patterns
from tvm.relay.dataflow_pattern import CallPattern, DFPattern

from tvm_ext.ir.graph import Kind, members

Root = str | Kind  # an operator's name, or a kind; Kind.CALL stands for every operator
Subject = Any  # an `Expression`, or the name of a call's operator
Bound = dict["Pattern", Subject]
_WRAPPERS = (
    patterns.AttrPattern,
    patterns.TypePattern,
    patterns.ShapePattern,
    patterns.DataTypePattern,
)


class NeedsTvm(Exception):
    """The pattern has a part that only TVM's matcher knows, such as a dominator."""


class Pattern:
    """A `DFPattern`, read once. A part that occurs twice is one object, and matches one subject."""

    def __init__(self, source: DFPattern, known: dict[DFPattern, "Pattern"]) -> None:
        known[source] = self
        self.source, self._known = source, known
        self.parts: list[Pattern] = []
        self.is_open = False  # a call or tuple of any arguments
        self._test = self._read(source)

    @staticmethod
    def of(source: DFPattern, known: dict[DFPattern, "Pattern"] | None = None) -> "Pattern":
        known = {} if known is None else known
        return known.get(source) or Pattern(source, known)

    def match(self, subject: Subject, bound: Bound) -> bool:
        """On success, `bound` has gained what each part matched."""
        if self in bound:
            return bound[self] == subject
        mark = len(bound)
        if self._test(subject, bound):
            bound[self] = subject
            return True
        _forget(bound, mark)
        return False

    def roots(self) -> list[Root] | None:
        """What a match can be; None if it can be anything."""
        source = self.source
        if isinstance(source, patterns.AltPattern):
            left, right = (part.roots() for part in self.parts)
            return left and right and left + right
        if isinstance(source, CallPattern):
            names = self.parts[0].roots() or [Kind.CALL]
            return [*names, *(op for op, _ in self._regrouped)]
        if isinstance(source, _WRAPPERS):
            return self.parts[0].roots()
        if isinstance(source, patterns.ExprPattern) and isinstance(source.expr, tvm.ir.Op):
            return [str(source.expr.name)]
        kind = {patterns.TuplePattern: Kind.TUPLE, patterns.TupleGetItemPattern: Kind.ITEM}
        return [kind[type(source)]] if type(source) in kind else None

    def _read(self, source: DFPattern) -> Callable[[Subject, Bound], bool]:
        def read(*parts: DFPattern) -> list[Pattern]:
            self.parts += [Pattern.of(part, self._known) for part in parts]
            return self.parts

        if isinstance(source, patterns.AltPattern):
            left, right = read(source.left, source.right)
            return lambda x, bound: left.match(x, bound) or right.match(x, bound)
        if isinstance(source, CallPattern):
            self.is_open = source.args is None
            read(source.op, *members(source.args or []))
            return self._call
        if isinstance(source, patterns.TuplePattern):
            self.is_open = source.fields is None
            fields = read(*members(source.fields or []))
            return lambda x, bound: _is(x, Kind.TUPLE) and self._inputs(fields, x, bound)
        if isinstance(source, patterns.TupleGetItemPattern):
            (whole,), index = read(source.tuple), source.index
            return lambda x, bound: (
                _is(x, Kind.ITEM) and index in (-1, x.index) and whole.match(x.inputs[0], bound)
            )
        if isinstance(source, _WRAPPERS):
            (inner,) = read(source.pattern)
            return lambda x, bound: inner.match(x, bound) and _has(source, x)
        holds = _leaf(source)
        return lambda x, _: holds(x)

    def _inputs(self, parts: list["Pattern"], subject: Subject, bound: Bound) -> bool:
        mark, pairs = len(bound), zip(parts, subject.inputs, strict=False)
        if self.is_open or (
            len(parts) == len(subject.inputs) and all(part.match(x, bound) for part, x in pairs)
        ):
            return True
        _forget(bound, mark)
        return False

    def _call(self, subject: Subject, bound: Bound) -> bool:
        if isinstance(subject, str) or subject.op is None:
            return False
        callee, *arguments = self.parts
        if callee.match(subject.op, bound):
            return self._inputs(arguments, subject, bound) or (
                self._operator in ("add", "multiply")
                and self._inputs(arguments[::-1], subject, bound)
            )
        return any(
            subject.op == op
            and any(source.op == self._operator for source in subject.inputs)
            and Pattern.of(variant, self._known).match(subject, bound)
            for op, variant in self._regrouped
        )

    @functools.cached_property
    def _operator(self) -> str | None:
        """Of a call of exactly one operator."""
        callee = self.parts[0].source if isinstance(self.source, CallPattern) else None
        is_exact = isinstance(callee, patterns.ExprPattern) and isinstance(callee.expr, tvm.ir.Op)
        return str(callee.expr.name) if callee is not None and is_exact else None

    @functools.cached_property
    def _regrouped(self) -> list[tuple[str, DFPattern]]:
        """TVM takes (a * b) / c and a * (b / c) for each other. Each variant, with its operator."""
        if self._operator not in ("multiply", "divide") or len(self.parts) != 3:
            return []
        own, left, right = self.parts
        if self._operator == "divide" and left._operator == "multiply" and len(left.parts) == 3:
            times, a, b = (part.source for part in left.parts)
            return [
                ("multiply", CallPattern(times, [y, CallPattern(own.source, [x, right.source])]))
                for x, y in ((a, b), (b, a))
            ]
        for quotient, other in ((left, right), (right, left)):
            if (
                self._operator == "multiply"
                and quotient._operator == "divide"
                and len(quotient.parts) == 3
            ):
                over, a, c = (part.source for part in quotient.parts)
                return [
                    ("divide", CallPattern(over, [CallPattern(own.source, [a, other.source]), c]))
                ]
        return []


def _forget(bound: Bound, mark: int) -> None:
    while len(bound) > mark:
        bound.popitem()


def _is(subject: Subject, kind: Kind) -> bool:
    return not isinstance(subject, str) and subject.kind is kind


def _leaf(source: DFPattern) -> Callable[[Subject], bool]:
    if isinstance(source, patterns.WildcardPattern) and not _is_redirected(source):
        return lambda _: True
    if isinstance(source, patterns.ConstantPattern):
        return lambda x: _is(x, Kind.CONSTANT)
    if isinstance(source, patterns.VarPattern):
        return lambda x: _is(x, Kind.VAR) and str(source.name) in ("", x.expr.name_hint)
    if not isinstance(source, patterns.ExprPattern):
        raise NeedsTvm
    if isinstance(expr := source.expr, tvm.ir.Op):
        name = str(expr.name)
        return lambda x: x == name
    return lambda x: not isinstance(x, str) and tvm.ir.structural_equal(expr, x.expr)


def _is_redirected(wildcard: DFPattern) -> bool:
    """Python cannot read the redirection, but a plain wildcard matches, and binds only itself."""
    sizes = []

    def note(pre: relay.Expr, post: relay.Expr, node_map: tvm.ir.Map) -> relay.Expr:
        sizes.append(len(node_map))
        return post

    call = patterns.is_op("exp")(wildcard)
    probe = SimpleNamespace(pattern=call, callback=note, require_type=False, rewrite_once=True)
    patterns.rewrite([probe], relay.exp(relay.const(0.0)))
    return sizes != [3]  # with the call and its operator


def _has(source: DFPattern, subject: Subject) -> bool:
    """Whether a node has the attributes, type, shape or dtype that the pattern asks for."""
    if isinstance(source, patterns.AttrPattern):
        if isinstance(subject, str):
            bare = relay.op.get(subject)
        elif subject.op:
            bare = relay.Call(subject.expr.op, [], subject.expr.attrs)
        else:
            return False
        return bool(patterns.AttrPattern(patterns.wildcard(), source.attrs).match(bare))
    if isinstance(subject, str):
        return False
    own = subject.expr.checked_type
    if isinstance(source, patterns.TypePattern):
        return tvm.ir.structural_equal(source.type, own)
    if not isinstance(own, relay.TensorType):
        return False
    if isinstance(source, patterns.ShapePattern):
        return tvm.ir.structural_equal(source.shape, own.shape)
    return str(source.dtype) == str(own.dtype)
