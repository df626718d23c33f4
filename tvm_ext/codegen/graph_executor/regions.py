"""Compiling external regions, by letting stock TVM build a module that only calls them."""

from collections.abc import Iterable

import tvm
from tvm import relay
from tvm.relay.backend.executor_factory import GraphExecutorFactoryModule

from tvm_ext.backends.backend import generating_for
from tvm_ext.support import stock


def compile_regions(
    regions: Iterable[relay.Function],
    target: tvm.target.Target,
    runtime: relay.backend.Runtime,
    mod_name: str,
) -> GraphExecutorFactoryModule:
    """A library with the regions under their symbols, behind TVM's constant loader."""
    functions = {str(region.attrs["global_symbol"]): region for region in regions}
    stub, calls = tvm.IRModule(), []
    parameters: list[relay.Var] = []
    for symbol, region in functions.items():
        name = relay.GlobalVar(symbol)
        stub[name] = region.with_attr({"Inline": 1, "Primitive": 1})
        arguments = [_placeholder(var.checked_type, parameters) for var in region.params]
        calls.append(relay.Call(name, arguments))
    stub["main"] = relay.Function(parameters, relay.Tuple(calls))
    with generating_for(target):
        return stock.build(
            relay.transform.InferType()(stub), target, runtime=runtime, mod_name=mod_name
        )


def _placeholder(value_type: tvm.ir.Type, parameters: list[relay.Var]) -> relay.Expr:
    if isinstance(value_type, relay.TupleType):
        return relay.Tuple([_placeholder(member, parameters) for member in value_type.fields])
    parameters.append(relay.Var(f"argument_{len(parameters)}", value_type))
    return parameters[-1]
