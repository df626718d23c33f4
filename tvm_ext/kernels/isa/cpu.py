"""What the kernels need to know about a CPU."""

from dataclasses import dataclass

from tvm.target import Target, codegen

from tvm_ext.support.target import architecture, triple

KIB = 1024
LINE_BYTES = 64
_FEATURES = {
    "x86_64": ("avx", "avx2", "fma", "avx512bw", "avx512vnni", "avxvnni"),
    "aarch64": ("dotprod",),
}


@dataclass(frozen=True)
class Cpu:
    family: str  # "x86_64" or "aarch64"
    features: tuple[str, ...]
    lanes: int  # float32 values in a vector
    registers: int
    l2_bytes: int
    stack_bytes: int  # scratch that a kernel may put on each thread's stack

    @staticmethod
    def of(target: Target) -> "Cpu | None":
        """None for a target that has none of our kernels."""
        if target.kind.name != "llvm":
            return None
        machine = triple(target)
        family = architecture(machine)
        if family not in _FEATURES:
            return None
        features = tuple(f for f in _FEATURES[family] if codegen.target_has_features(f, target))
        lanes = 16 if "avx512bw" in features else 8 if "avx" in features else 4
        # glibc gives a thread 8 MiB of stack, macOS 512 KiB and musl 128 KiB.
        glibc = "linux" in machine and not any(libc in machine for libc in ("musl", "android"))
        return Cpu(
            family,
            features,
            lanes,
            registers=32 if lanes == 16 or family == "aarch64" else 16,
            l2_bytes=1024 * KIB if lanes == 16 else 512 * KIB,
            stack_bytes=1024 * KIB if glibc else 64 * KIB if "musl" in machine else 256 * KIB,
        )
