"""One file a family of operators. Importing a file enters its converters in the tables."""

from tvm_ext.frontend.from_tflite.converters import (  # noqa: F401
    arithmetic,
    control,
    integer_arithmetic,
    integer_functions,
    integer_layers,
    layers,
    lstm,
    movement,
    resize,
    stock,
)
from tvm_ext.frontend.from_tflite.table import CONTROL, QUANTIZED, REAL, SELECTING

__all__ = ["CONTROL", "QUANTIZED", "REAL", "SELECTING"]
