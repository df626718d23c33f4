"""The CPU extensions that compiled code may use, and where a CPU reports each."""

from collections.abc import Container
from typing import NamedTuple

from tvm.target import Target, codegen

from tvm_ext.support.target import architecture, triple


class Feature(NamedTuple):
    """The fields of `struct feature` in c/system.h."""

    name: str  # in LLVM's spelling
    word: int
    bit: int
    registers: int = 0


def _bits(word: int, bits: dict[str, int], registers: int = 0) -> list[Feature]:
    return [Feature(name, word, bit, registers) for name, bit in bits.items()]


def _cpuid(leaf: int, register: str, subleaf: int = 0) -> int:
    return leaf | subleaf << 16 | "abcd".index(register) << 24


_YMM, _ZMM = 0x06, 0xE6
_HWCAP, _HWCAP2 = 16, 26
# An error names the first that is missing, so the best known come first.
_FEATURES = {
    "x86_64": [
        *_bits(_cpuid(1, "c"), {"sse4.2": 20, "sse4.1": 19, "ssse3": 9, "sse3": 0, "popcnt": 23}),
        *_bits(_cpuid(1, "c"), {"avx": 28}, _YMM),
        *_bits(_cpuid(7, "b"), {"avx2": 5}, _YMM),
        *_bits(_cpuid(1, "c"), {"fma": 12, "f16c": 29}, _YMM),
        *_bits(_cpuid(7, "b"), {"avx512f": 16, "avx512dq": 17, "avx512cd": 28}, _ZMM),
        *_bits(_cpuid(7, "b"), {"avx512bw": 30, "avx512vl": 31, "avx512ifma": 21}, _ZMM),
        *_bits(_cpuid(7, "c"), {"avx512vnni": 11, "avx512vbmi": 1, "avx512vbmi2": 6}, _ZMM),
        *_bits(_cpuid(7, "c"), {"avx512bitalg": 12, "avx512vpopcntdq": 14}, _ZMM),
        *_bits(_cpuid(7, "d"), {"avx512fp16": 23}, _ZMM),
        *_bits(_cpuid(7, "a", 1), {"avx512bf16": 5}, _ZMM),
        *_bits(_cpuid(7, "a", 1), {"avxvnni": 4, "avxifma": 23}, _YMM),
        *_bits(_cpuid(7, "d", 1), {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10}, _YMM),
        *_bits(_cpuid(7, "b"), {"bmi": 3, "bmi2": 8}),
        *_bits(_cpuid(7, "c"), {"gfni": 8}),
        *_bits(_cpuid(1, "c"), {"movbe": 22}),
        *_bits(_cpuid(0x80000001, "c"), {"lzcnt": 5, "sse4a": 6, "tbm": 21}),
        *_bits(_cpuid(0x80000001, "c"), {"xop": 11, "fma4": 16}, _YMM),
    ],
    "aarch64": [
        *_bits(_HWCAP, {"dotprod": 20, "fullfp16": 10, "rdm": 12, "fp16fml": 23, "sve": 22}),
        *_bits(_HWCAP2, {"i8mm": 13, "bf16": 14, "sve2": 1, "sme": 23}),
    ],
    "arm": _bits(_HWCAP, {"neon": 12, "vfp3": 13, "vfp4": 16, "hwdiv-arm": 17, "dotprod": 24}),
}


def needed_features(target: Target) -> list[Feature]:
    return features_named(target, set(map(str, codegen.llvm_get_cpu_features(target))))


def features_named(target: Target, names: Container[str]) -> list[Feature]:
    known = _FEATURES.get(architecture(triple(target)), [])
    return [feature for feature in known if feature.name in names]
