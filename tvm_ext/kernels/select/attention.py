"""Recognising batch_matmul -> elementwise -> softmax -> batch_matmul."""

from tvm_ext.ir.graph import Node
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.steps import LITERAL, LOAD, Step
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.library.attention import Attention
from tvm_ext.kernels.select.anchors import factor_moves
from tvm_ext.kernels.select.formulas import Declined, Operands
from tvm_ext.kernels.select.groups import Fused, Group, Groups
from tvm_ext.kernels.select.moves import RESHAPES
from tvm_ext.kernels.select.operators import read_reduction


def attention_kernel(groups: Groups, weighing: Group, cpu: Cpu) -> Fused:
    if weighing.node.op != "nn.batch_matmul" or weighing.node.attrs["transpose_a"]:
        raise Declined
    softmax = _before_reshapes(weighing.node.inputs[0])
    reduction = read_reduction(softmax) if softmax.op == "nn.softmax" else None
    scoring = groups.by_exit.get(_before_reshapes(softmax.inputs[0])) if reduction else None
    if not reduction or not scoring or scoring.node.op != "nn.batch_matmul":
        raise Declined
    heads, queries, keys = shape = scoring.node.tensor.shape
    units, depth = weighing.node.tensor.shape[2], scoring.anchor.contraction.channels  # type: ignore[union-attr]
    over_keys = reduction.axes == {len(reduction.shape) - 1} and reduction.count == keys
    private = len(softmax.users) == len(scoring.exit.users) == 1
    aligned = (
        shape == weighing.node.inputs[0].tensor.shape and heads == weighing.node.tensor.shape[0]
    )
    if not (over_keys and private and aligned) or queries < cpu.lanes or units % cpu.lanes:
        raise Declined
    operands = Operands(groups.shuffles)
    operands.computed[softmax] = None

    def factor(
        node: Node, position: int, members: list[Node], *, depth_last: bool = True
    ) -> Formula:
        moves = factor_moves(node, position, depth_last=depth_last)
        return operands.formula(node.inputs[position], members, moves=moves)

    feeders = groups.feeders(scoring.node)
    query, key = factor(scoring.node, 0, feeders), factor(scoring.node, 1, feeders)
    query, key = _scale_queries(query, key)
    value = factor(weighing.node, 1, [], depth_last=False)
    # Keys and values are read in the innermost loops, where nothing else has room.
    if (
        not key.plain_load
        or not value.plain_load
        or value.plain_load[1].stride((heads, keys, units), 2) != 1
    ):
        raise Declined
    score = operands.formula(scoring.exit, scoring.epilogue, anchor=scoring.node)
    epilogue = operands.formula(weighing.exit, weighing.epilogue, anchor=weighing.node)
    return Fused(
        Attention(cpu, heads, queries, keys, depth, units, query, key, score, value, epilogue),
        operands,
    )


def _before_reshapes(node: Node) -> Node:
    while node.op in RESHAPES and len(node.users) == 1:
        node = node.inputs[0]
    return node


def _scale_queries(query: Formula, key: Formula) -> tuple[Formula, Formula]:
    """Move a constant factor from the keys to the queries, which are evaluated only once."""
    steps = {step.op: step for step in key.steps}
    if len(key.steps) != 3 or set(steps) != {LOAD, LITERAL, "multiply"}:
        return query, key
    last = len(query.steps) - 1
    scaled = (*query.steps, steps[LITERAL], Step("multiply", "float32", (last, last + 1)))
    return Formula(scaled), Formula((steps[LOAD],))
