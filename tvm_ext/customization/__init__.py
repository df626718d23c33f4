"""Leaving to TVM the operators that the user has hooks, strategies or tuning records for."""

from tvm_ext.customization.passes import KeepCustomized, ReleaseCustomized, keep_customized
from tvm_ext.customization.records import is_graph_tuned

__all__ = ["KeepCustomized", "ReleaseCustomized", "is_graph_tuned", "keep_customized"]
