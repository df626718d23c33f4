"""The order of the stages, and nothing else."""

import os
import re
from collections.abc import Sequence
from typing import Any

import tvm
from tvm.relay.backend import Executor, Runtime
from tvm.relay.backend.executor_factory import ExecutorFactoryModule
from tvm.target import Target

from tvm_ext.codegen import build_with_stock, compile_library, reason_for_stock_build
from tvm_ext.ir.depth import require_compilable_depth, require_rewritable_depth
from tvm_ext.ir.modules import Arrays, as_module, bind
from tvm_ext.ir.passes import PREFIX, typed
from tvm_ext.ir.static import obstacle_to_graph_executor
from tvm_ext.kernels import Chooser, Cpu, SelectKernels
from tvm_ext.layout import PackLayouts
from tvm_ext.partition import Partition
from tvm_ext.quantized import LowerQuantized
from tvm_ext.simplify import FoldScales, PrepareInference, Simplify
from tvm_ext.support import stock
from tvm_ext.support.errors import Error, explained
from tvm_ext.support.heap import release_dead_weights
from tvm_ext.support.target import resolve_target
from tvm_ext.tuning import Progress, Stages, Summary, Tuner, read_choices

Records = str | os.PathLike[str] | None


def optimize(
    mod: tvm.IRModule,
    target: Target | str | None = None,
    *,
    params: Arrays | None = None,
    backends: Sequence[str] = (),
    records: Records = None,
) -> tvm.IRModule:
    """The module with its weights bound, simplified, partitioned and in packed layouts.

    It holds only stock operators and external regions. Stock `relay.build` and the VM compile it
    right under `disabled_pass=tvm_ext.transform.UNSAFE_STOCK_PASSES`.

    Args:
        mod: A Relay module or function. It is not changed.
        target: A TVM target. The default is the current one, or else this machine's CPU.
        params: Weights by name, as NumPy or TVM arrays.
        backends: Names of back ends to offload to, such as "dnnl". The first has priority.
        records: A file that `tune` wrote.
    """
    target, mod = resolve_target(target), _bound(mod, params)
    cpu, _ = read_choices(records, mod, target)
    return _optimize(mod, target, cpu, backends, "default")


def build(
    mod: tvm.IRModule,
    target: Target | str | None = None,
    *,
    params: Arrays | None = None,
    backends: Sequence[str] = (),
    records: Records = None,
    memory_limit_bytes: int | None = None,
    executor: Executor | None = None,
    runtime: Runtime | None = None,
    mod_name: str = "default",
) -> ExecutorFactoryModule:
    """Compile a module, as `relay.build` does, under the surrounding `PassContext`.

    Args:
        mod: A Relay module or function. It is not changed.
        target: A TVM target. The default is the current one, or else this machine's CPU.
        params: Weights by name, as NumPy or TVM arrays.
        backends: Names of back ends to offload to, such as "dnnl". The first has priority.
        records: A file that `tune` wrote.
        memory_limit_bytes: Raise `Error` if the working memory would be larger.
        executor: As for `relay.build`. The default is the graph executor.
        runtime: As for `relay.build`. The default is the C++ runtime.
        mod_name: The model's name in the library, and part of its C names.
    """
    target = resolve_target(target)
    executor = Executor("graph") if executor is None else executor
    runtime = Runtime("cpp") if runtime is None else runtime
    if not re.fullmatch(r"\w+", mod_name, re.ASCII):
        raise Error(f'mod_name "{mod_name}" becomes part of C names. Use letters, digits and "_".')
    source = as_module(mod)
    mod = _bound(source, params)
    cpu, tuned = read_choices(records, mod, target)
    mod = _optimize(mod, target, cpu, backends, mod_name)
    require_compilable_depth(mod)
    obstacle = obstacle_to_graph_executor(mod)
    if obstacle and executor.name == "graph":
        raise Error(
            f"the graph executor cannot run this module: {obstacle}. Fix its shapes, or compile "
            "tvm_ext.optimize(mod) for the VM with relay.vm.compile, under "
            "PassContext(disabled_pass=tvm_ext.transform.UNSAFE_STOCK_PASSES)."
        )
    options: dict[str, Any] = {
        "executor": executor,
        "runtime": runtime,
        "mod_name": mod_name,
        "memory_limit_bytes": memory_limit_bytes,
    }
    with explained(f"cannot compile for {target}", "Check that TVM supports the operator there."):
        if reason := reason_for_stock_build(cpu is not None, executor, runtime):
            return build_with_stock(mod, target, reason, **options)
        assert cpu is not None
        release_dead_weights()
        mod = _run("Kernels", [SelectKernels(cpu, tuned.choose)], mod)
        release_dead_weights()
        return compile_library(mod, target, source=source, params=params, **options)


def tune(
    mod: tvm.IRModule,
    target: Target | str | None = None,
    *,
    params: Arrays | None = None,
    records: str | os.PathLike[str],
    seconds: float = 300,
    rpc: str | None = None,
    key: str | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Time kernel schedules, and record the results for `build`. Returns a summary to print.

    Args:
        mod: A Relay module or function. It is not changed.
        target: A TVM target. The default is the current one, or else this machine's CPU.
        params: Weights by name, as NumPy or TVM arrays.
        records: The file to append to. It is made if need be.
        seconds: How long to tune.
        rpc: "HOST:PORT" of a TVM RPC tracker, to measure on its boards.
        key: The boards' key at the tracker.
        progress: Called with the fraction that is done and a line of text.
    """
    resolved = resolve_target(target)
    tuner = Tuner(resolved, records, seconds=seconds, rpc=rpc, key=key, progress=progress)
    mod = _bound(mod, params)

    def compile_with(optimized: tvm.IRModule, cpu: Cpu, choose: Chooser) -> ExecutorFactoryModule:
        require_compilable_depth(optimized)
        with explained(f"cannot compile for {resolved}", "Check that tvm_ext.build succeeds."):
            selected = _run("Kernels", [SelectKernels(cpu, choose)], optimized)
            return compile_library(selected, resolved)

    stages = Stages(lambda cpu: _optimize(mod, resolved, cpu, (), "default"), compile_with)
    return tuner.run(mod, stages)


def _bound(mod: tvm.IRModule, params: Arrays | None) -> tvm.IRModule:
    mod = as_module(mod)
    require_rewritable_depth(mod)
    with explained("the module's types do not agree", "Check it with relay.transform.InferType."):
        return typed(bind(mod, params))


def _optimize(
    mod: tvm.IRModule, target: Target, cpu: Cpu | None, backends: Sequence[str], mod_name: str
) -> tvm.IRModule:
    stages = [PrepareInference(), Simplify(), FoldScales()]
    if backends:
        stages.append(
            Partition([backends] if isinstance(backends, str) else backends, mod_name=mod_name)
        )
    stages += [LowerQuantized(), Simplify()]
    if cpu:
        stages += [PackLayouts(cpu.lanes), Simplify()]
    with target:  # back ends compile their host code for it
        return _run("Optimize", stages, mod)


def _run(name: str, stages: list[tvm.transform.Pass], mod: tvm.IRModule) -> tvm.IRModule:
    """Only a `Sequential` obeys the context's `opt_level`, `disabled_pass` and `required_pass`."""
    with stock.quiet_and_offline():
        return tvm.transform.Sequential(stages, name=PREFIX + name)(mod)
