"""Finding the constants and the subexpressions that are exactly equal."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, Node, address
from tvm_ext.ir.operators import RESHAPES, is_pure
from tvm_ext.simplify.terms import Term

Scope = tuple[tuple[Node, int], ...]  # the branches and closures around a node, outermost first

_SAMPLES = 32


class _Table:
    """Terms by a cheap key; the costly exact key is made, once, only for those that collide."""

    def __init__(self, exact_key: Callable[[Term], Hashable]) -> None:
        self._exact_key = exact_key
        self._entries: dict[Hashable, Term | dict[Hashable, Term]] = {}

    def first_like(self, term: Term, cheap_key: Hashable) -> Term:
        entry = self._entries.setdefault(cheap_key, term)
        if entry is term:
            return term
        if isinstance(entry, Term):
            entry = self._entries[cheap_key] = {self._exact_key(entry): entry}
        return entry.setdefault(self._exact_key(term), term)


class ConstantPool:
    """Gives one term for all constants of the same dtype, shape and bytes."""

    def __init__(self) -> None:
        self._table = _Table(lambda term: hashlib.sha256(_bytes(term).data).digest())
        self._kept: set[Term] = set()

    def shared(self, term: Term) -> Term:
        if term in self._kept:
            return term
        data = _bytes(term)
        # An odd step samples every byte position of the elements.
        sample = data[:: data.size // _SAMPLES | 1].tobytes()
        first = self._table.first_like(term, (term.type, sample))
        self._kept.add(first)
        return first


def _bytes(term: Term) -> np.ndarray:
    stored = term.store()
    if term.is_array:
        return term.value.reshape(-1).view(np.uint8)
    return np.frombuffer(tvm.runtime.save_param_dict({"": stored.data}), np.uint8)


class Subexpressions:
    """Gives one term for all calls, tuples and items that agree in inputs and attributes."""

    def __init__(self) -> None:
        self._table = _Table(_attributes)

    def shared(self, term: Term, scope: Scope) -> Term:
        if term.kind in (Kind.TUPLE, Kind.ITEM) or (term.op and is_pure(term.op)):
            root = "reshape" if term.op in RESHAPES else term.op or term.kind
            return self._table.first_like(term, (root, term.inputs, scope))
        return term


def _attributes(term: Term) -> Hashable:
    if term.kind is Kind.ITEM:
        return term.index
    if term.op in RESHAPES and term.is_static:
        return term.type  # however the shape is spelled
    return term.op, _exactly(tuple(term.attrs.items()))


def _exactly(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(_exactly(member) for member in value)
    if isinstance(value, float):
        return float, value.hex()
    if isinstance(value, tvm.Object):
        return tvm.Object, address(value)
    return value


def scopes(graph: Graph) -> dict[Node, Scope]:
    """Where each node is evaluated; empty for a flat graph.

    Merging across branches would hoist an operator out of the condition that guards it.
    """
    if all(node.kind is not Kind.OTHER for node in graph.nodes):
        return {}
    found: dict[Node, Scope] = {graph.result: ()}
    for node in reversed(graph.nodes):
        for position, source in enumerate(node.inputs):
            scope = found[node]
            is_branch = position > 0 and isinstance(node.expr, relay.If | relay.Match)
            if is_branch or isinstance(node.expr, relay.Function):
                scope = (*scope, (node, position))
            other = found.get(source, scope)
            while other[: len(scope)] != scope:
                scope = scope[:-1]
            found[source] = scope
    return found
