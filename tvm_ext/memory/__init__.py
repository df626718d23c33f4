"""From an optimised module to a library whose tensors share one arena."""

from tvm_ext.memory.library import compile_library
from tvm_ext.memory.usmp import USMP_ALGORITHM

__all__ = ["USMP_ALGORITHM", "compile_library"]
