"""Packing buffers with known lifetimes into as few bytes as possible."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    """Bytes [offset, offset + size) of an item, which are live over the steps [lower, upper)."""

    lower: int
    upper: int
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size

    def meets(self, other: "Box") -> bool:
        in_time = self.lower < other.upper and other.lower < self.upper
        return in_time and self.offset < other.end and other.offset < self.end


Item = Sequence[Box]  # boxes that move together; most items are one box at offset 0


def peak(boxes: Iterable[Box]) -> tuple[int, int | None]:
    """The most bytes that are live at once, and the first step at which they are."""
    changes = sorted(c for box in boxes for c in ((box.lower, box.size), (box.upper, -box.size)))
    live, most, when = 0, 0, None
    for time, change in changes:
        live += change
        if live > most:
            most, when = live, time
    return most, when


def height(items: Sequence[Item], offsets: Sequence[int]) -> int:
    pairs = zip(items, offsets, strict=True)
    return max((offset + box.end for item, offset in pairs for box in item), default=0)


def pack(items: Sequence[Item]) -> list[int]:
    offsets = [0] * len(items)
    placed: list[Box] = []
    for index in sorted(range(len(items)), key=lambda i: -max(box.end for box in items[i])):
        taken = sorted(
            (other.offset - box.end, other.end - box.offset)
            for box in items[index]
            for other in placed
            if box.lower < other.upper and other.lower < box.upper
        )
        offset = 0
        for low, high in taken:
            if low < offset < high:
                offset = high
        offsets[index] = offset
        placed += [box._replace(offset=box.offset + offset) for box in items[index]]
    return offsets
