"""From an optimised module to a library whose tensors share one arena."""

from tvm_ext.codegen.library import compile_library

__all__ = ["compile_library"]
