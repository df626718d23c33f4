"""The order of the stages, and nothing else."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tvm
from tvm.relay.backend import Executor, Runtime
from tvm.relay.backend.executor_factory import ExecutorFactoryModule
from tvm.target import Target

from tvm_ext.codegen import build_with_stock, compile_library, reason_for_stock_build
from tvm_ext.codegen.description import Description
from tvm_ext.codegen.library import describe_module
from tvm_ext.codegen.standalone import Standalone, instruction_sets, writing_standalone
from tvm_ext.customization import ReleaseCustomized, is_graph_tuned, keep_customized
from tvm_ext.ir.cases import split_cases
from tvm_ext.ir.dead_weights import DeadWeights
from tvm_ext.ir.depth import require_compilable_depth, require_rewritable_depth
from tvm_ext.ir.extremes import keep_extremes
from tvm_ext.ir.modules import Arrays, as_module, bind
from tvm_ext.ir.passes import PREFIX, retyped
from tvm_ext.ir.static import (
    is_placed_on_devices,
    obstacle_to_graph_executor,
    obstacle_to_planning,
    require_fixed_windows,
)
from tvm_ext.kernels import Chooser, CortexM, Cpu, GrowInPlace, SelectKernels
from tvm_ext.kernels.packings import Packings
from tvm_ext.layout import GatherChannels, PackLayouts
from tvm_ext.partition import ClaimOperators, Partition
from tvm_ext.quantized import FuseQdq, LowerQuantized
from tvm_ext.simplify import ApplyRules, FoldScales, PrepareInference, Simplify, UserRule, UserRules
from tvm_ext.support import stock
from tvm_ext.support.devices import Targets, resolve_targets
from tvm_ext.support.errors import Error, explained
from tvm_ext.support.target import resolve_target
from tvm_ext.tuning import Progress, Stages, Summary, Tuner, read_choices

Records = str | os.PathLike[str] | None


def optimize(
    mod: tvm.IRModule,
    target: Targets = None,
    *,
    params: Arrays | None = None,
    backends: Sequence[str] = (),
    records: Records = None,
    rules: Iterable[UserRule] = (),
) -> tvm.IRModule:
    """The module with its weights bound, simplified, partitioned and in packed layouts.

    It holds only stock operators and external regions. Stock `relay.build` and the VM compile it
    right under `disabled_pass=tvm_ext.transform.UNSAFE_STOCK_PASSES`.

    Args:
        mod: A Relay module or function. It is not changed.
        target: A TVM target, or a list or dict of them. The default is the current one, or else
            this machine's CPU.
        params: Weights by name, as NumPy or TVM arrays.
        backends: Names of back ends to offload to, such as "dnnl". The first has priority.
        records: A file that `tune` wrote.
        rules: Your `DFPatternCallback`s and `ExprMutator`s, to run to a fixed point with ours.
    """
    targets, mod = resolve_targets(target), _bound(mod, params)
    cpu, _ = read_choices(records, mod, targets[0])
    as_written = _reason_to_keep_graph(mod, targets) is not None
    mod = _optimize(mod, targets[0], cpu, backends, rules=rules, as_written=as_written)
    gather = [GatherChannels(cpu.lanes)] if cpu and not as_written else []
    return _run("Release", [*gather, ReleaseCustomized(targets[0])], mod)


def build(
    mod: tvm.IRModule | None = None,
    target: Targets = None,
    target_host: Target | str | None = None,
    executor: Executor | None = None,
    runtime: Runtime | None = None,
    workspace_memory_pools: tvm.WorkspaceMemoryPools | None = None,
    constant_memory_pools: tvm.ConstantMemoryPools | None = None,
    params: Arrays | None = None,
    mod_name: str = "default",
    *,
    ir_mod: tvm.IRModule | None = None,
    backends: Sequence[str] = (),
    records: Records = None,
    memory_limit_bytes: int | None = None,
    rules: Iterable[UserRule] = (),
) -> ExecutorFactoryModule:
    """Compile a module, as `relay.build` does, under the surrounding `PassContext`.

    Args:
        mod: A Relay module or function. It is not changed.
        target: A TVM target, or a list or dict of them. The default is the current one, or else
            this machine's CPU.
        target_host: As for `relay.build`.
        executor: As for `relay.build`. The default is the graph executor.
        runtime: As for `relay.build`. The default is the C++ runtime.
        workspace_memory_pools: As for `relay.build`. Only the AOT executor uses them.
        constant_memory_pools: The same for constants.
        params: Weights by name, as NumPy or TVM arrays.
        mod_name: The model's name in the library, and part of its C names.
        ir_mod: `relay.build`'s name for `mod`.
        backends: Names of back ends to offload to, such as "dnnl". The first has priority.
        records: A file that `tune` wrote.
        memory_limit_bytes: Raise `Error` if the working memory would be larger.
        rules: Your `DFPatternCallback`s and `ExprMutator`s, to run to a fixed point with ours.
    """
    if mod is not None and ir_mod is not None:
        raise Error("mod and ir_mod are two names for one argument. Give one of them.")
    if not isinstance(mod_name, str):
        raise Error(f'mod_name is {mod_name!r}. Give a name, as in mod_name="detector".')
    targets = resolve_targets(target, target_host)
    target, source = targets[0], as_module(ir_mod if mod is None else mod)
    executor = Executor("graph") if executor is None else executor
    runtime = Runtime("cpp") if runtime is None else runtime
    mod = _bound(source, params)
    dead_weights = DeadWeights(mod)
    cpu, tuned = read_choices(records, mod, target)
    kept = _reason_to_keep_graph(mod, targets)
    reason = reason_for_stock_build(target, cpu is not None, executor, runtime, kept)
    mod = _optimize(
        mod, target, cpu, backends, mod_name, rules, as_written=bool(kept),
        keep_weights=True, late_weights=not reason and _only_kernels_see(cpu),
    )  # fmt: skip
    dead_weights.release(mod)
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
        if reason:
            is_on_cpu = targets[0].kind.name in ("llvm", "c")  # a device may lack int64
            # While the user's operators are hidden.
            mod = keep_extremes(mod) if is_on_cpu and not kept else mod
            return build_with_stock(
                _run("Release", [ReleaseCustomized(target)], mod),
                targets,
                reason,
                alters_layouts=is_graph_tuned(),
                workspace_memory_pools=workspace_memory_pools,
                constant_memory_pools=constant_memory_pools,
                **options,
            )
        assert cpu is not None
        mod = _run("Kernels", [SelectKernels(cpu, tuned.choose, late=_only_kernels_see(cpu))], mod)
        dead_weights.release()
        return compile_library(mod, target, source=source, params=params, **options)


def build_standalone(
    mod: tvm.IRModule | Sequence[tvm.IRModule],
    path: str | os.PathLike[str],
    target: Target | str | None = None,
    *,
    params: Arrays | None = None,
    name: str | None = None,
    portable: bool = False,
    cc: str | None = None,
    backends: Sequence[str] = (),
    records: Records = None,
    memory_limit_bytes: int | None = None,
    rules: Iterable[UserRule] = (),
) -> Standalone:
    """Write a library that needs only libc, and its C header, under the surrounding `PassContext`.

    Args:
        mod: A Relay module or function, or a list of one model at several shapes. None is changed.
        path: A .so or .a file. The header goes beside it.
        target: A TVM target. The default is the current one, or else this machine's CPU.
        params: Weights by name, as NumPy or TVM arrays.
        name: What the C names start with. The default is the file's name.
        portable: Hold code for every CPU of the target's architecture, and choose at run time.
        cc: The command of a C compiler for the target. The default is found on the path.
        backends: Names of back ends to offload to. The first has priority.
        records: A file that `tune` wrote.
        memory_limit_bytes: Raise `Error` if the intermediate tensors would need more.
        rules: Your `DFPatternCallback`s and `ExprMutator`s, to run to a fixed point with ours.
    """
    resolved, rules = resolve_target(target), list(rules)
    given = mod if isinstance(mod, list | tuple) else [mod]
    cases = [_bound(case, params) for one in given for case in split_cases(as_module(one))]
    packings = Packings(across_programs=True) if portable or len(cases) > 1 else None

    def described(mod: tvm.IRModule, target: Target) -> Description:
        cpu, tuned = read_choices(records, mod, target)
        cpu = replace(cpu, portable=portable) if cpu else CortexM.of(target)
        dead_weights = DeadWeights(mod)
        mod = _optimize(
            mod, target, cpu, backends, writer.names.model, rules,
            keep_weights=True, late_weights=_only_kernels_see(cpu),
        )  # fmt: skip
        dead_weights.release(mod)
        require_compilable_depth(mod)
        require_fixed_windows(mod)
        if obstacle := obstacle_to_planning(mod):
            raise Error(
                f"a standalone library cannot run this module: {obstacle}. Fix its shapes, or "
                "bound its free dimensions with --up-to (up_to= in tvm_ext.load)."
            )
        passes = [GrowInPlace(), SelectKernels(cpu, tuned.choose, packings)] if cpu else []
        mod = _run("Kernels", passes, mod)
        dead_weights.release()
        return describe_module(mod, target, memory_limit_bytes, plans_npu=True)

    with writing_standalone(path, resolved, cases, name=name, cc=cc) as writer:
        failure = f"cannot compile for {resolved}", "Check that TVM supports the operator there."
        with explained(*failure), stock.quiet_and_offline():
            for label, tier in instruction_sets(resolved, cases, portable=portable).items():
                for case in cases:
                    writer.add(described(case, tier), tier, label)
        return writer.write()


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

    stages = Stages(lambda cpu: _optimize(mod, resolved, cpu, (), keep_weights=True), compile_with)
    return tuner.run(mod, stages)


def _bound(mod: tvm.IRModule, params: Arrays | None) -> tvm.IRModule:
    mod = as_module(mod)
    require_rewritable_depth(mod)
    with explained("the module's types do not agree", "Check it with relay.transform.InferType."):
        return retyped(bind(mod, params))  # a user's pass may leave stale types


def _reason_to_keep_graph(mod: tvm.IRModule, targets: Sequence[Target]) -> str | None:
    """What TVM has to find in the graph as it was written."""
    if len(targets) > 1 or is_placed_on_devices(mod):
        return "several targets or devices"
    return "the records of AutoTVM's graph tuner" if is_graph_tuned() else None


def _only_kernels_see(cpu: Cpu | None) -> bool:
    """Whether `SelectKernels` will get the packed module, and nobody else."""
    is_watched = len(tvm.transform.PassContext.current().instruments)
    return cpu is not None and not is_watched and stock.is_enabled(SelectKernels(cpu))


def _optimize(
    mod: tvm.IRModule,
    target: Target,
    cpu: Cpu | None,
    backends: Sequence[str],
    mod_name: str = "default",
    rules: Iterable[UserRule] = (),
    *,
    as_written: bool = False,
    keep_weights: bool = False,
    late_weights: bool = False,
) -> tvm.IRModule:
    backends = [backends] if isinstance(backends, str) else backends
    yours, simplify = UserRules(rules), Simplify(keep_weights=keep_weights)
    with_yours = Simplify(rules=yours, keep_weights=keep_weights)
    keep = partial(keep_customized, target, known={})
    keep_hooked = keep(records=False)
    stages = [ApplyRules(yours)] if yours.rules else []
    if backends:
        stages.append(ClaimOperators(backends))
    if not as_written:
        stages += [keep_hooked, PrepareInference(), with_yours, FoldScales()]
        stages += [with_yours] if yours.rules else []
        stages.append(FuseQdq())
    if backends:
        stages.append(Partition(backends, mod_name=mod_name))
    stages += [keep(records=not as_written), LowerQuantized()]
    if not as_written:
        stages += [keep_hooked, simplify]
        stages += [PackLayouts(cpu.lanes, late_weights=late_weights), simplify] if cpu else []
    with target:  # back ends compile their host code for it
        return _run("Optimize", stages, mod)


def _run(name: str, stages: list[tvm.transform.Pass], mod: tvm.IRModule) -> tvm.IRModule:
    """Only a `Sequential` obeys the context's `opt_level`, `disabled_pass` and `required_pass`."""
    with stock.quiet_and_offline():
        return tvm.transform.Sequential(stages, name=PREFIX + name)(mod)
