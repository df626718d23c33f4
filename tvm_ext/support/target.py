"""Turning what users give as a target into a checked TVM target."""

import difflib
import re

from tvm.target import Target, codegen

from tvm_ext.support.errors import Error, explained

_ALIASES = (
    ("arm64e?", "aarch64"),
    ("armv.*", "arm"),
    ("thumbv.*", "thumb"),
    ("i.86", "i386"),
    ("amd64", "x86_64"),
)


def resolve_target(target: Target | str | dict | None) -> Target:
    """The target with its host. None is `Target.current()`, or else this machine's CPU."""
    if target is None:
        target = Target.current() or f"llvm -mcpu={codegen.llvm_get_system_cpu()}"
    if isinstance(target, str) and target.split()[:1] == ["llvm"]:
        # Checked on the text: TVM logs an error of its own as soon as it parses the name.
        options = dict(re.findall(r"-(mcpu|mtriple)=(\S+)", target))
        _check_cpu(options.get("mcpu"), options.get("mtriple"))
    with explained(f'cannot use the target "{target}"', 'Give one such as "llvm -mcpu=haswell".'):
        resolved = target if isinstance(target, Target) else Target(target)
    if resolved.kind.name == "llvm":
        _check_cpu(resolved.attrs.get("mcpu"), resolved.attrs.get("mtriple"))
        if resolved.host is None:
            return resolved.with_host(resolved)
    return resolved


def triple(target: Target) -> str:
    return str(target.attrs.get("mtriple") or codegen.llvm_get_system_triple())


def architecture(machine: str) -> str:
    """LLVM's name for the first part of a triple."""
    name = machine.partition("-")[0]
    return next((known for spelling, known in _ALIASES if re.fullmatch(spelling, name)), name)


def _check_cpu(name: str | None, machine: str | None) -> None:
    # TVM dereferences a null pointer on an architecture that its LLVM lacks.
    built_in = [str(known) for known in codegen.llvm_get_targets()]
    if machine and architecture(machine) not in built_in:
        raise Error(
            f'this TVM cannot generate code for "-mtriple={machine}". '
            f"Choose one of {', '.join(built_in)}, or use a TVM whose LLVM has it."
        )
    if not name:
        return
    family = Target(f"llvm -mtriple={machine}" if machine else "llvm")
    known = [str(cpu) for cpu in codegen.llvm_get_cpu_archlist(family)]
    if name not in known:
        close = difflib.get_close_matches(str(name), known, n=3)
        hint = f"Did you mean {' or '.join(close)}? Or l" if close else "L"
        raise Error(
            f'unknown CPU "{name}" for {triple(family)}. '
            f"{hint}eave the target out, to compile for this machine."
        )
