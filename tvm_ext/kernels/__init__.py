"""Our CPU kernels: which operators they cover, and the code for each."""

from tvm_ext.kernels.cpu import Cpu
from tvm_ext.kernels.selection import SelectKernels

__all__ = ["Cpu", "SelectKernels"]
