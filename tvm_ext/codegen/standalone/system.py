"""What a library may count on where it runs."""

import re
from dataclasses import dataclass, replace

from tvm.target import Target, codegen

from tvm_ext.support.errors import Error
from tvm_ext.support.microcontrollers import WEIGHTS_SECTION, is_cortex_m
from tvm_ext.support.target import architecture, triple


@dataclass(frozen=True, kw_only=True)
class System:
    sources: tuple[str, ...]  # the files of c/ that define what c/system.h declares
    entries: tuple[str, ...]  # the files of c/ with further ways in, on top of the interface
    has_threads: bool
    context_bytes: int  # the arena's share for the context and the pool, apart from shapes
    worker_bytes: int  # and for each thread, apart from its scratch
    weights_section: str
    compiler_flags: tuple[str, ...]
    libraries: tuple[str, ...]
    # For llc, where objects must differ from TVM's own: as firmware's do, for a linker script.
    code_flags: tuple[str, ...] = ()

    @property
    def is_bare(self) -> bool:
        return "bare_metal.c" in self.sources


LINUX = System(
    sources=("linux_machine.c", "linux_threads.c"),
    entries=("loadable.c", "tvm_ffi.c"),
    has_threads=True,
    context_bytes=1024,
    worker_bytes=64,
    weights_section=".rodata.weights",
    compiler_flags=("-fPIC", "-D_GNU_SOURCE"),
    libraries=("-lm", "-lpthread"),
)


def _cortex_m(target: Target) -> System:
    if not (cpu := target.attrs.get("mcpu")):
        raise Error(f'"{target}" names no CPU. Add yours, as in -mcpu=cortex-m55.')
    abi = target.attrs.get("mfloat-abi") or ("hard" if triple(target).endswith("hf") else "soft")
    if abi == "hard" and not codegen.target_has_features("fpregs", target):
        raise Error(
            f'"{target}" passes floats in registers that it lacks. End its triple in "eabi".'
        )
    # Of a CPU's optional parts, only Helium would show in what GCC makes of our C.
    usual = Target({"kind": "llvm", "mtriple": triple(target), "mcpu": cpu})
    has_mve, usually = (codegen.target_has_features("mve", x) for x in (target, usual))
    for_gcc = f"{cpu}+nomve" if usually and not has_mve else cpu
    sections = ("-ffunction-sections", "-fdata-sections")
    return System(
        sources=("bare_metal.c",),
        entries=(),
        has_threads=False,
        context_bytes=256,
        worker_bytes=0,
        weights_section=WEIGHTS_SECTION,
        compiler_flags=(
            *("-mthumb", f"-mcpu={for_gcc}", f"-mfloat-abi={abi}"),
            *("-Os", "-fstack-usage", *sections),
        ),
        libraries=(),
        code_flags=(
            f"--mtriple={re.sub('^arm', 'thumb', triple(target))}",
            *(f"--mcpu={cpu}", f"--mattr={','.join(map(str, target.attrs.get('mattr', ())))}"),
            *("--relocation-model=static", f"--float-abi={abi}", "--stack-size-section"),
            *("--function-sections", "--data-sections"),
        ),
    )


def system_of(target: Target) -> System:
    machine = triple(target)
    if target.kind.name == "llvm" and is_cortex_m(target):
        return _cortex_m(target)
    is_known = architecture(machine) in ("x86_64", "aarch64", "arm")
    if target.kind.name == "llvm" and "linux" in machine and is_known:
        # The libgcc of Debian's compiler for musl is glibc's, and its atomics call into that.
        is_arm_musl = "musl" in machine and architecture(machine) == "aarch64"
        flags = (*LINUX.compiler_flags, *["-mno-outline-atomics"] * is_arm_musl)
        return replace(LINUX, compiler_flags=flags)
    raise Error(
        f'standalone libraries are for Linux on x86-64 and Arm, and for Cortex-M; "{target}" is '
        "neither. Choose such an llvm target, or build for TVM's runtime."
    )
