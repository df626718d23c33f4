"""A program's kernels as object files, which export one function for each body."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from tvm.relay.backend import Runtime
from tvm.target import Target

from tvm_ext.codegen.bodies import Body
from tvm_ext.codegen.description import Description
from tvm_ext.codegen.llvm import compile_bodies
from tvm_ext.codegen.standalone.detaching import detach
from tvm_ext.codegen.standalone.names import Names
from tvm_ext.codegen.standalone.system import System
from tvm_ext.codegen.standalone.toolchain import run_llvm
from tvm_ext.memory.program import Role
from tvm_ext.support.errors import Error

_LAUNCHER = "__TVMBackendParallelLaunch"


@dataclass(frozen=True)
class Kernels:
    """Each function takes its body's pointers, the team, the scratch and its body's sizes."""

    symbols: dict[Body, str]
    objects: list[Path]
    scratch_bytes: int  # for each thread
    is_parallel: bool
    sorts: bool


def compile_kernels(
    program: Description, target: Target, system: System, names: Names, prefix: Path
) -> Kernels:
    """The objects' paths, and the functions' names, start with `prefix`."""
    stem, sort_symbol = names.private(prefix.name), names.private("sort_row")
    detached = {
        body: detach(
            replace(body, unaligned=positions, symbol=f"{stem}_{body.name}"),
            has_threads=system.has_threads,
            sort_symbol=sort_symbol,
        )
        for body, positions in _callers_pointers(program).items()
    }
    bodies = [kernel.body for kernel in detached.values()]
    modules = compile_bodies(bodies, lambda _: [], target, Runtime("cpp")) if bodies else []

    def save(number: int) -> Path:
        path = prefix.with_name(f"{stem}_{number}.o")
        if system.code_flags:
            modules[number].save(str(code := path.with_suffix(".bc")))
            run_llvm("llc", "-O2", "--filetype=obj", *system.code_flags, code, "-o", path)
        else:
            modules[number].save(str(path))
        renamed = f"--redefine-sym={_LAUNCHER}={names.private('launch')}"
        kept = (f"--keep-global-symbol={symbol}" for symbol in (_LAUNCHER, names.private("*")))
        run_llvm("objcopy", "--strip-debug", "--wildcard", renamed, *kept, path)
        _require_no_runtime(path)
        return path

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(save, range(len(modules))))
    return Kernels(
        {body: str(kernel.body.symbol) for body, kernel in detached.items()},
        objects,
        max((kernel.scratch_bytes for kernel in detached.values()), default=0),
        any(kernel.is_parallel for kernel in detached.values()),
        any(kernel.sorts for kernel in detached.values()),
    )


def _callers_pointers(program: Description) -> dict[Body, frozenset[int]]:
    """For each body, the pointers that may lead into a buffer of the caller's."""
    found: dict[Body, frozenset[int]] = {}
    for call in program.calls:
        if call.body:
            roles = (program.storages[tensor.place.storage].role for tensor in call.operands)
            outside = {i for i, role in enumerate(roles) if role in (Role.INPUT, Role.OUTPUT)}
            found[call.body] = found.get(call.body, frozenset()) | outside
    return found


def _require_no_runtime(path: Path) -> None:
    """Only TVM's loader fills these pointers in, so a call through one would crash."""
    if needed := [s for s in run_llvm("nm", "-j", path).split() if s.startswith("__TVM")]:
        raise Error(
            f"a kernel of TVM's needs {needed[0].lstrip('_')} from TVM's runtime, which a "
            "standalone library lacks. Build this model for TVM's runtime."
        )
