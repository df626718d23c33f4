"""The link from a variable to its value, which a `Graph` does not hold."""

from collections.abc import Mapping, Sequence

from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, Node, address
from tvm_ext.ir.mutator import Mutator


def let_values(graph: Graph) -> dict[int, Node]:
    """The node that each `let` binds, by the address of its variable."""
    lets = [node for node in graph.nodes if isinstance(node.expr, relay.Let)]
    return {address(node.expr.var): node.inputs[0] for node in lets}


class LetSubstitution(Mutator[relay.Expr]):
    """let v = value in body -> body, with the value for v, for the given ones of `let_values`."""

    def __init__(self, values: Mapping[int, Node]) -> None:
        super().__init__()
        self._values = values

    def sources(self, node: Node) -> Sequence[Node]:
        substitute = self._substitute(node)
        return node.inputs if substitute is None else [substitute]

    def rebuild(self, node: Node, inputs: list[relay.Expr]) -> relay.Expr:
        return node.with_inputs(inputs) if self._substitute(node) is None else inputs[0]

    def _substitute(self, node: Node) -> Node | None:
        if isinstance(node.expr, relay.Let) and address(node.expr.var) in self._values:
            return node.inputs[1]
        return self._values.get(address(node.expr)) if node.kind is Kind.VAR else None
