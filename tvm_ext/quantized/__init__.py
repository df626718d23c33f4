"""Turning qnn operators into plain ones, with the arithmetic that the model was validated under."""

from tvm_ext.quantized.fusing import FuseQdq
from tvm_ext.quantized.lowering import LowerQuantized

__all__ = ["FuseQdq", "LowerQuantized"]
