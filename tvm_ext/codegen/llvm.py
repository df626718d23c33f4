"""Compiling kernel bodies with LLVM, together with the functions of a format that call them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import tvm
from tvm import tir

from tvm_ext.codegen import short_pipeline
from tvm_ext.codegen.bodies import Body, transform
from tvm_ext.kernels import Cpu
from tvm_ext.memory.program import ALIGNMENT
from tvm_ext.support.microcontrollers import is_cortex_m
from tvm_ext.support.target import architecture, triple

_MOST_BODIES_ALONE = 6
# A module costs 15 ms, and the last one leaves the other threads idle.
_BODIES_PER_MODULE = 3
_MOST_MODULES = 16
Callers = Callable[[Body | None], list[tir.PrimFunc]]  # None stands for those that call no body


def compile_bodies(
    bodies: Sequence[Body | None],
    callers: Callers,
    target: tvm.target.Target,
    runtime: tvm.relay.backend.Runtime,
    *,
    in_one: bool = False,
) -> list[tvm.runtime.Module]:
    """LLVM modules that hold each body once, beside its callers."""
    if not bodies:
        return [empty_module(str(target))]
    target = _tuned(target)
    # LLVM's command-line options are global, and a system library registers one module.
    alone = "cl-opt" in target.attrs or ("system-lib" in runtime and runtime["system-lib"])
    shares = [bodies] if alone or in_one or len(bodies) <= _MOST_BODIES_ALONE else _shares(bodies)

    # Late bodies are written here, and passes run under the caller's context, while LLVM works.
    with ThreadPoolExecutor(workers(len(shares))) as pool:
        jobs = []
        for share in shares:
            mod = _module(share, callers, target).with_attr("runtime", runtime)
            jobs.append(
                pool.submit(_optimized, mod, target, not alone and _suits_few_passes(share, target))
            )
        return [job.result() for job in jobs]


def _shares(bodies: Sequence[Body | None]) -> list[Sequence[Body | None]]:
    """The bodies of each module. They do not depend on this machine, so neither does the code."""
    shares: list[Sequence[Body | None]] = []
    for is_ours in (True, False):
        alike = [body for body in bodies if (body is None or body.is_ours) == is_ours]
        count = min(-(-len(alike) // _BODIES_PER_MODULE), _MOST_MODULES)
        shares += [alike[index::count] for index in range(count)]
    return shares


def _suits_few_passes(bodies: Sequence[Body | None], target: tvm.target.Target) -> bool:
    """TVM's kernels count on level 3, and so do ours for Arm. The user's options go to TVM."""
    return (
        all(body is None or body.is_ours for body in bodies)
        and architecture(triple(target)) == "x86_64"
        and not any(option in target.attrs for option in ("opt-level", "jit"))
        and short_pipeline.is_available()
    )


def _optimized(
    mod: tvm.IRModule, target: tvm.target.Target, few_passes: bool
) -> tvm.runtime.Module:
    def build(target: tvm.target.Target) -> tvm.runtime.Module:
        with target:
            return tvm.get_global_func("target.build.llvm")(mod, target)

    return short_pipeline.optimized(build, target) if few_passes else build(target)


def empty_module(target: str) -> tvm.runtime.Module:
    return tvm.get_global_func("codegen.LLVMModuleCreate")(target, "empty_module")


def workers(jobs: int) -> int:
    """The threads on which LLVM runs."""
    return min(jobs, os.cpu_count() or 1)


def _tuned(target: tvm.target.Target) -> tvm.target.Target:
    """With the heuristics that our kernels count on. The user's features come later, and win."""
    if target.attrs.get("opt-level", 1) == 0:  # LLVM aborts on a private body that is not inlined
        target = tvm.target.Target({**target.export(), "opt-level": 1})
    if is_cortex_m(target):  # which has only Thumb; TVM warns of that name in every module
        return tvm.target.Target(
            {**target.export(), "mtriple": triple(target).replace("thumb", "arm", 1)}
        )
    cpu = Cpu.of(target)
    if cpu is None or not cpu.llvm_tuning:
        return target
    features = [*cpu.llvm_tuning, *map(str, target.attrs.get("mattr", ()))]
    return tvm.target.Target({**target.export(), "mattr": features})


def _module(
    bodies: Sequence[Body | None], callers: Callers, target: tvm.target.Target
) -> tvm.IRModule:
    mod = tvm.IRModule({body.global_var: _internal(body, target) for body in bodies if body})
    with target:
        for lowering in (
            tir.transform.UnrollLoop(),
            tir.transform.FP8ComputeLegalize(),
            tir.transform.FP8StorageLegalize(),
            tir.transform.BF16StorageLegalize(),
            tir.transform.LowerTVMBuiltin(),
            tir.transform.LowerCustomDatatypes(),
            tir.transform.LowerIntrin(),
        ):
            mod = lowering(mod)
    functions = dict(mod.functions.items())
    for name, function in functions.items():
        if not (statement := _without_value_lets(function.body)).same_as(function.body):
            functions[name] = function.with_body(statement)  # which walks all of it
    for body in bodies:
        for caller in callers(body):
            functions[tvm.ir.GlobalVar(caller.attrs["global_symbol"])] = caller
    return tvm.IRModule(functions)


def _internal(body: Body, target: tvm.target.Target) -> tir.PrimFunc:
    """A compute scope becomes an LLVM function that is never inlined, on `noalias` pointers."""
    zero = tir.const(0, "int32")
    statement = tir.AttrStmt(zero, "compute_scope", tir.StringImm(body.name), body.statement)
    for position, pointer in enumerate(body.pointers):
        if position not in body.unaligned:
            statement = tir.AttrStmt(pointer, "storage_alignment", ALIGNMENT, statement)
    statement = tir.AttrStmt(zero, "device_id", zero, statement)
    # With an unaligned pointer it must be exported: LLVM aborts if it drops a private one's.
    exported = {"global_symbol": body.symbol} if body.symbol else {}
    attrs = tvm.ir.make_node(
        "DictAttrs", target=target, **exported, **{"tir.noalias": tir.const(True)}
    )
    parameters = [*body.pointers, *(symbol.var for symbol in body.sizes)]
    return tir.PrimFunc(parameters, statement, tvm.ir.PrimType("int32"), attrs=attrs)


def _without_value_lets(statement: tir.Stmt) -> tir.Stmt:
    """Bind floats and vectors through the stack, from where LLVM lifts them into registers.

    TVM emits a #dbg_declare for each let, and LLVM 22 accepts only pointers and integers there.
    """
    loads = {}

    def rebind(let: tir.LetStmt | tir.Let) -> tir.Stmt | tir.PrimExpr | None:
        dtype = let.var.dtype
        if "x" not in dtype and "float" not in dtype:
            return None
        if isinstance(let, tir.Let):
            return tir.stmt_functor.substitute(let.body, {let.var: let.value})
        stored = dtype.replace("uint1x", "int8x")
        slot = tir.decl_buffer([1], stored, let.var.name)
        loads[let.var] = tir.BufferLoad(slot, [0]).astype(dtype)
        body = tir.SeqStmt([tir.BufferStore(slot, let.value.astype(stored), [0]), let.body])
        return tir.Allocate(slot.data, stored, [1], tir.const(True), body)

    statement = transform(statement, rebind, "tir.LetStmt", "tir.Let")
    return tir.stmt_functor.substitute(statement, loads) if loads else statement
