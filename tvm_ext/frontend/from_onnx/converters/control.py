"""Branches, loops, sequences and optionals. All are resolved at import, so the graph stays flat."""

import contextlib
import itertools
from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_onnx.node import Node, Value, converts, converts_plainly, refuse_inputs
from tvm_ext.ir import assumptions
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    where,
)
from tvm_ext.support.errors import Error, Unsupported

converts_plainly(
    {
        **dict.fromkeys(("Optional", "OptionalGetElement"), lambda value=None: value),
        "OptionalHasElement": lambda value=None: Tensor.of(value is not None),
        "SequenceAt": lambda members, position: members[position.value.item()],
        **dict.fromkeys(("SequenceConstruct", "SequenceEmpty"), lambda *members: list(members)),
        "SequenceLength": lambda members: Tensor.of(len(members), "int64"),
    },
    exact_types=True,
)


@converts("If", exact_types=True)
def if_(node: Node, condition: Tensor) -> tuple[Value, ...]:
    """A condition that depends on the data selects between the results of both branches.

    Where those may differ in shape and an input or a length decides, each is a case of its own.
    """

    def only(truth: bool) -> tuple[Value, ...]:
        return tuple(node.run(node["then_branch" if truth else "else_branch"], [], None))

    if condition.array is not None:
        return only(condition.array.item())
    if condition.sizes is not None:
        return only(assumptions.branch_on_size(*condition.ints()))
    flag = condition.origin.expr
    if not isinstance(flag, relay.Var):
        return _both(node, condition.reshape())
    if not assumptions.has_free_inputs() and flag.name_hint not in assumptions.current().conditions:
        with contextlib.suppress(_TwoShapes):
            return _both(node, condition.reshape())
    return only(assumptions.branch_on_input(str(flag.name_hint)))


class _TwoShapes(Unsupported):
    pass


def _both(node: Node, taken: Tensor) -> tuple[Value, ...]:
    then = node.run(node["then_branch"], [], taken)
    otherwise = node.run(node["else_branch"], [], elementwise("logical_not", taken))
    return tuple(_selected(taken, *pair) for pair in zip(then, otherwise, strict=True))


def _selected(taken: Tensor, a: Any, b: Any) -> Any:
    if a is b:
        return a
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return [_selected(taken, *pair) for pair in zip(a, b, strict=True)]
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape):
        raise _TwoShapes("a choice by the data between results of two shapes is not supported")
    return where(taken, a, b)


@converts("Loop", exact_types=True)
def loop(
    node: Node, trips: Tensor | None = None, condition: Tensor | None = None, *initial: Value
) -> tuple[Value, ...]:
    """Where the data may end it early, all its trips run, and the late ones change nothing.

    As in ONNX Runtime, the body's condition counts even if the loop has none to start with.
    """
    state, scanned = list(initial), []
    most = trips.array.item() if trips and trips.array is not None else None
    going = condition or Tensor.of(True)
    for step in itertools.count():
        is_over = going.array is not None and not going.array.item()
        if is_over or (most is not None and step >= most):
            break
        taken = going.reshape() if going.array is None else None
        if most is None and (trips or taken):
            raise Unsupported("a loop whose length depends on the data is not supported")
        limits.steps(step + 1)
        arguments = [Tensor.of(step, "int64"), going, *state]
        again, *results = node.run(node["body"], arguments, taken)
        (going,) = _tensors([again])
        if taken:
            if any(node.outputs[len(state) :]):
                raise Unsupported(
                    "collecting a number of results that the data set is not supported"
                )
            going = elementwise("logical_and", taken, going)
            results = [_selected(taken, *pair) for pair in zip(results, state, strict=False)]
        state = results[: len(state)]
        scanned.append(results[len(state) :])
    return *state, *(arrays.stack(_tensors(column), 0) for column in zip(*scanned, strict=False))


def _tensors(values: tuple[Value, ...] | list[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) != len(values):
        raise Error("a value that it collects is no tensor")
    return tensors


@converts("Scan", exact_types=True)
def scan(node: Node, *operands: Tensor) -> tuple[Value, ...]:
    if node.version >= 9:
        return _scan(node, "scan_input_directions", operands)
    refuse_inputs(sequence_lens=operands[0])
    batch = zip(*(arrays.unstack(x, 0) for x in operands[1:]), strict=True)
    results = [_scan(node, "directions", entry) for entry in batch]
    return tuple(arrays.stack(_tensors(column), 0) for column in zip(*results, strict=True))


def _scan(node: Node, directions: str, operands: tuple[Tensor, ...]) -> tuple[Value, ...]:
    def setting(name: str, position: int) -> int:
        return node[name][position] if node.get(name) else 0

    carried = len(operands) - node["num_scan_inputs"]
    sources = [
        arrays.unstack(x, setting("scan_input_axes", i))[:: 1 - 2 * setting(directions, i)]
        for i, x in enumerate(operands[carried:])
    ]
    state: list[Value] = list(operands[:carried])
    scanned = []
    for rows in zip(*sources, strict=True):
        results = node.run(node["body"], [*state, *rows], None)
        state = results[:carried]
        scanned.append(results[carried:])
    return *state, *(
        arrays.stack(
            _tensors(column)[:: 1 - 2 * setting("scan_output_directions", i)],
            setting("scan_output_axes", i),
        )
        for i, column in enumerate(zip(*scanned, strict=True))
    )


@converts("SequenceInsert", exact_types=True)
def sequence_insert(
    node: Node, members: list[Tensor], x: Tensor, position: Tensor | None = None
) -> list[Tensor]:
    at = position.value.item() if position else len(members)
    return [*members[:at], x, *members[at:]]


@converts("SequenceErase")
def sequence_erase(
    node: Node, members: list[Tensor], position: Tensor | None = None
) -> list[Tensor]:
    kept = list(members)
    del kept[position.value.item() if position else -1]
    return kept


@converts("SplitToSequence", exact_types=True)
def split_to_sequence(node: Node, x: Tensor, sizes: Tensor | None = None) -> list[Tensor]:
    axis = x.axis(node["axis"])
    if sizes and sizes.rank:
        return arrays.split(x, sizes.ints(), axis)
    if not sizes and not node["keepdims"]:
        return arrays.unstack(x, axis)
    size, extent = sizes.value.item() if sizes else 1, x.shape[axis]
    starts = np.array(limits.steps(-(-extent // size))) * size
    return arrays.split(x, np.minimum(extent - starts, size).tolist(), axis)


@converts("ConcatFromSequence")
def concat_from_sequence(node: Node, members: list[Tensor]) -> Tensor:
    return (arrays.stack if node["new_axis"] else arrays.concatenate)(members, node["axis"])
