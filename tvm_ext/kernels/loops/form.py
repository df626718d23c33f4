"""The ways in which a convolution makes its rows, and which rows a thread still has to make."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tvm_ext.ir.windows import Axis
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, greatest, least, quotient, scaled
from tvm_ext.kernels.emit.vectors import Value
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.feed import Feed
from tvm_ext.kernels.loops.panel import Panel

Span = tuple[Index, Index]  # the first row, and the one after the last


class RowMaker(Protocol):
    def stage_rows(self, image: Index, first: Index) -> None:
        """Make the input ready for the output rows from `first` on."""

    def rows(
        self, image: Index, first: Index, top: Index, row: Index, tile: tuple[int, int],
        ending: Ending, panel: Panel | None = None,
    ) -> Iterator[tuple[Index, Index, Index, Value]]:  # fmt: skip
        """(vector, row, column, sum) from vector `first` on, for group `row` of those staged."""


@dataclass(frozen=True)
class Form:
    """Multiplies one row out at a time. A subclass makes a group of `height` rows at once."""

    contraction: Contraction
    height: int = 1

    @property
    def stored(self) -> Contraction:
        """Whose panels the library holds."""
        return self.contraction

    @property
    def arrays(self) -> int:
        """How many `pack` returns."""
        return self.contraction.arrays

    def pack(self, weights: np.ndarray, schedule: Schedule) -> list[np.ndarray]:
        return self.contraction.pack(weights, schedule.vectors)

    def size_bytes(self, schedule: Schedule, groups: int = 1) -> int:
        """What it may take of the stack."""
        rows, columns = self.contraction.window
        return rows.span(groups) * columns.span(columns.outputs) * self.contraction.pixel_bytes

    def maker(
        self, arguments: Arguments, data: Formula, schedule: Schedule, groups: int = 1
    ) -> RowMaker:
        c = self.contraction
        return Feed(arguments, c, data, groups, c.window.columns.outputs)


def under(axis: Axis, rows: Span) -> Span:
    """The inputs that these outputs read."""
    ends = axis.source(rows[0]), axis.source(rows[1] - 1, axis.taps - 1) + 1
    top, stop = (greatest(least(end, axis.size), 0) for end in ends)
    return top, stop


def in_groups(rows: Span, height: int) -> Span:
    """Groups start at fixed places, so that the thread count changes no bit."""
    if height == 1:
        return rows
    return quotient(rows[0], height) * height, quotient(rows[1] + (height - 1), height) * height


class Progress:
    """How far down this thread has made a tensor, whose readers never step back."""

    def __init__(self, code: Code, height: int) -> None:
        self.code, self.height = code, height
        self.key, self.made = code.variable(-1), code.variable(0)

    def missing(self, key: Index, rows: Span) -> Iterator[Index]:
        """A loop over the first row of each missing group. A new key starts another tensor."""
        code, (top, stop) = (
            self.code,
            (quotient(n, self.height) for n in in_groups(rows, self.height)),
        )
        with code.when_new(self.key, key):
            code.store(self.made, 0, 0)
        start, stop = code.hold(greatest(top, self.made.load(0))), code.hold(stop)
        code.store(self.made, 0, stop)
        for group in code.loop(stop, start):
            yield code.hold(scaled(group, self.height))
