"""The passes. Each function returns a `tvm.transform.Pass` named `tvm_ext.transform.<name>`."""

from tvm_ext.layout import ConvertLayout, SinkLayoutTransforms, register_layout_rule
from tvm_ext.partition import AnnotateAndMerge, Operator, Partition, Region, TransferCost
from tvm_ext.simplify import DeduplicateConstants, EliminateNoOps, FoldConstants, Simplify
from tvm_ext.support.stock import UNSAFE_PASSES as UNSAFE_STOCK_PASSES

__all__ = [
    "UNSAFE_STOCK_PASSES",
    "AnnotateAndMerge",
    "ConvertLayout",
    "DeduplicateConstants",
    "EliminateNoOps",
    "FoldConstants",
    "Operator",
    "Partition",
    "Region",
    "Simplify",
    "SinkLayoutTransforms",
    "TransferCost",
    "register_layout_rule",
]
