"""One file a family of operators. Importing a file enters its converters in the tables."""

from tvm_ext.frontend.from_tflite.converters import (  # noqa: F401
    arithmetic,
    layers,
    lstm,
    movement,
    stock,
)
from tvm_ext.frontend.from_tflite.table import QUANTIZED, REAL, SELECTING

__all__ = ["QUANTIZED", "REAL", "SELECTING"]
