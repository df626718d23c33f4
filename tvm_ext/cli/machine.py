"""Whether this machine can run code that was compiled for a given CPU."""

import re
from pathlib import Path

from tvm.target import codegen

from tvm_ext.codegen.stamp import Stamp
from tvm_ext.support.target import resolve_target

# The extensions that compiled tensor code may use: LLVM's name, then Linux's.
_FLAGS = {
    **{name: name for name in ("ssse3", "popcnt", "avx", "avx2", "fma", "fma4", "xop", "f16c")},
    **{name: name for name in ("bmi2", "movbe", "gfni", "sse4a", "tbm")},
    **{f"avx512{name}": f"avx512{name}" for name in ("f", "cd", "bw", "dq", "vl", "vbmi", "ifma")},
    **{f"avx512{name}": f"avx512_{name}" for name in ("vnni", "vbmi2", "bf16", "fp16", "bitalg")},
    **{"sse3": "pni", "sse4.1": "sse4_1", "sse4.2": "sse4_2", "bmi": "bmi1", "lzcnt": "abm"},
    **{"avxvnni": "avx_vnni"},
    **{name: name for name in ("i8mm", "bf16", "sve", "sve2", "sme")},
    **{"dotprod": "asimddp", "fullfp16": "asimdhp", "rdm": "asimdrdm", "fp16fml": "asimdfhm"},
}
_VECTOR_UNITS = {"avx", "avx2", "avx512f", "sve"}


def platform_of(triple: str) -> tuple[str, str]:
    """The architecture and the system: what decides whether a library links and loads."""
    architecture = triple.split("-")[0].replace("arm64", "aarch64").replace("amd64", "x86_64")
    systems = ("android", "linux", "darwin", "macos", "ios", "windows")
    system = next((name for name in systems if name in triple), "none")
    return architecture, system.replace("macos", "darwin")


def is_foreign(triple: str) -> bool:
    architecture, system = platform_of(triple)
    own_architecture, own_system = platform_of(codegen.llvm_get_system_triple())
    return architecture != own_architecture or system not in (own_system, "none")


def obstacle_to_running(stamp: Stamp) -> str | None:
    if is_foreign(stamp.triple):
        return f"it is for {stamp.triple}, and this machine is {codegen.llvm_get_system_triple()}"
    if missing := sorted(set(stamp.features).intersection(_FLAGS) - own_features()):
        return f"it is for the CPU {stamp.cpu}, and this machine lacks {', '.join(missing)}"
    return None


def own_features() -> set[str]:
    by_name = set(Stamp.of_target(resolve_target(None)).features)
    try:
        listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    except OSError:
        listed = None
    if listed is None:
        return by_name
    flags = listed[1].split()
    enabled = {feature for feature, flag in _FLAGS.items() if flag in flags}
    # An old kernel omits new flags, but a virtual machine may have turned a vector unit off.
    return enabled | by_name if by_name & _VECTOR_UNITS <= enabled else enabled
