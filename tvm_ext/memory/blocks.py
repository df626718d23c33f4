"""Blocks: sets of tensors at fixed distances from each other, which are placed as one."""

from __future__ import annotations

import bisect
import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tvm_ext.memory.packing import Box
from tvm_ext.memory.program import ALIGNMENT, Role, Step, aligned


@dataclass(frozen=True)
class Extent:
    """The bytes that a block spans. Outside the arena that is a whole storage, and cannot grow."""

    low: int
    high: int
    role: Role = Role.ARENA


class Blocks:
    """Union-find with distances. A block is named by one of its tensors, which is at offset 0."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.sizes = list(sizes)
        self.extents = {tensor: Extent(0, size) for tensor, size in enumerate(self.sizes)}
        self._parents = [(tensor, 0) for tensor in self.extents]

    def fork(self) -> Blocks:
        twin = copy.copy(self)
        twin.extents, twin._parents = dict(self.extents), list(self._parents)
        return twin

    def add(self, size_bytes: int) -> int:
        """A new tensor in a block of its own."""
        tensor = len(self.sizes)
        self.sizes.append(size_bytes)
        self.extents[tensor] = Extent(0, size_bytes)
        self._parents.append((tensor, 0))
        return tensor

    def add_part(self, whole: int, offset: int, size_bytes: int) -> int:
        part = self.add(size_bytes)
        self.put(part, whole, offset)
        return part

    def find(self, tensor: int) -> tuple[int, int]:
        """The tensor's block, and its offset there."""
        path = []
        while (link := self._parents[tensor])[0] != tensor:
            path.append((tensor, link[1]))
            tensor = link[0]
        offset = 0
        for member, distance in reversed(path):
            offset += distance
            self._parents[member] = (tensor, offset)
        return tensor, offset

    def span(self, tensor: int) -> tuple[int, int, int]:
        """The tensor's block, and its first and past-the-end byte there."""
        block, offset = self.find(tensor)
        return block, offset, offset + self.sizes[tensor]

    def extent(self, tensor: int) -> Extent:
        return self.extents[self.find(tensor)[0]]

    def assign(self, tensor: int, role: Role) -> None:
        block = self.find(tensor)[0]
        self.extents[block] = replace(self.extents[block], role=role)

    def shift(self, tensor: int, host: int, offset: int) -> int:
        """How far `put` would move the tensor's block."""
        return self.find(host)[1] + offset - self.find(tensor)[1]

    def fits(self, tensor: int, host: int, offset: int) -> bool:
        """Whether the host's block has room for the tensor's, or can grow."""
        guest, room = self.extent(tensor), self.extent(host)
        shift = self.shift(tensor, host, offset)
        inside = room.low <= guest.low + shift and guest.high + shift <= room.high
        return inside or room.role is Role.ARENA

    def put(self, tensor: int, host: int, offset: int) -> None:
        """Move the tensor's block into the host's, so that it starts `offset` bytes into `host`."""
        shift = self.shift(tensor, host, offset)
        block, host_block = self.find(tensor)[0], self.find(host)[0]
        guest, room = self.extents.pop(block), self.extents[host_block]
        self._parents[block] = (host_block, shift)
        self.extents[host_block] = Extent(
            min(room.low, guest.low + shift), max(room.high, guest.high + shift), room.role
        )


def live_boxes(
    blocks: Blocks, steps: Sequence[Step], outputs: Sequence[int]
) -> dict[int, list[Box]]:
    """For each block that steps write, which of its bytes are live when, in aligned units."""
    accesses: dict[int, list[tuple[int, bool, int, int]]] = defaultdict(list)

    def record(tensors: Iterable[int], time: int, *, writes: bool) -> None:
        for tensor in tensors:
            block, start, end = blocks.span(tensor)
            if start < end and blocks.extents[block].role not in (Role.INPUT, Role.CONSTANT):
                accesses[block].append((time, writes, start, end))

    for time, step in enumerate(steps):
        record(step.inputs, time, writes=False)
        record(step.results + step.workspaces, time, writes=True)
    record(outputs, len(steps), writes=False)
    return {block: _boxes(found) for block, found in accesses.items()}


def _boxes(accesses: list[tuple[int, bool, int, int]]) -> list[Box]:
    """Cut the block at every access's ends, and follow each slice from its writes to its reads."""
    cuts = sorted({edge for _, _, start, end in accesses for edge in (start, end)})
    lives: list[list[list[int]]] = [[] for _ in cuts]
    for time, writes, start, end in accesses:
        for life in lives[bisect.bisect_left(cuts, start) : bisect.bisect_left(cuts, end)]:
            if writes and not (life and life[-1][1] > time):
                life.append([time, time + 1])
            else:
                life[-1][1] = time + 1
    # Unaligned copies cut inside an aligned unit, which then lives while any of its bytes does.
    units = sorted({edge - edge % ALIGNMENT for edge in cuts} | set(map(aligned, cuts)))
    unit_lives: list[list[list[int]]] = [[] for _ in units]
    for start, end, life in zip(cuts, cuts[1:], lives, strict=False):
        for unit in range(bisect.bisect_right(units, start) - 1, bisect.bisect_left(units, end)):
            unit_lives[unit] += life
    boxes: dict[tuple[int, int, int], Box] = {}  # by lifetime and end, to merge neighbours
    for start, end, life in zip(units, units[1:], unit_lives, strict=False):
        for lower, upper in _united(life):
            below = boxes.pop((lower, upper, start), None)
            offset = start if below is None else below.offset
            boxes[lower, upper, end] = Box(lower, upper, offset, end - offset)
    return list(boxes.values())


def _united(ranges: list[list[int]]) -> list[list[int]]:
    united: list[list[int]] = []
    for lower, upper in sorted(ranges):
        if united and lower < united[-1][1]:
            united[-1][1] = max(united[-1][1], upper)
        else:
            united.append([lower, upper])
    return united
