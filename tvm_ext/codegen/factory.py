"""Wrapping a library as `relay.build` does, without a second copy of the weights."""

import itertools

import tvm
from tvm import relay
from tvm.relay.backend.executor_factory import GraphExecutorFactoryModule

from tvm_ext.ir.graph import Graph, Kind
from tvm_ext.ir.modules import Arrays
from tvm_ext.ir.passes import open_functions


def give_weights(
    factory: GraphExecutorFactoryModule,
    weights: dict[str, tvm.nd.NDArray],
    users_params: Arrays | None,
) -> None:
    """Hand the weights to a factory that was made without any, as its constructor copies them all.

    Only arrays that the user holds, in `ir_mod` or `users_params`, and might change, are copied.
    """
    given = list((users_params or {}).values())
    for _, function in open_functions(factory.ir_mod):
        given += [node.expr for node in Graph(function.body).nodes if node.kind is Kind.CONSTANT]
    arrays = (value.data if isinstance(value, relay.Constant) else value for value in given)
    borrowed = {_memory(array) for array in arrays if isinstance(array, tvm.nd.NDArray)}
    factory.params = {
        name: tvm.nd.array(array) if _memory(array) in borrowed else array
        for name, array in weights.items()
    }
    factory.module = tvm.get_global_func("tvm.graph_executor_factory.create")(
        factory.graph_json,
        factory.lib,
        factory.libmod_name,
        *itertools.chain(*factory.params.items()),
    )


def _memory(array: tvm.nd.NDArray) -> int:
    return array.handle.contents.data
