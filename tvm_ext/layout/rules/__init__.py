"""The layout rules, one family of operators a file. Importing a file registers its rules."""

from tvm_ext.layout.rules import (
    elementwise,
    indexing,
    normalization,
    quantized,
    reductions,
    spatial,
    views,
)

__all__ = [
    "elementwise",
    "indexing",
    "normalization",
    "quantized",
    "reductions",
    "spatial",
    "views",
]
