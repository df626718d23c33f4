"""Writing a placement back into Relay: as calls of external functions, or as annotations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from tvm import relay
from tvm.relay.op.annotation import compiler_begin, compiler_end

from tvm_ext.ir.composites import applied, composite_name
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.mutator import Mutator
from tvm_ext.partition.placement import Placement
from tvm_ext.partition.regions import Region, assembled, tensors


def with_calls(placement: Placement, callees: Mapping[Region, relay.GlobalVar]) -> relay.Expr:
    """The graph with each region replaced by one call."""
    return _Calling(placement, callees).mutate(placement.graph.result)


def with_annotations(placement: Placement) -> relay.Expr:
    """The graph with `compiler_begin` and `compiler_end` on each tensor that crosses a border."""
    return _Annotating(placement).mutate(placement.graph.result)


class _OnHost(Mutator[relay.Expr]):
    """Rebuilds what the host computes; a subclass sees to the nodes of the regions."""

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self._returned = placement.returned
        self._home = {node: region for region in placement.regions for node in region.nodes}

    def rebuild(self, node: Node, inputs: list[relay.Expr]) -> relay.Expr:
        if node in self._returned and composite_name(node) is not None:
            return applied(node.expr.op, inputs)
        return node.with_inputs(inputs)


class _Calling(_OnHost):
    """A region is a step between its inputs and its outputs."""

    def __init__(self, placement: Placement, callees: Mapping[Region, relay.GlobalVar]) -> None:
        super().__init__(placement)
        self._callees = callees
        self._outputs: dict[Node, relay.Expr] = {}

    def sources(self, step: Node | Region) -> Sequence[Node | Region]:
        return [self._home[step]] if isinstance(step, Node) and step in self._home else step.inputs

    def rebuild(self, step: Node | Region, inputs: list[relay.Expr]) -> relay.Expr:
        if isinstance(step, Node):
            return self._outputs[step] if step in self._home else super().rebuild(step, inputs)
        pairs = zip(step.inputs, inputs, strict=True)
        arguments = [t for node, value in pairs for t in tensors(value, _type(node))]
        call = relay.Call(self._callees[step], arguments, span=step.calls[-1].expr.span)
        count = len(step.output_types)
        items = iter([call] if count == 1 else [relay.TupleGetItem(call, i) for i in range(count)])
        self._outputs.update((node, _assembled_from(node, items)) for node in step.outputs)
        return call


class _Annotating(_OnHost):
    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self._outputs = {node for region in placement.regions for node in region.outputs}
        self._inside: dict[tuple[Region, Node], relay.Expr] = {}

    def rebuild(self, node: Node, inputs: list[relay.Expr]) -> relay.Expr:
        if (region := self._home.get(node)) is None:
            return super().rebuild(node, inputs)
        entered = map(partial(self._entered, region), node.inputs, inputs)
        value = self._inside[region, node] = node.with_inputs(list(entered))
        return _marked(compiler_end, region, node, value) if node in self._outputs else value

    def _entered(self, region: Region, node: Node, value: relay.Expr) -> relay.Expr:
        if node.kind is Kind.TUPLE:
            fields = map(partial(self._entered, region), node.inputs, value.fields)
            return node.with_inputs(list(fields))
        if (region, node) not in self._inside:
            self._inside[region, node] = _marked(compiler_begin, region, node, value)
        return self._inside[region, node]


def _marked(mark: Callable, region: Region, node: Node, value: relay.Expr) -> relay.Expr:
    parts = tensors(value, _type(node))
    return _assembled_from(node, (mark(part, region.target.compiler) for part in parts))


def _type(node: Node) -> relay.Type:
    return node.expr.checked_type


def _assembled_from(node: Node, parts: Iterator[relay.Expr]) -> relay.Expr:
    return assembled(_type(node), lambda _: next(parts))
