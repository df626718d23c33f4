"""Our CPU kernels: which operators they cover, and the code for each."""

from tvm_ext.kernels.caches import GrowInPlace
from tvm_ext.kernels.isa.cortex_m import CortexM
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.passes import Chooser, SelectKernels

__all__ = ["Chooser", "CortexM", "Cpu", "GrowInPlace", "SelectKernels"]
