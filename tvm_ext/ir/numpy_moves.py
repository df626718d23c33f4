"""Moved to ir/operators and ir/layouts.py."""

from typing import Any


def layout_axes(layout: str) -> list[str]:
    return [letter for letter in layout if letter.isalpha()]


def repack(*arguments: Any) -> Any:
    from tvm_ext.ir.operators import numpy_moves

    return numpy_moves.repack(*arguments)
