"""The passes. Each function returns a `tvm.transform.Pass` named `tvm_ext.transform.<name>`."""

from tvm_ext.base.stock import UNSAFE_PASSES as UNSAFE_STOCK_PASSES
from tvm_ext.partition import AnnotateAndMerge, Partition, TransferCost
from tvm_ext.simplify import DeduplicateConstants, EliminateNoOps, FoldConstants, Simplify

__all__ = [
    "UNSAFE_STOCK_PASSES",
    "AnnotateAndMerge",
    "DeduplicateConstants",
    "EliminateNoOps",
    "FoldConstants",
    "Partition",
    "Simplify",
    "TransferCost",
]
