"""Targets that are Arm's microcontrollers."""

import re

from tvm.target import Target

# A linker script that does not name these still finds a place for them, by their prefixes.
WEIGHTS_SECTION = ".rodata.tvm_ext.weights"
ARENA_SECTION = ".bss.tvm_ext.arena"
CACHE_SECTION = ".bss.tvm_ext.cache"


def is_cortex_m(target: Target) -> bool:
    """Whether an LLVM or C target is for an M-profile CPU with no operating system."""
    cpu, machine = (str(target.attrs.get(key, "")) for key in ("mcpu", "mtriple"))
    is_m_profile = cpu.startswith("cortex-m") or re.match(r"(thumb|arm)v[\d.]+e?m\b", machine)
    return bool(is_m_profile) and "linux" not in machine
