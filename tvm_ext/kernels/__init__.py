"""Our CPU kernels: which operators they cover, and the code for each."""

from tvm_ext.kernels.caches import GrowInPlace
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.passes import Chooser, SelectKernels

__all__ = ["Chooser", "Cpu", "GrowInPlace", "SelectKernels"]
