"""Layouts as plain data: where the axes of a tensor, as the model wrote it, lie in memory."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import count
from string import ascii_uppercase
from typing import NamedTuple

Shape = tuple[int, ...]
DYNAMIC = -1  # an extent that is known only at run time; such a tensor is never packed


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
    def parse(text: str, written: str) -> Layout | None:
        """The layout `text` for a tensor whose axes are `written`, if their letters agree."""
        if not is_well_formed(text) or sorted(letters_of(text)) != sorted(written):
            return None
        found = re.findall(r"(\d*)(\D)", text)
        return Layout(
            tuple(Piece(written.index(x.upper()), int(n or 0)) for n, x in found), written
        )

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

    def refined(self, other: Layout) -> Layout:
        """The same order in memory, with whole axes split in place where `other` packs them."""
        pieces = []
        for piece in self.pieces:
            pieces.append(piece)
            if other.block(piece.axis) and not self.block(piece.axis):
                pieces.append(Piece(piece.axis, other.block(piece.axis)))
        return Layout(tuple(pieces))

    def memory_order(self, shape: Shape) -> tuple[object, ...]:
        """Equal for two layouts when a reshape turns one into the other."""
        return self.pieces if DYNAMIC in shape else tuple(self._runs(shape))

    def beneath(self, packing: Layout, shape: Shape) -> Layout | None:
        """This layout of a tensor that is packed already, as one of the plain tensor `shape`."""
        if self.is_plain:
            return packing
        order = packing.by_axis()
        return self.select(order).reshaped(tuple(packing.physical(shape)[i] for i in order), shape)

    def _runs(self, shape: Shape) -> list[_Run]:
        runs: list[_Run] = []
        for (axis, block), extent in zip(self.pieces, self.physical(shape), strict=True):
            if extent > 1:
                _extend(runs, _Run(axis, 1 if block else self.block(axis) or 1, extent))
        return runs

    def reshaped(self, old: Shape, new: Shape) -> Layout | None:
        """The layout in which the same bytes are the reshaped tensor, if there is one."""
        if old == new:
            return self
        groups = list(_matching_axes(old, new))
        group_of = {axis: number for number, (axes, _) in enumerate(groups) for axis in axes}
        kept = {axes[0]: to[0] for axes, to in groups if len(axes) == len(to) == 1}
        if any(axis not in kept for axis in self.padded_axes(old)):
            return None
        runs: list[Piece | _Run] = []
        for (axis, block), extent in zip(self.pieces, self.physical(old), strict=True):
            if axis in kept:
                runs.append(Piece(kept[axis], block))
            elif extent > 1:
                stride = math.prod(old[x] for x in groups[group_of[axis]][0] if x > axis)
                stride *= 1 if block else self.block(axis) or 1
                _extend(runs, _Run(group_of[axis], stride, extent))
        parts: list[Piece | _Run] = []
        for run in runs:
            cut = [run] if isinstance(run, Piece) else _cut(run, groups[run.axis][1], new)
            if cut is None:
                return None
            parts += cut
        return _from_parts(parts, new)


class _Run(NamedTuple):
    """`extent` consecutive positions in memory that step through an axis by `stride`."""

    axis: int
    stride: int
    extent: int


def is_well_formed(text: str) -> bool:
    letters = re.findall(r"\D", text)
    return (
        re.fullmatch(r"([A-Z]|[1-9]\d*[a-z])+", text) is not None
        and len(set(letters)) == len(letters)
        and all(letter.upper() in letters for letter in letters)
    )


def letters_of(text: str) -> str:
    """NCHW8c -> NCHW."""
    return "".join(filter(str.isupper, text))


def axis_names(*layouts: Layout) -> str:
    """Letters to spell these layouts of one tensor with."""
    known = (layout.names for layout in layouts if layout.names)
    return next(known, ascii_uppercase[: layouts[0].rank])


def _extend(runs: list, run: _Run) -> None:
    last = runs[-1] if runs else None
    if isinstance(last, _Run) and last.axis == run.axis and last.stride == run.stride * run.extent:
        runs[-1] = run._replace(extent=last.extent * run.extent)
    else:
        runs.append(run)


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest stretches of two shapes that hold the same elements, without unit axes."""
    old_axes, new_axes = ((x for x, n in zip(count(), shape) if n > 1) for shape in (old, new))
    for first in old_axes:
        left, right = [first], [next(new_axes)]
        while gap := math.prod(old[x] for x in left) - math.prod(new[x] for x in right):
            if gap < 0:
                left.append(next(old_axes))
            else:
                right.append(next(new_axes))
        yield left, right


def _cut(run: _Run, axes: list[int], shape: Shape) -> list[_Run] | None:
    """A run through several merged axes, as runs through each of them."""
    parts = []
    for axis in axes:
        unit = math.prod(shape[x] for x in axes if x > axis)
        low, high = max(run.stride, unit), min(run.stride * run.extent, unit * shape[axis])
        if low < high:
            if low % unit or low % run.stride or high % low or unit * shape[axis] % high:
                return None
            parts.append(_Run(axis, low // unit, high // low))
    return parts if math.prod(part.extent for part in parts) == run.extent else None


def _from_parts(parts: Sequence[Piece | _Run], shape: Shape) -> Layout | None:
    pieces = []
    for part in parts:
        if isinstance(part, Piece):
            pieces.append(part)
        elif part.stride * part.extent == shape[part.axis]:
            pieces.append(Piece(part.axis))
        elif part.stride == 1:
            pieces.append(Piece(part.axis, part.extent))
        else:
            return None  # a third piece of one axis
    for axis, extent in enumerate(shape):
        if extent == 1:
            pieces.insert(pieces.index(Piece(axis - 1)) + 1 if axis else 0, Piece(axis))
    return Layout(tuple(pieces))
