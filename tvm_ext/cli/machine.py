"""Whether this machine can run code that was compiled for a given CPU."""

import re
from pathlib import Path

from tvm.target import codegen

from tvm_ext.codegen.stamp import Stamp
from tvm_ext.support.host import EXTENSIONS, probed_extensions
from tvm_ext.support.platforms import is_foreign
from tvm_ext.support.target import host_target

_VECTOR_UNITS = {"avx", "avx2", "avx512f", "sve"}


def obstacle_to_running(stamp: Stamp) -> str | None:
    if is_foreign(stamp.triple):
        return f"it is for {stamp.triple}, and this machine is {codegen.llvm_get_system_triple()}"
    if missing := sorted(set(stamp.features).intersection(EXTENSIONS) - own_features()):
        return f"it is for the CPU {stamp.cpu}, and this machine lacks {', '.join(missing)}"
    return None


def own_features() -> set[str]:
    by_name = set(Stamp.of_target(host_target()).features)
    try:
        listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    except OSError:
        listed = None
    if listed is None:
        return by_name
    flags = listed[1].split()
    probed = probed_extensions()  # under an emulator, the file is about the machine beneath
    enabled = {name for name, flag in EXTENSIONS.items() if probed.get(name, flag in flags)}
    # An old kernel omits new flags, but a virtual machine may have turned a vector unit off.
    return enabled | by_name if by_name & _VECTOR_UNITS <= enabled else enabled
