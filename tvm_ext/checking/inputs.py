"""Seeded inputs that a model accepts, for checking and timing it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm

from tvm_ext.ir.graph import Graph, Kind, Node, TensorType, read_type
from tvm_ext.ir.modules import Arrays
from tvm_ext.ir.operators import DIVISIONS, RESHAPES
from tvm_ext.ir.passes import typed
from tvm_ext.ir.sizes import Symbol, interval, substituted
from tvm_ext.support.errors import Error

MASK = range(2)  # fit to be a mask, and an index into any table
ONES = range(1, 2)  # fit to be a divisor too
_LOOKUPS = ("take", "gather")
_KEEPING_VALUES = {*RESHAPES, "cast", "transpose", "strided_slice"}


def random_array(
    tensor: TensorType, rng: np.random.Generator, indices: range | None = None
) -> np.ndarray:
    """Floats from (-1, 1); integers from [-100, 100), or from [0, 200) without a sign.

    With `indices`, 32- and 64-bit integers come from that range.
    """
    if tensor.dtype == "bool":
        return np.asarray(rng.random(tensor.shape) < 0.5)
    if "int" not in tensor.dtype:
        return np.asarray(rng.uniform(-1, 1, tensor.shape), tensor.dtype)
    if indices is None or not tensor.dtype.endswith(("int32", "int64")):
        indices = range(200) if tensor.dtype.startswith("u") else range(-100, 100)
    return np.asarray(rng.integers(indices.start, indices.stop, tensor.shape), tensor.dtype)


def random_inputs(
    mod: tvm.IRModule,
    *,
    given: Arrays | None = None,
    seed: int = 0,
    as_indices: bool = False,
    lengths: Mapping[Symbol, int] | None = None,
) -> dict[str, Any]:
    """An array for each parameter of `main`: the given one, or a seeded one.

    Real models take 32- and 64-bit integers `as_indices` or masks. Then they stay inside the table
    that they index, or are 0 and 1. `lengths` settles the free dimensions.
    """
    main, rng = typed(mod)["main"], np.random.default_rng(seed)
    nodes = Graph.of(main.body).nodes if as_indices else []
    ranges = {str(node.expr.name_hint): _range(node) for node in nodes if node.kind is Kind.VAR}
    otherwise, inputs = ONES if as_indices else None, {}
    for var in main.params:
        name = str(var.name_hint)
        if given and name in given:
            inputs[name] = given[name]
        else:
            free = _type(var)
            shape = tuple(substituted(extent, lengths or {}) for extent in free.shape)
            inputs[name] = random_array(
                TensorType(shape, free.dtype), rng, ranges.get(name, otherwise)
            )
    return inputs


def input_types(mod: tvm.IRModule) -> dict[str, TensorType]:
    return {str(var.name_hint): _type(var) for var in mod["main"].params}


def _type(var: tvm.relay.Var) -> TensorType:
    if isinstance(tensor := read_type(var.checked_type), TensorType):
        return tensor
    raise Error(
        f'input "{var.name_hint}" is no tensor of fixed shape. '
        "Give it --shape, or in Python its values in inputs={...}."
    )


def _range(variable: Node) -> range:
    low, rows = 0, []
    pending, seen = [variable], {variable}
    while pending:
        node = pending.pop()
        for user in node.users:
            if user.op in DIVISIONS and user.inputs[1] is node:
                low = 1
            elif user.op in _LOOKUPS and user.inputs[1] is node:
                if isinstance(table := user.inputs[0].type, TensorType):
                    axis = user.attrs["axis"]
                    rows.append(table.elements if axis is None else table.shape[axis])
            # Importers wrap negative indices around with `where`.
            elif user.op in (*_KEEPING_VALUES, "where") and user not in seen:
                seen.add(user)
                pending.append(user)
    fewest = min((interval(count)[0] for count in rows), default=2)
    return range(low, max(low + 1, fewest))
