"""The last stage of a build: from an optimised module to the library."""

from collections.abc import Callable

import tvm
from tvm import relay
from tvm.relay.backend.executor_factory import GraphExecutorFactoryModule

from tvm_ext.codegen.description import Description, describe
from tvm_ext.codegen.graph_executor.factory import write_factory
from tvm_ext.codegen.lowering import lower
from tvm_ext.codegen.summary import enforce_limit, summarize_kernels, summarize_memory
from tvm_ext.ir.modules import Arrays
from tvm_ext.ir.passes import module_pass, typed
from tvm_ext.memory.planner import Planner
from tvm_ext.memory.program import Plan, Program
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
    source = mod if source is None else source
    with stock.quiet_and_offline():
        program = describe_module(mod, target, memory_limit_bytes)
        return write_factory(program, target, executor, runtime, mod_name, source, params)


def describe_module(
    mod: tvm.IRModule,
    target: tvm.target.Target,
    memory_limit_bytes: int | None,
    *,
    plans_npu: bool = False,
) -> Description:
    """Lower and plan: all that does not depend on the output format."""
    lowered = lower(mod := typed(mod), target, plans_npu=plans_npu)
    plan = plan_memory(mod, lowered.program, memory_limit_bytes)
    program = describe(lowered, plan, mod["main"])
    findings.publish("kernels", summarize_kernels(program))
    findings.publish("memory", memory := summarize_memory(program))
    enforce_limit(memory, memory_limit_bytes)
    return program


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
