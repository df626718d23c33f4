"""The link from a variable to its value, which a `Graph` does not hold."""

from tvm import relay

from tvm_ext.ir.graph import Graph, Node, address


def let_values(graph: Graph) -> dict[int, Node]:
    """The node that each `let` binds, by the address of its variable."""
    lets = [node for node in graph.nodes if isinstance(node.expr, relay.Let)]
    return {address(node.expr.var): node.inputs[0] for node in lets}
