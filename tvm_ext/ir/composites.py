"""Composite functions: groups of operators that the passes see as one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, Node, address
from tvm_ext.ir.mutator import Mutator, Rule, rewrite

HIDDEN = "tvm_ext_hidden.operator"  # a composite of no back end, which only shields its body


@dataclass(frozen=True, eq=False)
class Composite:
    """A function, and the nodes of a graph that it takes and stands for."""

    function: relay.Function
    inputs: list[Node]
    results: Sequence[Node]

    @staticmethod
    def of(
        nodes: Sequence[Node],
        attrs: Mapping[str, Any],
        *,
        results: Sequence[Node] = (),
        holds_constants: bool = False,
    ) -> "Composite":
        """Of nodes in order, of which only `results` are used elsewhere; by default, the last."""
        inner: dict[Node, relay.Expr] = {}
        params: dict[Node, relay.Var] = {}

        def value(source: Node) -> relay.Expr:
            if source not in inner:
                if source.kind is Kind.TUPLE:
                    inner[source] = source.with_inputs([value(field) for field in source.inputs])
                elif source.kind is Kind.CONSTANT and holds_constants:
                    inner[source] = source.expr
                else:
                    inner[source] = params[source] = relay.Var("input", source.expr.checked_type)
            return inner[source]

        for node in nodes:
            inner[node] = node.with_inputs([value(source) for source in node.inputs])
        values = [inner[node] for node in results or nodes[-1:]]
        body = values[0] if len(values) == 1 else relay.Tuple(values)
        # PartitionedFromPattern keeps TVM's patterns out of the body.
        made = tvm.ir.make_node("DictAttrs", **attrs, PartitionedFromPattern="")
        function = relay.Function(list(params.values()), body, attrs=made)
        return Composite(function, list(params), results or nodes[-1:])


def hidden(*nodes: Node, attrs: Mapping[str, str] | None = None) -> Composite:
    return Composite.of(nodes, {"Composite": HIDDEN, **(attrs or {})})


def merged(graph: Graph, composites: Sequence[Composite]) -> relay.Expr:
    """The graph with a call of each composite in place of its results."""
    return _Merging(composites).mutate(graph.result) if composites else graph.result.expr


def applied(
    function: relay.Function, arguments: Sequence[relay.Expr], rule: Rule = lambda *_: None
) -> relay.Expr:
    """The function's body on these arguments, rewritten by `rule` on the way."""
    bound = {address(var): value for var, value in zip(function.params, arguments, strict=True)}
    return rewrite(
        Graph(function.body),
        lambda node, inputs: (
            bound.get(address(node.expr)) if node.kind is Kind.VAR else rule(node, inputs)
        ),
    )


def revealed(graph: Graph) -> relay.Expr:
    """The graph with the hidden operators back in it."""

    def reveal(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
        return applied(node.expr.op, inputs) if composite_name(node) == HIDDEN else None

    return rewrite(graph, reveal)


def attribute(function: relay.Expr, key: str) -> str | None:
    """A text attribute of what may be a Relay function."""
    if not isinstance(function, relay.Function) or function.attrs is None:
        return None
    return str(function.attrs[key]) if key in function.attrs else None


def composite_name(node: Node) -> str | None:
    """The name of the composite function that a node calls, as in "my_npu.conv_relu"."""
    is_function_call = node.kind is Kind.CALL and node.op is None
    return attribute(node.expr.op, "Composite") if is_function_call else None


def operators(node: Node) -> list[Node]:
    """The operator calls that a node stands for: itself, or those in its composite function."""
    if composite_name(node) is None:
        return [node] if node.op else []
    return [inner for call in Graph(node.expr.op.body).calls() for inner in operators(call)]


def from_constants(graph: Graph) -> set[Node]:
    """The nodes that depend on no variable."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.kind not in (Kind.VAR, Kind.OTHER) and found.issuperset(node.inputs):
            found.add(node)
    return found


class _Merging(Mutator[relay.Expr]):
    """Calls each composite in place of its results. It is a step between those and its inputs."""

    def __init__(self, composites: Sequence[Composite]) -> None:
        super().__init__()
        self._makers = {node: composite for composite in composites for node in composite.results}

    def sources(self, step: Node | Composite) -> Sequence[Node | Composite]:
        return [self._makers[step]] if step in self._makers else step.inputs

    def rebuild(self, step: Node | Composite, inputs: list[relay.Expr]) -> relay.Expr:
        if isinstance(step, Composite):
            return relay.Call(step.function, inputs, span=step.results[-1].expr.span)
        if step not in self._makers:
            return step.with_inputs(inputs)
        results = self._makers[step].results
        if len(results) == 1:
            return inputs[0]
        return relay.TupleGetItem(inputs[0], results.index(step))
