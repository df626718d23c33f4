"""A region of a graph: what crosses its border, and the function that computes it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import tvm
from tvm import relay

from tvm_ext.backends.backend import Estimate
from tvm_ext.ir.composites import operators
from tvm_ext.ir.convolutions import read_convolution, read_matrix_product
from tvm_ext.ir.graph import Graph, Kind, Node, TensorType, address
from tvm_ext.partition import cost
from tvm_ext.partition.dataflow import leaves
from tvm_ext.partition.targets import Target


@dataclass(eq=False)
class Region:
    """Tuple literals belong to whoever uses them, and fields of a result to its producer."""

    target: Target
    calls: list[Node]  # in the order of the graph
    result: Node  # of the whole graph
    _operators: dict[Node, list[cost.Operator]] = field(default_factory=dict)  # for each call

    def without(self, calls: Collection[Node]) -> "Region":
        return replace(self, calls=[call for call in self.calls if call not in calls])

    @cached_property
    def nodes(self) -> list[Node]:
        nodes = []
        for call in self.calls:
            family = [call]
            for node in family:  # grows as we go
                family.extend(user for user in node.users if user.kind is Kind.ITEM)
            nodes.extend(family)
        return nodes

    @cached_property
    def inputs(self) -> list[Node]:
        inside = set(self.nodes)
        used = dict.fromkeys(leaf for call in self.calls for leaf in leaves(*call.inputs))
        return [node for node in used if node not in inside and node.kind is not Kind.CONSTANT]

    @cached_property
    def outputs(self) -> list[Node]:
        inside = set(self.nodes)

        def escapes(node: Node) -> bool:
            return node is self.result or any(
                escapes(user) if user.kind is Kind.TUPLE else user not in inside
                for user in node.users
            )

        return [node for node in self.nodes if escapes(node)]

    def function(self, prefix: str = "region") -> relay.Function:
        """Takes the tensors of `inputs` and gives those of `outputs`, both flat."""
        params: list[relay.Var] = []

        def parameter(tensor_type: relay.Type) -> relay.Var:
            params.append(relay.Var(f"{prefix}_i{len(params)}", tensor_type))
            return params[-1]

        built = {node: assembled(node.expr.checked_type, parameter) for node in self.inputs}
        for node in self.nodes:
            built[node] = node.with_inputs([operand(source, built) for source in node.inputs])
        results = [t for node in self.outputs for t in tensors(built[node], node.expr.checked_type)]
        if len(results) == 1:
            return relay.Function(params, results[0], self.output_types[0])
        return relay.Function(params, relay.Tuple(results), relay.TupleType(self.output_types))

    def objections(self) -> dict[Node, str]:
        """The calls that the target, seeing the whole function, sends back after all, and why."""
        verdicts = self.target.review(self._typed_function)
        if not verdicts:
            return {}
        # The function's graph may list the calls in another order; each has its own composite.
        by_callee = {address(call.expr.op): call for call in self.calls}
        listed = Graph(self.function().body).calls()
        return {by_callee[address(listed[i].expr.op)]: reason for i, reason in verdicts.items()}

    @cached_property
    def estimate(self) -> Estimate | None:
        return self.target.estimate(self._typed_function)

    def _typed_function(self) -> relay.Function:
        return relay.transform.InferType()(tvm.IRModule.from_expr(self.function()))["main"]

    @cached_property
    def output_types(self) -> list[relay.Type]:
        return [t for node in self.outputs for t in _tensor_types(node.expr.checked_type)]

    @cached_property
    def summary(self) -> cost.Region:
        for call in self.calls:
            if call not in self._operators:
                self._operators[call] = [
                    cost.Operator(str(n.op), n.layer, _work(n)) for n in operators(call)
                ]
        return cost.Region(
            self.target.name,
            tuple(operator for call in self.calls for operator in self._operators[call]),
            input_bytes=sum(t.size_bytes for node in self.inputs for t in _sizes(node)),
            output_bytes=sum(t.size_bytes for node in self.outputs for t in _sizes(node)),
        )


def operand(node: Node, built: Mapping[Node, relay.Expr]) -> relay.Expr:
    """The new form of an argument. Tuple literals are made afresh, and constants are shared."""
    if node.kind is Kind.TUPLE:
        return node.with_inputs([operand(member, built) for member in node.inputs])
    return node.expr if node.kind is Kind.CONSTANT else built[node]


def tensors(value: relay.Expr, value_type: relay.Type) -> Iterator[relay.Expr]:
    """The tensors in a value that may be a tuple, in order."""
    if not isinstance(value_type, relay.TupleType):
        yield value
        return
    for index, field_type in enumerate(value_type.fields):
        is_literal = isinstance(value, relay.Tuple)
        member = value.fields[index] if is_literal else relay.TupleGetItem(value, index)
        yield from tensors(member, field_type)


def assembled(value_type: relay.Type, tensor: Callable[[relay.Type], relay.Expr]) -> relay.Expr:
    """The inverse of `tensors`: a value of this type, from one call of `tensor` for each."""
    if isinstance(value_type, relay.TupleType):
        return relay.Tuple([assembled(field_type, tensor) for field_type in value_type.fields])
    return tensor(value_type)


def _tensor_types(value_type: relay.Type) -> list[relay.Type]:
    if isinstance(value_type, relay.TupleType):
        return [t for field_type in value_type.fields for t in _tensor_types(field_type)]
    return [value_type]


def _sizes(node: Node) -> list[TensorType]:
    if isinstance(node.type, TensorType):
        return [node.type]
    return [
        TensorType(tuple(int(e) if isinstance(e, tvm.tir.IntImm) else 1 for e in t.shape), t.dtype)
        for t in _tensor_types(node.expr.checked_type)
        if isinstance(t, relay.TensorType)
    ]


def _work(node: Node) -> int:
    sized = _at_least(node, *map(_at_least, node.inputs))
    found = read_matrix_product(sized) or read_convolution(sized)
    return found.multiply_adds if found else sum(tensor.elements for tensor in _sizes(node))


def _at_least(node: Node, *inputs: Node) -> Node:
    """A stand-in for a node, in whose type every free extent is 1."""
    sized = replace(node, inputs=inputs)
    sized.type = next(iter(_sizes(node)), None)
    return sized
