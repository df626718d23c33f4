"""Layouts as plain data: where the axes of a tensor, as the model wrote it, lie in memory."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from string import ascii_uppercase, digits
from typing import NamedTuple

from tvm_ext.ir.graph import DYNAMIC
from tvm_ext.ir.index_map import Moves, Shape, Transposing, View, inverse, strides_of
from tvm_ext.ir.sizes import is_free, typical


class Piece(NamedTuple):
    """One physical axis: the `block` lanes of a logical axis or, for 0, the rest of that axis."""

    axis: int
    block: int = 0


@dataclass(frozen=True)
class Layout:
    """A tensor's axes in memory order. An axis that its block does not divide is padded.

    For a tensor written as NHWC, NCHW8c is (0, 0), (3, 0), (1, 0), (2, 0), (3, 8).
    """

    pieces: tuple[Piece, ...]
    names: str = field(default="", compare=False)  # the logical axes' letters, where known

    @staticmethod
    @cache
    def plain(rank: int) -> Layout:
        return Layout(tuple(map(Piece, range(rank))))

    @staticmethod
    @cache
    def parse(text: str, written: str | None = None) -> Layout | None:
        """The layout `text` for a tensor whose axes are `written`; by default, its own capitals.

        None if the text is malformed, names an axis twice, or has other axes.
        """
        found = re.findall(r"(\d*)(\D)", text)
        letters = {letter for _, letter in found}
        capitals = letters_of(text)
        written = capitals if written is None else written
        if not re.fullmatch(r"([A-Z]|[1-9]\d*[a-z])+", text) or len(letters) < len(found):
            return None
        if {*text.upper()} - {*digits} != {*capitals} or sorted(capitals) != sorted(written):
            return None
        pieces = (Piece(written.index(x.upper()), int(block or 0)) for block, x in found)
        return Layout(tuple(pieces), written)

    def spell(self, names: str) -> str:
        return "".join(f"{n}{names[x].lower()}" if n else names[x] for x, n in self.pieces)

    @cached_property
    def rank(self) -> int:
        return sum(not piece.block for piece in self.pieces)

    @property
    def is_packed(self) -> bool:
        return any(piece.block for piece in self.pieces)

    @property
    def is_plain(self) -> bool:
        return self == Layout.plain(len(self.pieces))

    def block(self, axis: int) -> int:
        """The lanes of an axis; 0 if it is whole."""
        return max(piece.block for piece in self.pieces if piece.axis == axis)

    def outer(self, axis: int) -> int:
        """The position of an axis, or of its blocks if it is packed."""
        return self.pieces.index(Piece(axis))

    def positions(self, axes: Sequence[int]) -> list[int]:
        return [position for position, piece in enumerate(self.pieces) if piece.axis in axes]

    def physical(self, shape: Shape) -> Shape:
        return tuple(
            block or -(-shape[axis] // (self.block(axis) or 1)) for axis, block in self.pieces
        )

    def logical(self, physical: Shape) -> Shape:
        return tuple(physical[self.outer(x)] * (self.block(x) or 1) for x in range(self.rank))

    def by_axis(self) -> list[int]:
        """The positions in the order of the logical axes, each one's blocks before its lanes."""
        return sorted(range(len(self.pieces)), key=self.pieces.__getitem__)

    def padded_axes(self, shape: Shape) -> list[int]:
        return sorted(axis for axis, block in self.pieces if block and shape[axis] % block)

    def select(self, axes: Sequence[int], collapsed: Sequence[int] = ()) -> Layout:
        """The layout of a tensor with just these axes; the `collapsed` ones keep a single lane."""
        if not collapsed and axes == range(self.rank):
            return self
        pieces = tuple(
            Piece(axes.index(axis), min(block, 1) if axis in collapsed else block)
            for axis, block in self.pieces
            if axis in axes
        )
        return Layout(pieces, "".join(self.names[axis] for axis in axes) if self.names else "")

    def permuted(self, order: Sequence[int]) -> Layout:
        """The layout of the same tensor after a transpose of its memory."""
        return Layout(tuple(self.pieces[at] for at in order), self.names)

    def refined(self, other: Layout) -> Layout:
        """The same order in memory, with whole axes split in place where `other` packs them."""
        pieces = []
        for piece in self.pieces:
            pieces.append(piece)
            if other.block(piece.axis) and not self.block(piece.axis):
                pieces.append(Piece(piece.axis, other.block(piece.axis)))
        return Layout(tuple(pieces))

    def memory_order(self, shape: Shape) -> object:
        """Equal for two layouts when a reshape turns one into the other."""
        if DYNAMIC in shape:
            return self.pieces
        physical = self.physical(shape)
        return self.logical(physical), self._placement(physical, range(self.rank))

    def beneath(self, packing: Layout, shape: Shape) -> Layout | None:
        """This layout of a tensor that is packed already, as one of the plain tensor `shape`."""
        if self.is_plain:
            return packing
        order = packing.by_axis()
        return self.select(order).reshaped(tuple(packing.physical(shape)[i] for i in order), shape)

    def moves_to(self, other: Layout, physical: Shape, result: Shape) -> Moves:
        """Gather each axis's pieces side by side, then cut and order them as `other` has them."""
        parts = other.by_axis()
        gathering = Transposing(physical, tuple(self.by_axis()))
        return gathering, Transposing(tuple(result[i] for i in parts), inverse(parts))

    def reshaped(self, old: Shape, new: Shape) -> Layout | None:
        """The layout in which the same bytes are the reshaped tensor, if there is one."""
        if old == new:
            return self
        # An axis that the reshape leaves whole keeps its pieces, padded or of one element.
        places = {place: axis for axis, place in enumerate(zip(new, strides_of(new), strict=True))}
        own = enumerate(zip(old, strides_of(old), strict=True))
        kept = {
            axis: places[place]
            for axis, place in own
            if place in places and old[axis] not in (0, 1)
        }
        physical = self.physical(old)
        regrouped = self._placement(physical, [x for x in range(self.rank) if x not in kept])
        parts = regrouped.axes([1 if x in kept.values() else n for x, n in enumerate(new)])
        if parts is None or any(len(p) > 2 for p in parts) or {*self.padded_axes(old)} - {*kept}:
            return None
        if any(is_free(extent) for part in parts for extent, _ in part[1:]):  # a block is a number
            return None
        strides = [*map(typical, strides_of(physical))]
        found = [
            (-strides[at], physical[at] == 1, at, Piece(kept[axis], block))
            for at, (axis, block) in enumerate(self.pieces)
            if axis in kept
        ]
        for axis, part in enumerate(parts):
            found += [
                (-typical(step), False, 0, Piece(axis, n * i)) for i, (n, step) in enumerate(part)
            ]
        pieces = [piece for *_, piece in sorted(found)]
        for axis in (x for x, extent in enumerate(new) if extent == 1):
            pieces.insert(pieces.index(Piece(axis - 1)) + 1 if axis else 0, Piece(axis))
        return Layout(tuple(pieces))

    def _placement(self, physical: Shape, axes: Sequence[int]) -> View:
        """Where the elements along these logical axes lie in memory."""
        strides = strides_of(physical)
        chosen = (at for at in self.by_axis() if self.pieces[at].axis in axes)
        return View.of((physical[at], strides[at]) for at in chosen)


def letters_of(text: str) -> str:
    """NCHW8c -> NCHW."""
    return "".join(filter(str.isupper, text))


def read_repacking(source: str, target: str, physical: Shape) -> tuple[Layout, Layout] | None:
    """Both sides of a `layout_transform` of a tensor of this shape, over the source's axes."""
    old, new = Layout.parse(source), Layout.parse(target, letters_of(source))
    if old is None or new is None or len(old.pieces) != len(physical):
        return None
    return (old, new) if old.physical(old.logical(physical)) == physical else None


def axis_names(*layouts: Layout) -> str:
    """Letters to spell these layouts of one tensor with."""
    known = (layout.names for layout in layouts if layout.names)
    return next(known, ascii_uppercase[: layouts[0].rank])
