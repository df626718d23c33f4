"""Building the new program: tensors that know their shape and layout, and fold when constant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.ir import numpy_moves
from tvm_ext.ir.graph import constant
from tvm_ext.layout.layouts import DYNAMIC, Layout, Piece, Shape, axis_names


class Term:
    """An expression with its physical shape. Moving a constant's data happens at once."""

    def __init__(
        self, expr: relay.Expr | None, shape: Shape, dtype: str, array: np.ndarray | None = None
    ) -> None:
        self._expr, self.shape, self.dtype, self.array = expr, shape, dtype, array
        self.origin = self  # the term that this one is only a reshape of

    @staticmethod
    def of(array: np.ndarray) -> Term:
        return Term(None, array.shape, str(array.dtype), array)

    @property
    def expr(self) -> relay.Expr:
        if self._expr is None and self.array is not None:
            self._expr = constant(self.array)
        elif self._expr is None:
            self._expr = relay.reshape(self.origin.expr, self.shape)
        return self._expr

    def reshape(self, shape: Sequence[int]) -> Term:
        shape = tuple(shape)
        if shape in (self.shape, self.origin.shape):
            return self if shape == self.shape else self.origin
        if self.array is not None:
            return Term.of(self.array.reshape(shape))
        view = Term(None, shape, self.dtype)
        view.origin = self.origin
        return view

    def transpose(self, axes: Sequence[int]) -> Term:
        shape = tuple(self.shape[axis] for axis in axes)
        moved = [axis for axis in axes if self.shape[axis] != 1]
        if moved == sorted(moved) and DYNAMIC not in shape:
            return self.reshape(shape)
        if self.array is not None:
            return Term.of(self.array.transpose(axes))
        return Term(relay.transpose(self.expr, list(axes)), shape, self.dtype)

    def flip(self, axis: int) -> Term:
        if self.array is not None:
            return Term.of(np.flip(self.array, axis))
        return Term(relay.reverse(self.expr, axis), self.shape, self.dtype)

    def cast(self, dtype: str) -> Term:
        if dtype == self.dtype:
            return self
        if self.array is not None:
            return Term.of(self.array.astype(dtype))
        return Term(relay.cast(self.expr, dtype), self.shape, dtype)

    def subtract(self, other: Term) -> Term:
        """Subtract a term that broadcasts to this one's shape."""
        if other.array is not None and not other.array.any():
            return self
        if self.array is not None and other.array is not None:
            return Term.of(self.array - other.array)
        return Term(relay.subtract(self.expr, other.expr), self.shape, self.dtype)

    def masked(self, keep: np.ndarray, value: Any) -> Term:
        """`value` wherever `keep` is false; the two shapes broadcast."""
        fill = np.asarray(value, self.dtype)
        if self.array is not None:
            return Term.of(np.where(keep, self.array, fill))
        shape = np.broadcast_shapes(keep.shape, self.shape)
        return Term(relay.where(constant(keep), self.expr, constant(fill)), shape, self.dtype)

    def resize(self, shape: Sequence[int], begin: Sequence[int] | None = None) -> Term:
        """The box of this shape that starts at `begin`; what lies past the end is zero."""
        begin = begin or [0] * len(shape)
        end = [min(b + n, old) for b, n, old in zip(begin, shape, self.shape, strict=True)]
        kept = tuple(e - b for b, e in zip(begin, end, strict=True))
        widths = [(0, new - old) for new, old in zip(shape, kept, strict=True)]
        if tuple(shape) == kept == self.shape:
            return self
        if self.array is not None:
            return Term.of(np.pad(self.array[tuple(map(slice, begin, end))], widths))
        expr = self.expr
        if kept != self.shape:
            expr = relay.strided_slice(expr, list(begin), end, [1] * len(end))
        if kept != tuple(shape):
            expr = relay.nn.pad(expr, widths, constant(0, self.dtype))
        return Term(expr, tuple(shape), self.dtype)


@dataclass(frozen=True)
class Placed:
    """A tensor of the model, held in some layout."""

    term: Term
    shape: Shape  # as the model wrote it
    layout: Layout
    padding: Any = None  # the number in every padding lane; None if it could be anything

    @property
    def expr(self) -> relay.Expr:
        return self.term.expr

    @property
    def is_padded(self) -> bool:
        return bool(self.layout.padded_axes(self.shape))

    def padded_with(self, value: Any) -> Placed:
        if not self.is_padded or (self.padding is not None and self.padding == value):
            return self
        real, index = np.ones((), bool), np.indices(self.term.shape, sparse=True)
        for axis in self.layout.padded_axes(self.shape):
            block = self.layout.block(axis)
            lane = index[self.layout.pieces.index(Piece(axis, block))]
            real = real & (index[self.layout.outer(axis)] * block + lane < self.shape[axis])
        return replace(self, term=self.term.masked(real, value), padding=value)

    def with_finite_padding(self) -> Placed:
        """Zero weights cancel a padding lane only if it is neither infinite nor NaN."""
        finite = self.padding is not None and np.isfinite(self.padding)
        return self if finite or "float" not in self.term.dtype else self.padded_with(0)

    def to(self, layout: Layout) -> Placed:
        """The same tensor in another layout, by at most one transform."""
        physical = layout.physical(self.shape)
        if layout.memory_order(self.shape) == self.layout.memory_order(self.shape):
            return replace(self, term=self.term.reshape(physical), layout=layout)
        if (narrow := self._without_spare_lanes(layout)) is not None:
            return replace(narrow, term=narrow.term.reshape(physical), layout=layout)
        # TVM's transform keeps the old padding as data, and fills the new with zeros.
        widened = list(self.shape)
        for axis in self.layout.padded_axes(self.shape):
            widened[axis] += -widened[axis] % self.layout.block(axis)
        term = self._transformed(layout, layout.physical(tuple(widened))).resize(physical)
        clean = not self.is_padded or self.padding == 0
        return Placed(term, self.shape, layout, 0 if clean else None)

    def _without_spare_lanes(self, wanted: Layout) -> Placed | None:
        """A slice of the lanes, where that alone gives the wanted order: 3 of NCHW8c are NHWC."""
        pieces = tuple(
            Piece(x, min(n, self.shape[x])) if n else Piece(x) for x, n in self.layout.pieces
        )
        narrow = Layout(pieces)
        if narrow.memory_order(self.shape) != wanted.memory_order(self.shape):
            return None
        return Placed(self.term.resize(narrow.physical(self.shape)), self.shape, narrow)

    def _transformed(self, layout: Layout, physical: Shape) -> Term:
        sides = (self.layout, layout)
        # Layouts without names come from the model's own transposes, and are written as such.
        if not all(side.names or side.is_plain for side in sides):
            old, new = self.layout.refined(layout), layout.refined(self.layout)
            if set(old.pieces) == set(new.pieces) and not old.padded_axes(self.shape):
                order = [old.pieces.index(piece) for piece in new.pieces]
                parts = self.term.reshape(old.physical(self.shape))
                return parts.transpose(order).reshape(physical)
        names = axis_names(layout, self.layout)
        source, target = self.layout.spell(names), layout.spell(names)
        if self.term.array is None:
            return Term(
                relay.layout_transform(self.expr, source, target), physical, self.term.dtype
            )
        array = numpy_moves.repack(self.term.array, source, target)
        assert array is not None, (source, target)
        return Term.of(array)
