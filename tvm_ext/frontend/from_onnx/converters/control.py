"""Branches, loops, sequences and optionals. All are resolved at import, so the graph stays flat."""

import itertools

import numpy as np

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_onnx.node import Node, Value, converts, converts_plainly
from tvm_ext.ir.builder import (
    Tensor,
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
    """A condition that depends on the data selects between the results of both branches."""
    if condition.array is not None:
        return tuple(node.run(node["then_branch" if condition.array.item() else "else_branch"], []))
    results = []
    for a, b in zip(
        node.run(node["then_branch"], []), node.run(node["else_branch"], []), strict=True
    ):
        if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape):
            raise Unsupported("branches whose results differ in shape are not supported")
        results.append(where(condition.reshape(), a, b))
    return tuple(results)


@converts("Loop", exact_types=True)
def loop(
    node: Node, trips: Tensor | None = None, condition: Tensor | None = None, *initial: Value
) -> tuple[Value, ...]:
    state, scanned = list(initial), []
    going: Value = condition or Tensor.of(True)
    for step in itertools.count():
        if (trips and step >= _known(trips)) or (condition and not _known(going)):
            break
        limits.steps(step + 1)
        going, *results = node.run(node["body"], [Tensor.of(step, "int64"), going, *state])
        state = results[: len(state)]
        scanned.append(results[len(state) :])
    return *state, *(arrays.stack(_tensors(column), 0) for column in zip(*scanned, strict=True))


def _known(value: Value) -> int:
    if not isinstance(value, Tensor) or value.array is None:
        raise Unsupported("a loop whose length depends on the data is not supported")
    return value.array.item()


def _tensors(values: tuple[Value, ...] | list[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) != len(values):
        raise Error("a value that it collects is no tensor")
    return tensors


@converts("Scan", since=9, exact_types=True)
def scan(node: Node, *operands: Tensor) -> tuple[Value, ...]:
    def setting(name: str, position: int) -> int:
        return node[name][position] if node.get(name) else 0

    carried = len(operands) - node["num_scan_inputs"]
    sources = [
        arrays.unstack(x, setting("scan_input_axes", i))[
            :: 1 - 2 * setting("scan_input_directions", i)
        ]
        for i, x in enumerate(operands[carried:])
    ]
    state: list[Value] = list(operands[:carried])
    scanned = []
    for rows in zip(*sources, strict=True):
        results = node.run(node["body"], [*state, *rows])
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
