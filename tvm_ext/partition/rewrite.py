"""Writing a placement back into Relay: as calls of external functions, or as annotations."""

from collections.abc import Callable, Iterator, Mapping
from graphlib import TopologicalSorter

from tvm import relay

from tvm_ext.ir.graph import Kind, Node
from tvm_ext.partition.dataflow import leaves
from tvm_ext.partition.inline import applied, composite_name
from tvm_ext.partition.placement import Placement
from tvm_ext.partition.regions import Region, assembled, operand, tensors


def with_calls(placement: Placement, callees: Mapping[Region, relay.GlobalVar]) -> relay.Expr:
    """The graph with each region replaced by one call."""
    home = _homes(placement)
    order: TopologicalSorter[Node | Region] = TopologicalSorter()
    for node in placement.graph.nodes:
        if node not in home and node.kind is not Kind.TUPLE:
            order.add(node, *(home.get(source, source) for source in leaves(*node.inputs)))
    for region in placement.regions:
        order.add(region, *(home.get(source, source) for source in region.inputs))

    built: dict[Node, relay.Expr] = {}
    for step in order.static_order():
        if isinstance(step, Node):
            built[step] = _on_host(step, [operand(s, built) for s in step.inputs], placement)
            continue
        arguments = [t for node in step.inputs for t in tensors(built[node], _type(node))]
        call = relay.Call(callees[step], arguments, span=step.calls[-1].expr.span)
        count = len(step.output_types)
        results = iter(
            [call] if count == 1 else [relay.TupleGetItem(call, i) for i in range(count)]
        )
        for node in step.outputs:
            built[node] = _assembled_from(node, results)
    return operand(placement.graph.result, built)


def with_annotations(placement: Placement) -> relay.Expr:
    """The graph with `compiler_begin` and `compiler_end` on each tensor that crosses a border."""
    home = _homes(placement)
    outputs = {node for region in placement.regions for node in region.outputs}
    on_host: dict[Node, relay.Expr] = {}
    inside: dict[Region, dict[Node, relay.Expr]] = {region: {} for region in placement.regions}

    def marked(mark: Callable, region: Region, node: Node, value: relay.Expr) -> relay.Expr:
        compiler = region.target.compiler
        return _assembled_from(node, (mark(t, compiler) for t in tensors(value, _type(node))))

    def entered(region: Region, node: Node) -> relay.Expr:
        if node.kind is Kind.TUPLE:
            return node.with_inputs([entered(region, field) for field in node.inputs])
        if node not in inside[region]:
            inside[region][node] = marked(
                relay.annotation.compiler_begin, region, node, on_host[node]
            )
        return inside[region][node]

    for node in placement.graph.nodes:
        if region := home.get(node):
            value = node.with_inputs([entered(region, source) for source in node.inputs])
            inside[region][node] = value
            if node in outputs:
                on_host[node] = marked(relay.annotation.compiler_end, region, node, value)
        elif node.kind is not Kind.TUPLE:
            on_host[node] = _on_host(node, [operand(s, on_host) for s in node.inputs], placement)
    return operand(placement.graph.result, on_host)


def _homes(placement: Placement) -> dict[Node, Region]:
    return {node: region for region in placement.regions for node in region.nodes}


def _on_host(node: Node, inputs: list[relay.Expr], placement: Placement) -> relay.Expr:
    if node in placement.returned and composite_name(node) is not None:
        return applied(node.expr.op, inputs)
    return node.with_inputs(inputs)


def _type(node: Node) -> relay.Type:
    return node.expr.checked_type


def _assembled_from(node: Node, parts: Iterator[relay.Expr]) -> relay.Expr:
    return assembled(_type(node), lambda _: next(parts))
