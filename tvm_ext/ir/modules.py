"""Taking a caller's module, and binding its weights."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, TensorType, address, constant, read_type
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import with_functions
from tvm_ext.support.errors import Error

Arrays = Mapping[str, Any]  # NumPy or TVM arrays by name


def as_module(mod: tvm.IRModule | relay.Expr) -> tvm.IRModule:
    """A module with a function `main`, from one or from a Relay function."""
    if isinstance(mod, relay.Expr):
        mod = tvm.IRModule.from_expr(mod)
    if not isinstance(mod, tvm.IRModule):
        raise Error(
            f"expected a Relay module, got {type(mod).__name__}. "
            "Read a model file with mod, params = tvm_ext.load(path)."
        )
    if "main" not in (name.name_hint for name in mod.get_global_vars()):
        raise Error('the module has no function "main". Name its entry function so.')
    return mod


def bind(mod: tvm.IRModule, params: Arrays | None) -> tvm.IRModule:
    """A module in which the named parameters of `main` are constants. Other names are ignored."""
    main = mod["main"]
    weights = {
        address(var): _weight(var, params[var.name_hint])
        for var in main.params
        if params and var.name_hint in params
    }
    if not weights:
        return mod
    body = rewrite(
        Graph(main.body),
        lambda node, _: weights.get(address(node.expr)) if node.kind is Kind.VAR else None,
    )
    inputs = [var for var in main.params if address(var) not in weights]
    bound = relay.Function(inputs, body, main.ret_type, main.type_params, main.attrs, main.span)
    if len(relay.analysis.free_vars(bound)):  # the body of a called closure uses a weight
        free = relay.analysis.free_vars(bound)
        body = relay.bind(body, {var: weights[address(var)] for var in free})
        bound = relay.Function(inputs, body, main.ret_type, main.type_params, main.attrs, main.span)
    return with_functions(mod, {mod.get_global_var("main"): bound})


def _weight(var: relay.Var, value: Any) -> relay.Constant:
    if not isinstance(value, relay.Constant):
        value = relay.Constant(value) if isinstance(value, tvm.nd.NDArray) else constant(value)
    wanted = read_type(var.type_annotation)
    given = TensorType(tuple(value.data.shape), str(value.data.dtype))
    if isinstance(wanted, TensorType) and wanted != given:
        raise Error(
            f'params["{var.name_hint}"] is {given.dtype}{list(given.shape)}, but the module takes '
            f"{wanted.dtype}{list(wanted.shape)}. Give an array of that type and shape."
        )
    return value
