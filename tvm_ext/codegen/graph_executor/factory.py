"""Writing a program as the factory that `relay.build` returns, without a copy of the weights."""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import tvm
from tvm import relay
from tvm.relay.backend import Executor, Runtime
from tvm.relay.backend.executor_factory import GraphExecutorFactoryModule
from tvm.target import Target

from tvm_ext.codegen.bodies import Body
from tvm_ext.codegen.description import Description
from tvm_ext.codegen.graph_executor.entry_points import compile_entries
from tvm_ext.codegen.graph_executor.exporting import export_factory
from tvm_ext.codegen.graph_executor.graph_json import ExecutorGraph
from tvm_ext.codegen.graph_executor.regions import compile_regions
from tvm_ext.codegen.stamp import VERSION, Stamp
from tvm_ext.ir.graph import Graph, Kind
from tvm_ext.ir.modules import Arrays, as_module
from tvm_ext.ir.output_names import output_names
from tvm_ext.ir.passes import open_functions
from tvm_ext.memory.program import Role
from tvm_ext.support import findings


class Factory(GraphExecutorFactoryModule):
    """Its kernels are in several LLVM modules, compiled side by side, but `save` writes just one.

    So `lib` and `get_lib()` compile them again as one module, when they are first asked for.
    """

    code: tvm.runtime.Module  # what the factory runs and exports
    compile_as_one: Callable[[], list[tvm.runtime.Module]] | None = None
    _as_one: tvm.runtime.Module | None = None

    @property
    def lib(self) -> tvm.runtime.Module:
        if self._as_one is None and self.compile_as_one is not None:
            (self._as_one,) = self.compile_as_one()
        return self.code if self._as_one is None else self._as_one

    @lib.setter
    def lib(self, module: tvm.runtime.Module) -> None:
        self.code, self.compile_as_one, self._as_one = module, None, None

    def export_library(
        self, file_name: Any, fcompile: Any = None, addons: Any = None, **kwargs: Any
    ) -> Any:
        return export_factory(self.module, file_name, fcompile=fcompile, addons=addons, **kwargs)


def code_of(factory: GraphExecutorFactoryModule) -> tvm.runtime.Module:
    """The modules with the kernels, at no further cost."""
    return factory.code if isinstance(factory, Factory) else factory.lib


def write_factory(
    program: Description,
    target: Target,
    executor: Executor,
    runtime: Runtime,
    mod_name: str,
    source: tvm.IRModule,
    params: Arrays | None,
) -> GraphExecutorFactoryModule:
    """Only weights that the user holds and might change, in `source` or `params`, are copied."""
    graph = ExecutorGraph(program, re.sub(r"\W", "_", f"tvmgen_{mod_name}", flags=re.ASCII))
    findings.publish("nodes", {node["name"]: index for index, node in enumerate(graph.nodes)})
    modules = compile_entries(graph.entries, target, runtime)
    weights, metadata = dict(graph.params), _function_metadata(program, graph, target)
    if regions := [call.region for call in program.calls if call.region is not None]:
        external = compile_regions(regions, target, runtime, mod_name)
        # The constant loader has to be the root: it sets a region up when asked for it.
        modules.insert(0, external.lib)
        weights.update(external.params)
        metadata = {**dict(external.function_metadata.items()), **metadata}
    for module in modules[1:]:
        modules[0].import_module(module)
    factory = Factory(
        source, [target], executor, graph.to_json(), modules[0], mod_name, {},
        tvm.runtime.convert(metadata),
    )  # fmt: skip
    if len(modules) > 1 and not regions:
        factory.compile_as_one = partial(
            compile_entries, graph.entries, target, runtime, in_one=True
        )
    borrowed = _memory_of_weights(source, params)
    factory.params = {
        name: tvm.nd.array(array) if array.handle.contents.data in borrowed else array
        for name, array in weights.items()
    }
    return stamped(factory, target)


def stamped(factory: GraphExecutorFactoryModule, target: Target) -> GraphExecutorFactoryModule:
    """Stamp the graph, and make the runtime module again, as the constructor would copy weights."""
    stamp = {"version": VERSION, **asdict(Stamp.of_target(target, factory.libmod_name))}
    count = len(json.loads(factory.graph_json, strict=False)["heads"])
    stamp["outputs"] = output_names(as_module(factory.ir_mod)["main"], count)
    findings.publish("stamp", {key: stamp[key] for key in ("triple", "cpu")})
    # Joined as text: Python's JSON writer would respell names in escapes that TVM cannot read.
    head = factory.graph_json.rstrip().removesuffix("}")
    factory.graph_json = f'{head}, "metadata": {json.dumps({"tvm_ext": stamp})}}}'
    weights = itertools.chain(*factory.params.items())
    create = tvm.get_global_func("tvm.graph_executor_factory.create")
    factory.module = create(factory.graph_json, code_of(factory), factory.libmod_name, *weights)
    return factory


def _memory_of_weights(mod: tvm.IRModule, params: Arrays | None) -> set[int]:
    given = list((params or {}).values())
    for _, function in open_functions(mod):
        given += [n.expr for n in Graph.of(function.body).nodes if n.kind is Kind.CONSTANT]
    arrays = (value.data if isinstance(value, relay.Constant) else value for value in given)
    return {array.handle.contents.data for array in arrays if isinstance(array, tvm.nd.NDArray)}


def _function_metadata(
    program: Description, graph: ExecutorGraph, target: Target
) -> dict[str, tvm.Object]:
    def info(
        workspace_bytes: int, io_bytes: int, constant_bytes: int, body: Body | None = None
    ) -> tvm.Object:
        return tvm.ir.make_node(
            "relay.backend.FunctionInfo",
            workspace_sizes={target: tvm.tir.const(workspace_bytes, "int64")},
            io_sizes={target: tvm.tir.const(io_bytes, "int64")},
            constant_sizes={target: tvm.tir.const(constant_bytes, "int64")},
            tir_primfuncs={target: tvm.tir.PrimFunc(body.pointers, body.statement)} if body else {},
            relay_primfuncs={},
        )

    working_bytes = program.total_bytes(Role.ARENA, Role.EXTERNAL)
    io_bytes = program.total_bytes(Role.INPUT, Role.OUTPUT)
    metadata = {"__tvm_main__": info(working_bytes, io_bytes, program.weight_bytes)}
    for call in program.calls:
        if (symbol := graph.symbols.get(call.name)) and symbol not in metadata:
            # Workspaces are part of the arena, so no function needs any beside it.
            metadata[symbol] = info(
                0, sum(tensor.size_bytes for tensor in call.results), 0, call.body
            )
    return metadata
