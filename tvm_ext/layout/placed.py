"""The tensors of the new program, each with the layout that it is held in."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor
from tvm_ext.ir.layouts import Layout, Piece, Shape, axis_names
from tvm_ext.ir.operators import numpy_moves
from tvm_ext.ir.sizes import is_free


@dataclass(frozen=True)
class Placed:
    """A tensor of the model, held in some layout."""

    tensor: Tensor
    shape: Shape  # as the model wrote it
    layout: Layout
    padding: Any = None  # the number in every padding lane; None if it could be anything

    @property
    def expr(self) -> relay.Expr:
        return self.tensor.expr

    @property
    def is_padded(self) -> bool:
        return bool(self.layout.padded_axes(self.shape))

    def padded_with(self, value: Any) -> Placed:
        if not self.is_padded or (self.padding is not None and self.padding == value):
            return self
        fixed = [1 if is_free(extent) else extent for extent in self.tensor.dims]
        real, index = np.ones((), bool), np.indices(fixed, sparse=True)
        for axis in self.layout.padded_axes(self.shape):
            block = self.layout.block(axis)
            lane = index[self.layout.pieces.index(Piece(axis, block))]
            real = real & (index[self.layout.outer(axis)] * block + lane < self.shape[axis])
        return replace(self, tensor=self.tensor.masked(real, value), padding=value)

    def with_finite_padding(self) -> Placed:
        """Zero weights cancel a padding lane only if it is neither infinite nor NaN."""
        finite = self.padding is not None and np.isfinite(self.padding)
        return self if finite or not self.tensor.is_float else self.padded_with(0)

    def to(self, layout: Layout) -> Placed:
        """The same tensor in another layout, by at most one transform."""
        physical = layout.physical(self.shape)
        if layout.memory_order(self.shape) == self.layout.memory_order(self.shape):
            return replace(self, tensor=self.tensor.reshape(*physical), layout=layout)
        if (narrow := self._without_spare_lanes(layout)) is not None:
            return replace(narrow, tensor=narrow.tensor.reshape(*physical), layout=layout)
        # TVM's transform keeps the old padding as data, and fills the new with zeros.
        widened = list(self.shape)
        for axis in self.layout.padded_axes(self.shape):
            widened[axis] += -widened[axis] % self.layout.block(axis)
        tensor = self._transformed(layout, layout.physical(tuple(widened))).resize(physical)
        clean = not self.is_padded or self.padding == 0
        return Placed(tensor, self.shape, layout, 0 if clean else None)

    def _without_spare_lanes(self, wanted: Layout) -> Placed | None:
        """A slice of the lanes, where that alone gives the wanted order: 3 of NCHW8c are NHWC."""
        pieces = tuple(
            Piece(x, min(n, self.shape[x])) if n else Piece(x) for x, n in self.layout.pieces
        )
        narrow = Layout(pieces)
        if narrow.memory_order(self.shape) != wanted.memory_order(self.shape):
            return None
        return Placed(self.tensor.resize(narrow.physical(self.shape)), self.shape, narrow)

    def _transformed(self, layout: Layout, physical: Shape) -> Tensor:
        sides = (self.layout, layout)
        # Layouts without names come from the model's own transposes, and are written as such.
        if not all(side.names or side.is_plain for side in sides):
            old, new = self.layout.refined(layout), layout.refined(self.layout)
            if set(old.pieces) == set(new.pieces) and not old.padded_axes(self.shape):
                order = [old.pieces.index(piece) for piece in new.pieces]
                parts = self.tensor.reshape(*old.physical(self.shape))
                return parts.transpose(*order).reshape(*physical)
        names = axis_names(layout, self.layout)
        source, target = self.layout.spell(names), layout.spell(names)
        if self.tensor.array is None:
            return Tensor(
                relay.layout_transform(self.expr, source, target), physical, self.tensor.dtype
            )
        array = numpy_moves.repack(self.tensor.array, source, target)
        assert array is not None, (source, target)
        return Tensor.of(array)
