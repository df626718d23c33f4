"""The instruction sets, a file each. Importing one here registers it with `Cpu.of`."""

from tvm_ext.kernels.isa import aarch64, armv7, x86

__all__ = ["aarch64", "armv7", "x86"]
