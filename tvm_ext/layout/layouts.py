"""Moved to ir/layouts.py."""

from tvm_ext.ir.index_map import Shape
from tvm_ext.ir.layouts import DYNAMIC, Layout, Piece, axis_names, letters_of

__all__ = ["DYNAMIC", "Layout", "Piece", "Shape", "axis_names", "letters_of"]
is_well_formed = Layout.parse
