"""Removing what a graph does not need: duplicates, no-ops and work on constants."""

from tvm_ext.simplify.passes import (
    ApplyRules,
    DeduplicateConstants,
    EliminateNoOps,
    FoldConstants,
    FoldScales,
    PrepareInference,
    Simplify,
)
from tvm_ext.simplify.user_rules import UserRule, UserRules

__all__ = [
    "ApplyRules",
    "DeduplicateConstants",
    "EliminateNoOps",
    "FoldConstants",
    "FoldScales",
    "PrepareInference",
    "Simplify",
    "UserRule",
    "UserRules",
]
