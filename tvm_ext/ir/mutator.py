"""The one way to rebuild a whole graph. TVM's own mutator overflows the stack at depth 3,300."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from tvm import relay

from tvm_ext.ir.graph import Graph, Node

Made = TypeVar("Made")
Step = TypeVar("Step", bound=Hashable)
Rule = Callable[[Node, list[relay.Expr]], relay.Expr | None]


class Mutator(relay.ExprMutator, Generic[Made]):
    """An `ExprMutator` that does not recurse, and leaves what did not change the same object.

    Each node that the result needs is rebuilt once, after its sources. A subclass may make
    something other than an expression of a node; `finish` then turns the last one into Relay.
    """

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[Any, Made] = {}  # of the nodes whose users are still to come

    def visit(self, expr: relay.Expr) -> relay.Expr:
        return self.mutate(Graph.of(expr).result)

    def mutate(self, result: Any) -> relay.Expr:
        order = dict(post_order(result, self.sources))
        uses = Counter(source for sources in order.values() for source in sources)
        made = self.made
        for node, sources in order.items():
            made[node] = self.rebuild(node, [made[source] for source in sources])
            for source in sources:
                uses[source] -= 1
                if not uses[source]:
                    del made[source]  # frees the values along a folded chain
        return self.finish(made.pop(result))

    def sources(self, node: Any) -> Sequence[Any]:
        """What the node's replacement is made from."""
        return node.inputs

    def rebuild(self, node: Any, inputs: list[Made]) -> Made:
        return node.with_inputs(inputs)

    def finish(self, result: Made) -> relay.Expr:
        return result


def post_order(
    result: Step, sources_of: Callable[[Step], Sequence[Step]]
) -> Iterator[tuple[Step, Sequence[Step]]]:
    """Each step that the result needs, with its sources, after them."""
    seen: set[Step] = set()
    stack: list[tuple[Step, Sequence[Step] | None]] = [(result, None)]
    while stack:
        step, sources = stack.pop()
        if sources is not None:
            yield step, sources
        elif step not in seen:
            seen.add(step)
            stack.append((step, sources := sources_of(step)))
            stack.extend((source, None) for source in reversed(sources))


class _Rewriter(Mutator[relay.Expr]):
    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self._rule = rule

    def rebuild(self, node: Node, inputs: list[relay.Expr]) -> relay.Expr:
        replacement = self._rule(node, inputs)
        return node.with_inputs(inputs) if replacement is None else replacement


def rewrite(graph: Graph, rule: Rule) -> relay.Expr:
    """Rebuild bottom-up. `rule` gets each node and its new inputs; None keeps the node."""
    return _Rewriter(rule).mutate(graph.result)
