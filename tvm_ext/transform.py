"""The passes. Each function returns a `tvm.transform.Pass` named `tvm_ext.transform.<name>`."""

import tvm
from tvm import relay

from tvm_ext.customization import KeepCustomized, ReleaseCustomized
from tvm_ext.ir.graph import Graph
from tvm_ext.ir.passes import graph_pass
from tvm_ext.kernels import Cpu
from tvm_ext.layout import ConvertLayout, SinkLayoutTransforms, packing, register_layout_rule
from tvm_ext.partition import (
    AnnotateAndMerge,
    ClaimOperators,
    Operator,
    Partition,
    Region,
    TransferCost,
)
from tvm_ext.quantized import FuseQdq, LowerQuantized
from tvm_ext.simplify import (
    ApplyRules,
    DeduplicateConstants,
    EliminateNoOps,
    FoldConstants,
    FoldScales,
    PrepareInference,
    Simplify,
)
from tvm_ext.support.stock import UNSAFE_PASSES as UNSAFE_STOCK_PASSES
from tvm_ext.support.target import resolve_target

__all__ = [
    "UNSAFE_STOCK_PASSES",
    "AnnotateAndMerge",
    "ApplyRules",
    "ClaimOperators",
    "ConvertLayout",
    "DeduplicateConstants",
    "EliminateNoOps",
    "FoldConstants",
    "FoldScales",
    "FuseQdq",
    "KeepCustomized",
    "LowerQuantized",
    "Operator",
    "PackLayouts",
    "Partition",
    "PrepareInference",
    "Region",
    "ReleaseCustomized",
    "Simplify",
    "SinkLayoutTransforms",
    "TransferCost",
    "register_layout_rule",
]


def PackLayouts(block: int | None = None) -> tvm.transform.Pass:
    """Run all convolutions in NCHW{block}c, and choose the other layouts around them.

    Integer results keep their bits; float sums may be taken in another order.

    Args:
        block: Channels in a block. The default is the vector width of the current target, or else
            of this machine. A target without kernels of ours then keeps its layouts.
    """

    def pack_for_target(graph: Graph) -> relay.Expr:
        cpu = Cpu.of(resolve_target(None))
        return graph.result.expr if cpu is None else packing.pack(graph, cpu.lanes)

    return (
        graph_pass("PackLayouts", pack_for_target) if block is None else packing.PackLayouts(block)
    )
