"""The geometry of a sliding window. Padding is never stored: taps that fall on it are skipped."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm_ext.kernels.emit.code import Code, Index, greatest, least, quotient

Taps = tuple[range, ...]  # for each tap, the pixels of a tile whose input exists


@dataclass(frozen=True)
class Axis:
    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding

    def span(self, outputs: int = 1) -> int:
        """The inputs under this many neighbouring outputs."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def source(self, output: Index, tap: Index = 0) -> Index:
        return output * self.stride + tap * self.dilation - self.before

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.span(self.outputs) > self.size

    @property
    def is_pointwise(self) -> bool:
        return self.taps == self.stride == 1 and not self.is_padded and self.size == self.outputs

    def staged(self, outputs: int) -> "Axis":
        """The same window on a copy that holds the padding, for this many outputs."""
        return replace(self, size=self.span(outputs), outputs=outputs, before=0)

    def live_taps(self, code: Code, output: Index) -> Iterator[Index]:
        """A loop over the taps whose input exists."""
        if not self.is_padded:
            return code.loop(self.taps)
        first, round_up = self.source(output), self.dilation - 1
        start = quotient(greatest(0 - first, 0) + round_up, self.dilation)
        stop = quotient(greatest(self.size - first, 0) + round_up, self.dilation)
        return code.loop(code.hold(least(stop, self.taps)), code.hold(start))

    def tiles(self, code: Code, width: int) -> Iterator[tuple[Index, int, Taps]]:
        """(first output, outputs, taps) of each tile. Tiles that are alike share a loop."""
        starts = range(0, self.outputs, width)
        for (count, taps), run in itertools.groupby(starts, lambda s: self._tile(s, width)):
            members = list(run)
            for number in code.loop(len(members)):
                yield number * width + members[0], count, taps

    def _tile(self, start: int, width: int) -> tuple[int, Taps]:
        count = min(width, self.outputs - start)
        taps = []
        for tap in range(self.taps):
            live = [p for p in range(count) if 0 <= self.source(start + p, tap) < self.size]
            taps.append(range(live[0], live[-1] + 1) if live else range(0))
        return count, tuple(taps)


@dataclass(frozen=True)
class Window:
    rows: Axis
    columns: Axis

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def pixels(self) -> int:
        return self.rows.outputs * self.columns.outputs

    @property
    def is_pointwise(self) -> bool:
        return self.rows.is_pointwise and self.columns.is_pointwise
