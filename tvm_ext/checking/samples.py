"""Seeded inputs that a model accepts, for checking and timing it."""

from collections.abc import Mapping

import numpy as np
import tvm

from tvm_ext.ir.graph import Graph, Kind, Node, TensorType, read_type
from tvm_ext.ir.modules import random_array
from tvm_ext.support.errors import Error

_LOOKUPS = ("take", "gather")
_DIVISIONS = ("divide", "floor_divide", "mod", "floor_mod", "trunc_divide", "trunc_mod")
_KEEPING_VALUES = ("cast", "reshape", "squeeze", "expand_dims", "transpose", "strided_slice")


def input_types(mod: tvm.IRModule) -> dict[str, TensorType]:
    types = {}
    for var in mod["main"].params:
        if not isinstance(tensor := read_type(var.checked_type), TensorType):
            raise Error(f'input "{var.name_hint}" is no tensor of fixed shape. Give it --shape.')
        types[str(var.name_hint)] = tensor
    return types


def sample_inputs(
    types: Mapping[str, TensorType], given: Mapping[str, np.ndarray], mod: tvm.IRModule | None
) -> dict[str, np.ndarray]:
    """32- and 64-bit integers are indices or masks: they stay inside their table, or 0 and 1."""
    rng = np.random.default_rng(0)
    wide = {name for name, t in types.items() if t.dtype.endswith(("int32", "int64"))}
    nodes = Graph(mod["main"].body).nodes if wide and mod is not None else []
    variables = {str(node.expr.name_hint): node for node in nodes if node.kind is Kind.VAR}
    inputs = {}
    for name, tensor in types.items():
        if name in given:
            inputs[name] = given[name]
        elif name in wide:
            low, high = _range(variables[name]) if name in variables else (1, 2)
            inputs[name] = np.asarray(rng.integers(low, high, tensor.shape), tensor.dtype)
        else:
            inputs[name] = random_array(tensor, rng)
    return inputs


def _range(variable: Node) -> tuple[int, int]:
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
    return low, max(low + 1, min(rows, default=2))
