"""Making inputs for a module, binding its weights, and comparing its results."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, TensorType, address, constant, read_type
from tvm_ext.ir.passes import typed, with_functions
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
    body = Graph(main.body).rewrite(
        lambda node, _: weights.get(address(node.expr)) if node.kind is Kind.VAR else None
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


def random_array(tensor: TensorType, rng: np.random.Generator) -> np.ndarray:
    """Floats from (-1, 1); integers from [-100, 100), or from [0, 200) without a sign."""
    if tensor.dtype == "bool":
        return np.asarray(rng.random(tensor.shape) < 0.5)
    if "int" in tensor.dtype:
        low = 0 if tensor.dtype.startswith("u") else -100
        return np.asarray(rng.integers(low, low + 200, tensor.shape), tensor.dtype)
    return np.asarray(rng.uniform(-1, 1, tensor.shape), tensor.dtype)


def random_inputs(mod: tvm.IRModule, *, given: Arrays | None = None, seed: int = 0) -> dict:
    """An array for each parameter of `main`: the given one, or a seeded random one."""
    rng = np.random.default_rng(seed)
    inputs = {}
    for var in typed(mod)["main"].params:
        name, tensor = str(var.name_hint), read_type(var.checked_type)
        if given and name in given:
            inputs[name] = given[name]
        elif isinstance(tensor, TensorType):
            inputs[name] = random_array(tensor, rng)
        else:
            raise Error(f'input "{name}" is no tensor of fixed shape. Give it in inputs={{...}}.')
    return inputs
