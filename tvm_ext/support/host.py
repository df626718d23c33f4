"""This machine's CPU, by the features that it really has.

Its model's name is not enough: a virtual machine may hide features of the model, or report an old
model for a new CPU.
"""

import ctypes
import functools
from pathlib import Path

import tvm

# The extensions that compiled tensor code may use: LLVM's name, then Linux's.
EXTENSIONS = {
    **{name: name for name in ("ssse3", "popcnt", "avx", "avx2", "fma", "fma4", "xop", "f16c")},
    **{name: name for name in ("bmi2", "movbe", "gfni", "sse4a", "tbm")},
    **{f"avx512{name}": f"avx512{name}" for name in ("f", "cd", "bw", "dq", "vl", "vbmi", "ifma")},
    **{f"avx512{name}": f"avx512_{name}" for name in ("vnni", "vbmi2", "bf16", "fp16", "bitalg")},
    **{"sse3": "pni", "sse4.1": "sse4_1", "sse4.2": "sse4_2", "bmi": "bmi1", "lzcnt": "abm"},
    **{"avxvnni": "avx_vnni", "avx512vpopcntdq": "avx512_vpopcntdq", "avxifma": "avx_ifma"},
    **{"avxvnniint8": "avx_vnni_int8", "avxneconvert": "avx_ne_convert"},
    **{name: name for name in ("i8mm", "bf16", "sve", "sve2", "sme")},
    **{"dotprod": "asimddp", "fullfp16": "asimdhp", "rdm": "asimdrdm", "fp16fml": "asimdfhm"},
}
_FIRST_CPU = Path("/sys/devices/system/cpu/cpu0")


@functools.cache
def l2_bytes() -> int | None:
    """One core's share of its L2 cache. Only Linux tells."""
    for cache in _FIRST_CPU.glob("cache/index*"):
        try:
            if int((cache / "level").read_text()) == 2:
                size = int((cache / "size").read_text().strip().removesuffix("K")) * 1024
                threads = _cpus_in(_FIRST_CPU / "topology" / "thread_siblings")
                return size * threads // max(_cpus_in(cache / "shared_cpu_map"), threads)
        except (OSError, ValueError, ZeroDivisionError):  # virtual machines leave out some files
            continue
    return None


def _cpus_in(mask: Path) -> int:
    return int(mask.read_text().replace(",", ""), 16).bit_count()


@functools.cache
def probed_extensions() -> dict[str, bool]:
    """What LLVM finds present or absent by asking the CPU. On Arm it asks about a few only."""
    probe = getattr(tvm._ffi.base._LIB, "LLVMGetHostCPUFeatures", None)
    if probe is None:  # a TVM that has LLVM linked into it hides the function
        return {}
    probe.restype = ctypes.c_char_p
    signed = probe().decode().split(",")
    return {word[1:]: word[0] == "+" for word in signed if word[1:] in EXTENSIONS}
