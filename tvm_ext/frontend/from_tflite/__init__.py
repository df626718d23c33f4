"""The TFLite importer."""

from tvm_ext.frontend.from_tflite.graph import convert

__all__ = ["convert"]
