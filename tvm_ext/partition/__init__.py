"""Splitting a module between back ends and the host."""

from tvm_ext.partition.cost import Operator, Region, TransferCost
from tvm_ext.partition.inline import inline_regions
from tvm_ext.partition.passes import AnnotateAndMerge, ClaimOperators, Partition

__all__ = [
    "AnnotateAndMerge",
    "ClaimOperators",
    "Operator",
    "Partition",
    "Region",
    "TransferCost",
    "inline_regions",
]
