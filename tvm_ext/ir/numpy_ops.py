"""Moved to ir/operators."""

from tvm_ext.ir.operators import NUMPY_DTYPES, Value, evaluate_call, fits_numpy

__all__ = ["NUMPY_DTYPES", "Value", "evaluate_call", "fits_numpy"]
