"""The ONNX importer."""

from tvm_ext.frontend.from_onnx.graph import convert
from tvm_ext.frontend.from_onnx.storage import parse

__all__ = ["convert", "parse"]
