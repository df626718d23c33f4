"""Choosing the layout of every tensor at once, so that few transforms remain."""

from tvm_ext.layout.packing import PackLayouts

__all__ = ["PackLayouts"]
