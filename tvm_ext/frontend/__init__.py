"""Reading ONNX, TFLite and Relay text files into typed Relay modules."""

from tvm_ext.frontend.loading import load
from tvm_ext.frontend.shapes import parse_shape

__all__ = ["load", "parse_shape"]
