"""Seeing a Relay function as plain data flow: through lets, tuples and scopes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tvm import relay

from tvm_ext.ir.composites import composite_name
from tvm_ext.ir.graph import Graph, Kind, Node, address
from tvm_ext.ir.lets import LetSubstitution, let_values
from tvm_ext.ir.operators import is_stateful
from tvm_ext.partition.inline import BEGIN, END
from tvm_ext.partition.phases import Problem


def straightened(graph: Graph) -> relay.Expr:
    """The graph without what only hides edges: pure lets, (a, b).0, and the host's annotations."""
    pure: set[Node] = set()
    for node in graph.nodes:
        if _is_pure(node) and pure.issuperset(node.inputs):
            pure.add(node)
    lets = {var: value for var, value in let_values(graph).items() if value in pure}
    # A value that moved into a closure would be computed again at each call.
    pinned = _captured_or_called(graph) if lets else set()
    values = {var: value for var, value in lets.items() if var not in pinned}

    class Straightening(LetSubstitution):
        def rebuild(self, node: Node, inputs: list[relay.Expr]) -> relay.Expr:
            if node.kind is Kind.ITEM and node in pure and isinstance(inputs[0], relay.Tuple):
                return inputs[0].fields[node.index]
            if node.op in (BEGIN, END) and node.attrs["compiler"] == "default":
                return inputs[0]
            return super().rebuild(node, inputs)

    return Straightening(values).mutate(graph.result)


def _is_pure(node: Node) -> bool:
    if node.kind is Kind.CALL:
        return not is_stateful(node.op) if node.op else composite_name(node) is not None
    return node.kind is not Kind.OTHER


def _captured_or_called(graph: Graph) -> set[int]:
    closures = [n.expr for n in graph.nodes if isinstance(n.expr, relay.Function)]
    callees = [n.expr.op for n in graph.calls() if n.op is None]
    return {address(var) for expr in closures + callees for var in relay.analysis.free_vars(expr)}


def already_annotated(graph: Graph) -> set[Node]:
    """The nodes between an earlier pass's `compiler_begin` and `compiler_end`."""
    inside: set[Node] = set()
    for node in graph.nodes:
        if node.op == BEGIN or (node.op != END and not inside.isdisjoint(node.inputs)):
            inside.add(node)
    return inside


def leaves(*nodes: Node) -> Iterator[Node]:
    """The nodes themselves, with each tuple literal replaced by its fields."""
    stack = list(reversed(nodes))
    while stack:
        node = stack.pop()
        if node.kind is Kind.TUPLE:
            stack.extend(reversed(node.inputs))
        else:
            yield node


def producer(node: Node) -> Node:
    """The node whose result this one is, or is a field of."""
    while node.kind is Kind.ITEM and node.inputs[0].kind is not Kind.TUPLE:
        node = node.inputs[0]
    return node


@dataclass(eq=False)
class Scope:
    """Nodes that run together or not at all: a function's body, a branch, or a let's body."""

    parent: Scope | None = None
    owner: Node | None = None  # the If, Let, Match or closure in the parent scope
    depth: int = 0
    sources: dict[Node, list[Node]] = field(default_factory=dict)  # in the order of the graph

    def problem(self, targets: Mapping[Node, str]) -> Problem:
        number = {node: index for index, node in enumerate(self.sources)}
        return Problem(
            [sorted({number[source] for source in sources}) for sources in self.sources.values()],
            [targets.get(node) for node in self.sources],
        )


def scopes(graph: Graph) -> list[Scope]:
    """Each computation in the innermost scope that holds all its uses. No region spans two."""
    scope_of = {graph.result: Scope()}
    for node in reversed(graph.nodes):
        for position, source in enumerate(node.inputs):
            if source.kind in (Kind.VAR, Kind.CONSTANT):
                continue
            scope = scope_of[node]
            if _opens_scope(node, position):
                scope = Scope(scope, node, scope.depth + 1)
            scope_of[source] = _common(scope, scope_of.get(source, scope))

    steps = [
        node
        for node in graph.nodes
        if node.kind not in (Kind.VAR, Kind.CONSTANT, Kind.TUPLE) and producer(node) is node
    ]
    for node in steps:
        scope_of[node].sources[node] = []
    for node in steps:
        for source in map(producer, leaves(*node.inputs)):
            if source.kind in (Kind.VAR, Kind.CONSTANT):
                continue
            # Seen from outside, a use inside a branch is a use by the If.
            user, scope, outer = node, scope_of[node], scope_of[source]
            while scope.depth > outer.depth and scope.parent and scope.owner:
                user, scope = scope.owner, scope.parent
            if scope is outer:
                scope.sources[user].append(source)
    return list(dict.fromkeys(scope_of[node] for node in steps))


def _opens_scope(node: Node, position: int) -> bool:
    if isinstance(node.expr, relay.If | relay.Let | relay.Match):
        return position > 0
    return isinstance(node.expr, relay.Function)


def _common(a: Scope, b: Scope) -> Scope:
    while a is not b:
        if a.depth < b.depth:
            a, b = b, a
        assert a.parent is not None
        a = a.parent
    return a
