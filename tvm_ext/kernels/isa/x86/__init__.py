"""x86-64."""

from tvm_ext.kernels.isa.x86.cpu import X86

__all__ = ["X86"]
