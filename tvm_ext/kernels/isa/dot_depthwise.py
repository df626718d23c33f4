"""Depthwise convolution with an instruction that sums four products of bytes."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tvm_ext.ir.windows import Axis
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.indices import Index, least
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, literal, pick, reinterpret, vector_type
from tvm_ext.kernels.isa.depthwise import Depthwise, Row

_GROUP = 4  # neighbouring pixels that one instruction sums
_ALIGNMENT = 2  # of a group's first pixel, so that two outputs can share the group


@dataclass(frozen=True)
class DotDepthwise(Depthwise, abc.ABC):
    """Four neighbouring pixels are transposed, so that a lane sums its channel's taps.

    Three taps are then one instruction, and with the weights (a, b, c, 0) and (0, a, b, c) the same
    four pixels serve two outputs. Columns of padding are filled in, and rows of it are skipped.
    """

    lanes: int = field(kw_only=True)

    @abc.abstractmethod
    def dot(self, total: Value, inputs: Value, weights: Value) -> Value:
        """Add the four products of bytes in each lane."""

    @property
    def arrays(self) -> int:
        return 2 if self.shift else 1

    def most_pixels(self, registers: int, columns: Axis) -> int:
        return registers - min(len(_groups(columns)), 8) - 6

    def pack(self, weights: np.ndarray, columns: Axis) -> list[np.ndarray]:
        groups = _groups(columns)
        packed = np.zeros((len(weights), len(groups), self.lanes, _GROUP), "int8")
        for number, (phase, start) in enumerate(groups):
            for tap, place in _taps(columns, phase, start):
                packed[:, number, :, place] = weights[:, tap]
        if not self.shift:
            return [packed.reshape(-1)]
        # Running totals over the rows. They may wrap, since only their differences count.
        totals = np.cumsum(-self.shift * weights.sum(axis=1, dtype="int64"), axis=0)
        return [packed.reshape(-1), np.pad(totals, [(1, 0), (0, 0)]).astype("uint32").reshape(-1)]

    def correction(self, packed: Sequence[Array], first: Index, stop: Index) -> Value | None:
        if not self.shift:
            return None
        before, after = (
            packed[1].load(row * self.lanes, self.lanes) for row in (least(first, stop), stop)
        )
        return reinterpret(after - before, vector_type("int32", self.lanes))

    def add_row(self, sums: Sums, row: Row, packed: Sequence[Array], number: Index) -> None:
        code, columns, groups = sums.code, row.columns, _groups(row.columns)
        weights = [
            code.hold(
                packed[0].load(
                    (number * len(groups) + group) * self.lanes * _GROUP, self.lanes * _GROUP
                )
            )
            for group in range(len(groups))
        ]
        users: dict[int, list[tuple[int, int]]] = {}  # by the offset of the group's first input
        for pixel in range(sums.pixels):
            for group, (phase, start) in enumerate(groups):
                if pixel * columns.stride % _ALIGNMENT == phase:
                    users.setdefault(columns.source(pixel) - phase + start, []).append(
                        (pixel, group)
                    )
        for offset, pairs in sorted(users.items()):
            needed = {place for _, group in pairs for _, place in _taps(columns, *groups[group])}
            inputs = code.hold(self._transposed(row, offset, needed))
            for pixel, group in pairs:
                total = sums.registers.load(pixel)
                code.store(
                    sums.registers,
                    pixel,
                    self.dot(total, inputs, weights[group]),
                )

    def _transposed(self, row: Row, offset: int, needed: set[int]) -> Value:
        """The group from an offset on, by channel. Places that are not needed hold anything."""
        padding, served = literal(self.shift, self.data, self.lanes * _GROUP), row.served()
        if not any(offset + place in served for place in needed):
            return padding
        first, end = min(served), max(served) + 1
        count = min(_GROUP, end - first)
        start = min(max(offset, first), end - count)
        pixels = [offset + place - start for place in range(_GROUP)]
        pixels = [
            pixel if 0 <= pixel < count else count if place in needed else 0
            for place, pixel in enumerate(pixels)
        ]
        lanes = [pixel * self.lanes + lane for lane in range(self.lanes) for pixel in pixels]
        return pick([row.read(start, count), padding], lanes)


def _groups(columns: Axis) -> list[tuple[int, int]]:
    """(phase, start) of each vector of weights for one row of taps.

    An output's phase is how far its first input lies past an aligned one, where `start` is 0.
    """
    groups: list[tuple[int, int]] = []
    for phase in sorted({pixel * columns.stride % _ALIGNMENT for pixel in range(_ALIGNMENT)}):
        end = 0
        for place in range(phase, phase + columns.span(), columns.dilation):
            if place >= end:
                groups.append((phase, place - place % _ALIGNMENT))
                end = groups[-1][1] + _GROUP
    return groups


def _taps(columns: Axis, phase: int, start: int) -> list[tuple[int, int]]:
    """(tap, its place in the group) for the taps that fall on a group."""
    places = (phase + tap * columns.dilation - start for tap in range(columns.taps))
    return [(tap, place) for tap, place in enumerate(places) if 0 <= place < _GROUP]
