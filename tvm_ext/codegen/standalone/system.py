"""What a library may count on where it runs."""

from dataclasses import dataclass

from tvm.target import Target

from tvm_ext.support.errors import Error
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


def system_of(target: Target) -> System:
    machine = triple(target)
    is_known = architecture(machine) in ("x86_64", "aarch64", "arm")
    if target.kind.name == "llvm" and "linux" in machine and is_known:
        return LINUX
    raise Error(
        f'standalone libraries are for Linux on x86-64 and Arm, and "{target}" is not. '
        "Choose such a target, or build for TVM's runtime."
    )
