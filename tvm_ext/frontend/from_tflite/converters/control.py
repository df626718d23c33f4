"""Branches, loops, calls and variables. All are resolved at import, so the graph stays flat."""

import itertools
from collections.abc import Sequence

from tvm_ext.frontend import limits
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import CONTROL, Walk, converts
from tvm_ext.ir.builder import Tensor, where
from tvm_ext.support.errors import Unsupported


@converts(CONTROL, "IF")
def if_(op: Operator, walk: Walk, condition: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    branches = op.option("ElseSubgraphIndex"), op.option("ThenSubgraphIndex")
    return _chosen(walk, branches, condition.astype("int32"), inputs)


@converts(CONTROL, "STABLEHLO_CASE")
def case(op: Operator, walk: Walk, index: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    return _chosen(walk, op.option("BranchSubgraphIndices", ()), index, inputs)


def _chosen(
    walk: Walk, branches: Sequence[int], index: Tensor, inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """An index out of range takes the last. One that depends on the data selects among all.

    So no converter may emit what can trap: divisors and indices are made safe first.
    """
    if index.array is not None:
        return walk.run(dict(enumerate(branches)).get(index.array.item(), branches[-1]), inputs)
    assignments, results = walk.variables.assignments, walk.run(branches[-1], inputs)
    for number, branch in enumerate(branches[:-1]):
        pairs = list(zip(walk.run(branch, inputs), results, strict=True))
        if any(a.shape != b.shape for a, b in pairs):
            raise Unsupported("branches whose results differ in shape are not supported")
        results = [a if a is b else where(index.reshape().equals(number), a, b) for a, b in pairs]
    if walk.variables.assignments != assignments:
        raise Unsupported("a branch that assigns a variable is not supported")
    return results


@converts(CONTROL, "WHILE")
def while_(op: Operator, walk: Walk, *state: Tensor) -> Sequence[Tensor]:
    condition, body = op.option("CondSubgraphIndex"), op.option("BodySubgraphIndex")
    for step in itertools.count(1):
        (going,) = walk.run(condition, state)
        if going.array is None:
            raise Unsupported("a loop whose length depends on the data is not supported")
        if not going.array.item():
            break
        limits.steps(step)
        state = tuple(walk.run(body, state))
    return state


@converts(CONTROL, "STABLEHLO_COMPOSITE")
def composite(op: Operator, walk: Walk, *inputs: Tensor) -> Sequence[Tensor]:
    return walk.run(op.option("DecompositionSubgraphIndex"), inputs)


@converts(CONTROL, "CALL_ONCE")
def initialize(op: Operator, walk: Walk) -> Sequence[Tensor]:
    walk.run(op.option("InitSubgraphIndex"), [])
    walk.variables.end_initialization()
    return []


@converts(CONTROL, "VAR_HANDLE")
def variable_handle(op: Operator, walk: Walk) -> Sequence[Tensor]:
    name = op.option("Container") or b"", op.option("SharedName") or b""
    return [Tensor.of(walk.variables.handle(name), op.outputs[0].held_as)]


@converts(CONTROL, "READ_VARIABLE")
def read_variable(op: Operator, walk: Walk, handle: Tensor) -> Sequence[Tensor]:
    return [walk.variables.read(handle.value.item())]


@converts(CONTROL, "ASSIGN_VARIABLE")
def assign_variable(op: Operator, walk: Walk, handle: Tensor, value: Tensor) -> Sequence[Tensor]:
    walk.variables.assign(handle.value.item(), value)
    return []
