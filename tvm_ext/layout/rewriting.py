"""Writing the planned graph: each operation in its variant, and transforms where they differ."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relay

from tvm_ext.ir.builder import Tensor
from tvm_ext.ir.graph import Graph, Kind, Node, constant
from tvm_ext.ir.layouts import Layout, axis_names
from tvm_ext.ir.mutator import Mutator, rewrite
from tvm_ext.ir.operators import TRANSFORMS
from tvm_ext.ir.passes import typed
from tvm_ext.layout.dataflow import Dataflow, Operation, Value
from tvm_ext.layout.placed import Placed
from tvm_ext.layout.planning import Goal, Plan, plan
from tvm_ext.layout.variants import Emitted, Expansion, Variant
from tvm_ext.support import findings


def place_layouts(flow: Dataflow, goal: Goal) -> relay.Expr:
    """The body in the layouts that serve the goal best. Publishes the transforms that it adds."""
    writer = _Writer(flow, plan(flow, goal))
    body = writer.mutate(flow.graph.result)
    findings.publish("layout", {"transforms": writer.transforms})
    return body


class _Writer(Mutator[Node]):
    """A node becomes its values in `_held`, from which each user takes the layout that it needs."""

    def __init__(self, flow: Dataflow, decided: Plan) -> None:
        super().__init__()
        self.transforms: list[dict[str, Any]] = []
        self._flow, self._plan = flow, decided
        self._held: dict[Value, list[Placed]] = {}  # as produced, then as converted
        self._exprs: dict[Node, relay.Expr] = {}  # in the layout that the model wrote
        self._operations = {op.node: op for op in flow.operations[:-1]}

    def rebuild(self, node: Node, inputs: list[Node]) -> Node:
        if op := self._operations.get(node):  # tuples and their items are seen through
            results = self._emit(op, self._plan.chosen[op])
            self._held.update((v, [held]) for v, held in zip(op.results, results, strict=True))
        return node

    def finish(self, result: Node) -> relay.Expr:
        return self.written(result, self._flow.operations[-1])

    def written(self, node: Node, user: Operation) -> relay.Expr:
        """A node's value as the model wrote it, for a user that has not changed."""
        if node not in self._exprs:
            values = self._flow.values[node]
            fields = [self.placed(value, value.plain, user).expr for value in values]
            if node.kind is Kind.TUPLE:
                self._exprs[node] = node.with_inputs(fields)
            else:
                self._exprs[node] = relay.Tuple(fields) if node in self._flow.tuples else fields[0]
        return self._exprs[node]

    def placed(self, value: Value, layout: Layout, user: Operation) -> Placed:
        forms = self._held[value]
        first = forms[0]
        if value.producer.is_constant and first.tensor.array is None and value.array is not None:
            first.tensor.array = value.array
        for form in forms:
            if form.layout == layout:
                return form
        order = layout.memory_order(value.shape)
        alike = [form for form in forms if form.layout.memory_order(value.shape) == order]
        if not alike and not value.producer.is_constant:
            self._note_transform(value, first.layout, layout, user)
        forms.append((alike or forms)[0].to(layout))
        return forms[-1]

    def _emit(self, op: Operation, variant: Variant) -> list[Placed]:
        if variant.emit is None:
            return self._keep(op)
        pairs = zip(op.operands, variant.layouts, strict=False)
        operands = [self.placed(v, layout, op) for v, layout in pairs if layout is not None]
        layouts = [x for x in variant.layouts[len(op.operands) :] if x is not None]
        if isinstance(variant.emit, Expansion):
            return _expand(op, variant.emit, operands, layouts)
        result, padding = variant.emit(*operands)
        if isinstance(result, Tensor):
            return [Placed(result, op.results[0].shape, layouts[0], padding)]
        return self._results(op, result, layouts, padding)

    def _keep(self, op: Operation) -> list[Placed]:
        if op.name in TRANSFORMS and (folded := op.evaluate()) is not None:
            return [Placed(Tensor.of(folded), folded.shape, op.results[0].plain)]
        expr = op.node.with_inputs([self.written(source, op) for source in op.node.inputs])
        self._exprs[op.node] = expr
        return self._results(op, expr, [value.plain for value in op.results], None)

    def _results(
        self, op: Operation, expr: relay.Expr, layouts: list[Layout], padding: Any
    ) -> list[Placed]:
        fields = [expr] * len(layouts)
        if op.node in self._flow.tuples:
            items = {user.index: user for user in op.node.users if user.kind is Kind.ITEM}
            fields = [
                items[i].with_inputs([expr]) if i in items else relay.TupleGetItem(expr, i)
                for i in range(len(layouts))
            ]
        return [
            Placed(Tensor(field, layout.physical(v.shape), v.dtype), v.shape, layout, padding)
            for field, layout, v in zip(fields, layouts, op.results, strict=True)
        ]

    def _note_transform(self, value: Value, old: Layout, new: Layout, user: Operation) -> None:
        names = axis_names(old, new)
        blocker = user if new.is_plain else value.producer
        if blocker is self._flow.operations[-1] or blocker.node.kind is Kind.VAR:
            reason = "inputs and outputs keep the model's layout"
        else:
            why = self._plan.refusals.get(blocker, "the transform is cheapest here")
            reason = f"{blocker.name or 'control flow'}: {why}"
        self.transforms.append(
            {
                "layer": blocker.node.layer,
                "from": old.spell(names),
                "to": new.spell(names),
                "size_bytes": value.size_bytes,
                "reason": reason,
            }
        )


def _expand(
    op: Operation, expansion: Expansion, operands: Sequence[Placed], layouts: Sequence[Layout]
) -> list[Placed]:
    """Place an operator's expansion between the given layouts, as a small graph of its own."""
    given: dict[str, Placed] = {}
    arguments = []
    for number, operand in enumerate(operands):
        if operand.tensor.array is None:
            given[str(number)] = operand
            arguments.append(
                relay.var(str(number), shape=operand.shape, dtype=operand.tensor.dtype)
            )
        else:
            arguments.append(constant(operand.to(Layout.plain(len(operand.shape))).tensor.array))
    body = rewrite(
        Graph(relay.Tuple(list(expansion.build(*arguments)))),
        lambda node, inputs: op.spanned(node.with_inputs(inputs)) if node.op else None,
    )
    flow = Dataflow(Graph(typed(tvm.IRModule.from_expr(body))["main"].body))
    *inner, end = flow.operations
    pinned = {end: [Variant(tuple(layouts))]}
    for source in inner:
        if source.node.kind is Kind.VAR:
            pinned[source] = [_holding(given[source.node.expr.name_hint])]
    dissolve = [other for other in inner if other.name in TRANSFORMS]
    writer = _Writer(flow, plan(flow, Goal(pinned, dissolve)))
    for other in inner:
        writer.rebuild(other.node, [])
    pairs = zip(end.operands, layouts, strict=True)
    return [replace(writer.placed(value, layout, end), layout=layout) for value, layout in pairs]


def _holding(operand: Placed) -> Variant:
    return Variant((operand.layout,), lambda: Emitted(operand.tensor, operand.padding))
