"""Layouts, kernels, partitioning and memory planning for TVM Relay."""

from tvm_ext.base.errors import Error
from tvm_ext.equivalence import assert_equivalent

__all__ = ["Error", "assert_equivalent"]
