"""The last stage of a build: from an optimised module to the library."""

from collections.abc import Callable

import tvm
from tvm import relay
from tvm.relay.backend.executor_factory import GraphExecutorFactoryModule

from tvm_ext.codegen.executor_graph import ExecutorGraph
from tvm_ext.codegen.external import compile_regions
from tvm_ext.codegen.factory import give_weights
from tvm_ext.codegen.llvm import compile_entries
from tvm_ext.codegen.lowering import lower
from tvm_ext.codegen.summary import describe_kernels, describe_memory, enforce_limit
from tvm_ext.ir.modules import Arrays
from tvm_ext.ir.passes import module_pass, typed
from tvm_ext.memory.planner import Planner
from tvm_ext.memory.program import Plan, Program, Role
from tvm_ext.memory.verifier import verify
from tvm_ext.support import findings, stock


def compile_library(
    mod: tvm.IRModule,
    target: tvm.target.Target,
    *,
    executor: relay.backend.Executor | None = None,
    runtime: relay.backend.Runtime | None = None,
    mod_name: str = "default",
    memory_limit_bytes: int | None = None,
    source: tvm.IRModule | None = None,
    params: Arrays | None = None,
) -> GraphExecutorFactoryModule:
    """Compile a static module with bound weights for an LLVM target, as `relay.build` would.

    `source` and `params` are what the user gave, if `mod` was made from them. The library then
    keeps the weights that earlier stages have made, instead of copying them.
    """
    executor = relay.backend.Executor("graph") if executor is None else executor
    runtime = relay.backend.Runtime("cpp") if runtime is None else runtime
    mod = typed(mod)
    with stock.quiet_and_offline():
        lowered = lower(mod, target)
        plan = plan_memory(mod, lowered.program, memory_limit_bytes)
        graph = ExecutorGraph(lowered, plan, f"tvmgen_{mod_name}")
        memory = describe_memory(graph)
        findings.publish("kernels", describe_kernels(graph))
        findings.publish("memory", memory)
        enforce_limit(memory, memory_limit_bytes)
        modules = compile_entries(graph.entries, target, runtime)
        weights, metadata = dict(graph.params), {}
        if lowered.regions:
            regions = compile_regions(lowered.regions.values(), target, runtime, mod_name)
            # The constant loader has to be the root: it sets a region up when asked for it.
            modules.insert(0, regions.lib)
            weights.update(regions.params)
            metadata.update(regions.function_metadata.items())
    for module in modules[1:]:
        modules[0].import_module(module)
    metadata.update(_function_metadata(graph, target))
    factory = GraphExecutorFactoryModule(
        mod if source is None else source, [target], executor, graph.to_json(), modules[0],
        mod_name, {}, tvm.runtime.convert(metadata),
    )  # fmt: skip
    give_weights(factory, weights, params)
    return factory


def plan_memory(mod: tvm.IRModule, program: Program, limit_bytes: int | None) -> Plan:
    """The passes work on the plan, which Relay cannot express, and leave the module as it is."""
    planner = Planner(program, limit_bytes=limit_bytes)

    def stage(name: str, run: Callable[[], None]) -> tvm.transform.Pass:
        def transform(unchanged: tvm.IRModule) -> tvm.IRModule:
            run()
            return unchanged

        return module_pass(name, transform)

    stages = [
        stage("ShareViews", planner.share_views),
        stage("ComputeInPlace", planner.compute_in_place),
        stage("PlanArena", planner.plan_arena),
    ]
    tvm.transform.Sequential(stages, name="tvm_ext.transform.PlanMemory")(mod)
    plan = planner.plan()
    verify(program, plan)
    return plan


def _function_metadata(graph: ExecutorGraph, target: tvm.target.Target) -> dict[str, tvm.Object]:
    def info(workspace_bytes: int, io_bytes: int, constant_bytes: int) -> tvm.Object:
        return tvm.ir.make_node(
            "relay.backend.FunctionInfo",
            workspace_sizes={target: tvm.tir.const(workspace_bytes, "int64")},
            io_sizes={target: tvm.tir.const(io_bytes, "int64")},
            constant_sizes={target: tvm.tir.const(constant_bytes, "int64")},
            tir_primfuncs={},
            relay_primfuncs={},
        )

    plan = graph.plan
    metadata = {
        "__tvm_main__": info(
            plan.total_bytes(Role.ARENA) + plan.total_bytes(Role.EXTERNAL),
            plan.total_bytes(Role.INPUT) + plan.total_bytes(Role.OUTPUT),
            graph.weight_bytes,
        )
    }
    for step, node in zip(plan.steps, graph.step_nodes, strict=True):
        symbol = graph.nodes[node]["attrs"]["func_name"]
        if step.name not in graph.lowered.regions and symbol not in metadata:
            # Workspaces are part of the arena, so no function needs any beside it.
            metadata[symbol] = info(0, sum(plan.sizes[tensor] for tensor in step.results), 0)
    return metadata
