"""Turning what users give as a target into a checked TVM target."""

import difflib
import functools
import re

from tvm.target import Target, codegen

from tvm_ext.support.errors import Error, explained
from tvm_ext.support.host import probed_extensions

_ALIASES = (
    ("arm64e?", "aarch64"),
    ("armv.*", "arm"),
    ("thumbv.*", "thumb"),
    ("i.86", "i386"),
    ("amd64", "x86_64"),
)
_BASELINES = {"x86_64": "sse2", "aarch64": "neon"}
# LLVM takes these names too, but does not list them, so TVM would compile for "generic".
_OTHER_NAMES = {
    "apple-a7": ("cyclone", "apple-a8", "apple-a9"),
    "apple-a12": ("apple-s4", "apple-s5"),
    "apple-a13": ("apple-s6", "apple-s7", "apple-s8"),
    "apple-a14": ("apple-m1",),
    "apple-a15": ("apple-m2",),
    "apple-a16": ("apple-m3", "apple-s9", "apple-s10"),
    "apple-m4": ("apple-a18",),
    "apple-m5": ("apple-a19",),
    "neoverse-n2": ("cobalt-100",),
}


def resolve_target(target: Target | str | dict | None) -> Target:
    """The target with its host. None is `Target.current()`, or else this machine's CPU."""
    if target is None:
        target = Target.current() or host_target()
    if isinstance(target, str) and target.split()[:1] == ["llvm"]:
        # Checked on the text: TVM logs an error of its own as soon as it parses the name.
        options = dict(re.findall(r"-(mcpu|mtriple|mattr)=(\S+)", target))
        _require_signs(re.findall(r"[^,'\"]+", options.get("mattr", "")))
        listed = _listed_cpu(options.get("mcpu"), options.get("mtriple"))
        target = re.sub(r"-mcpu=\S+", f"-mcpu={listed}", target)
    with explained(f'cannot use the target "{target}"', 'Give one such as "llvm -mcpu=haswell".'):
        resolved = target if isinstance(target, Target) else Target(target)
    if resolved.kind.name != "llvm":
        return resolved
    name = resolved.attrs.get("mcpu")
    if (listed := _listed_cpu(name, resolved.attrs.get("mtriple"))) != name:
        resolved = _with(resolved, "mcpu", listed)
    # TVM hands a triple on as it is, and LLVM looks for Arm's ABI in the fourth part only.
    if re.fullmatch(r"[^-]+-[^-]+-[a-z]*eabi(hf)?", machine := triple(resolved)):
        resolved = _with(resolved, "mtriple", machine.replace("-", "-unknown-", 1))
    _require_signs(list(map(str, resolved.attrs.get("mattr", ()))))
    _require_baseline(resolved)
    return resolved if resolved.host else resolved.with_host(resolved)


def _with(target: Target, option: str, value: str | None) -> Target:
    fields = {key: given for key, given in target.export().items() if key != "host"}
    return Target({**fields, option: value})


def host_target() -> Target:
    """This machine's model of CPU, with -mattr for each extension in which it departs from that."""
    model = f"llvm -mcpu={_listed_cpu(codegen.llvm_get_system_cpu(), None)}"
    usual = features_of(Target(model))
    changes = [
        "-+"[is_present] + name
        for name, is_present in probed_extensions().items()
        if is_present != (name in usual)
    ]
    # Removals come last, since an addition brings along all that it builds on.
    return Target(f"{model} -mattr={','.join(sorted(changes))}" if changes else model)


def _require_signs(features: list[str]) -> None:
    if bare := [feature for feature in features if not feature.startswith(("+", "-"))]:
        raise Error(f'-mattr has "{bare[0]}" without a sign. Write +{bare[0]} or -{bare[0]}.')


def _require_baseline(target: Target) -> None:
    """LLVM ends the process on a target that lacks what all CPUs of its architecture have."""
    if (family := architecture(triple(target))) not in _BASELINES:
        return
    features = features_of(target)
    if family == "x86_64" and "64bit" not in features:
        raise Error(
            f'"{target}" is a 32-bit CPU with the 64-bit triple {triple(target)}. '
            "Add -mtriple=i686-linux-gnu, or name a later CPU."
        )
    if _BASELINES[family] not in features or "soft-float" in features:
        raise Error(
            f'"{target}" turns off {_BASELINES[family]}, which all code for {family} uses. '
            "Change its -mattr."
        )


def features_of(target: Target) -> frozenset[str]:
    """In LLVM's spelling."""
    attrs = {key: target.attrs[key] for key in ("mtriple", "mcpu") if key in target.attrs}
    features = tuple(map(str, target.attrs.get("mattr", ())))
    return _features(*features, **{key: str(value) for key, value in attrs.items()})


@functools.cache
def _features(*features: str, **attrs: str) -> frozenset[str]:
    bare = Target({"kind": "llvm", "mattr": list(features), **attrs})
    return frozenset(map(str, codegen.llvm_get_cpu_features(bare)))


def triple(target: Target) -> str:
    return str(target.attrs.get("mtriple") or codegen.llvm_get_system_triple())


def architecture(machine: str) -> str:
    """LLVM's name for the first part of a triple."""
    name = machine.partition("-")[0]
    return next((known for spelling, known in _ALIASES if re.fullmatch(spelling, name)), name)


def known_cpus(target: Target) -> list[str]:
    """The models of its architecture that this TVM's LLVM can compile for."""
    return [str(cpu) for cpu in codegen.llvm_get_cpu_archlist(target)]


@functools.cache
def _listed_cpu(name: str | None, machine: str | None) -> str | None:
    """The name under which TVM knows the CPU."""
    # TVM dereferences a null pointer on an architecture that its LLVM lacks.
    built_in = [str(known) for known in codegen.llvm_get_targets()]
    if machine and architecture(machine) not in built_in:
        raise Error(
            f'this TVM cannot generate code for "-mtriple={machine}". '
            f"Choose one of {', '.join(built_in)}, or use a TVM whose LLVM has it."
        )
    if not name:
        return None
    family = Target(f"llvm -mtriple={machine}" if machine else "llvm")
    known = known_cpus(family)
    spellings = [name, *(listed for listed, others in _OTHER_NAMES.items() if name in others)]
    if found := [spelling for spelling in spellings if spelling in known]:
        return found[0]
    if name.startswith("cortex-m") and not machine:
        raise Error(f'"{name}" needs a triple. Add one such as -mtriple=thumb-none-eabihf.')
    close = difflib.get_close_matches(str(name), known, n=3)
    hint = f"Did you mean {' or '.join(close)}? Or l" if close else "L"
    raise Error(
        f'unknown CPU "{name}" for {triple(family)}. '
        f"{hint}eave the target out, to compile for this machine."
    )
