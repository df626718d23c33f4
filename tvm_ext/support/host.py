"""This machine's CPU, by the features that it really has.

Its model's name is not enough: a virtual machine may hide features of the model, or report an old
model for a new CPU.
"""

import ctypes
import functools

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


@functools.cache
def probed_extensions() -> dict[str, bool]:
    """What LLVM finds present or absent by asking the CPU. On Arm it asks about a few only."""
    probe = getattr(tvm._ffi.base._LIB, "LLVMGetHostCPUFeatures", None)
    if probe is None:  # a TVM that has LLVM linked into it hides the function
        return {}
    probe.restype = ctypes.c_char_p
    signed = probe().decode().split(",")
    return {word[1:]: word[0] == "+" for word in signed if word[1:] in EXTENSIONS}
