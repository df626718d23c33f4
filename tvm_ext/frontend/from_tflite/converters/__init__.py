"""One file a family of operators. Importing a file enters its converters in the tables."""

from tvm_ext.frontend.from_tflite.converters import (  # noqa: F401
    arithmetic,
    bits,
    control,
    detection,
    fourier,
    indexing,
    integer_arithmetic,
    integer_functions,
    integer_layers,
    integer_lstm,
    layers,
    lstm,
    movement,
    recurrent,
    resize,
    slicing,
    stablehlo,
)
from tvm_ext.frontend.from_tflite.table import COMPLEX, CONTROL, QUANTIZED, REAL, SELECTING

KNOWN = frozenset(COMPLEX | CONTROL | REAL | SELECTING)

__all__ = ["COMPLEX", "CONTROL", "KNOWN", "QUANTIZED", "REAL", "SELECTING"]
