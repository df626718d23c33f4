"""The TFLite importer: TVM's converters where they are right, and ours for the rest."""

from tvm_ext.frontend.from_tflite.graph import convert

__all__ = ["convert"]
