"""Removing what a graph does not need: duplicates, no-ops and work on constants."""

from tvm_ext.simplify.passes import (
    DeduplicateConstants,
    EliminateNoOps,
    FoldConstants,
    FoldScales,
    PrepareInference,
    Simplify,
)

__all__ = [
    "DeduplicateConstants",
    "EliminateNoOps",
    "FoldConstants",
    "FoldScales",
    "PrepareInference",
    "Simplify",
]
