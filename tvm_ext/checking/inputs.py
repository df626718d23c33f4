"""Seeded inputs that a model accepts, for checking and timing it."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import tvm

from tvm_ext.ir.graph import Graph, Kind, Node, TensorType, read_type
from tvm_ext.ir.modules import Arrays
from tvm_ext.ir.passes import typed
from tvm_ext.support.errors import Error

MASK = range(2)  # fit to be a mask, and an index into any table
_WIDE = ("int32", "int64")
_LOOKUPS = ("take", "gather")
_DIVISIONS = ("divide", "floor_divide", "mod", "floor_mod", "trunc_divide", "trunc_mod")
_KEEPING_VALUES = ("cast", "reshape", "squeeze", "expand_dims", "transpose", "strided_slice")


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
    if indices is None or not tensor.dtype.endswith(_WIDE):
        indices = range(200) if tensor.dtype.startswith("u") else range(-100, 100)
    return np.asarray(rng.integers(indices.start, indices.stop, tensor.shape), tensor.dtype)


def random_inputs(
    model: tvm.IRModule | Mapping[str, TensorType],
    *,
    given: Arrays | None = None,
    seed: int = 0,
    as_indices: bool = False,
) -> dict[str, Any]:
    """An array for each input of a module, or for each type: the given one, or a seeded one.

    Real models take 32- and 64-bit integers `as_indices` or masks, and then they stay inside the
    table that they index, or are 0 and 1. Without a module to tell their use, they are 1.
    """
    rng, given, ranges = np.random.default_rng(seed), given or {}, {}
    types = input_types(typed(model), but=given) if isinstance(model, tvm.IRModule) else model
    names = list(types)
    if isinstance(model, tvm.IRModule):
        names = [str(var.name_hint) for var in model["main"].params]
        if as_indices and any(tensor.dtype.endswith(_WIDE) for tensor in types.values()):
            nodes = Graph(typed(model)["main"].body).nodes
            ranges = {str(n.expr.name_hint): _range(n) for n in nodes if n.kind is Kind.VAR}
    otherwise = range(1, 2) if as_indices else None
    return {
        name: given[name]
        if name in given
        else random_array(types[name], rng, ranges.get(name, otherwise))
        for name in names
    }


def input_types(mod: tvm.IRModule, *, but: Container[str] = ()) -> dict[str, TensorType]:
    """The parameters of a typed module's `main`."""
    types = {}
    for var in mod["main"].params:
        if (name := str(var.name_hint)) in but:
            continue
        if not isinstance(tensor := read_type(var.checked_type), TensorType):
            raise Error(
                f'input "{name}" is no tensor of fixed shape. '
                "Give it --shape, or in Python its values in inputs={...}."
            )
        types[name] = tensor
    return types


def _range(variable: Node) -> range:
    low, rows = 0, []
    pending, seen = [variable], {variable}
    while pending:
        node = pending.pop()
        for user in node.users:
            if user.op in _DIVISIONS and user.inputs[1] is node:
                low = 1
            elif user.op in _LOOKUPS and user.inputs[1] is node:
                if isinstance(table := user.inputs[0].type, TensorType):
                    axis = user.attrs["axis"]
                    rows.append(table.elements if axis is None else table.shape[axis])
            # Importers wrap negative indices around with `where`.
            elif user.op in (*_KEEPING_VALUES, "where") and user not in seen:
                seen.add(user)
                pending.append(user)
    return range(low, max(low + 1, min(rows, default=2)))
