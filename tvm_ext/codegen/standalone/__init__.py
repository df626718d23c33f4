"""The format that needs only libc: kernels, weights and a small C runtime in one library."""

from tvm_ext.codegen.standalone.features import cpu_name
from tvm_ext.codegen.standalone.library import Standalone, writing_standalone

__all__ = ["Standalone", "cpu_name", "writing_standalone"]
