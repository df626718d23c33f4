"""The format that needs only libc: kernels, weights and a small C runtime in one library."""

from tvm_ext.codegen.standalone.library import Standalone, writing_standalone
from tvm_ext.codegen.standalone.portable import instruction_sets

__all__ = ["Standalone", "instruction_sets", "writing_standalone"]
