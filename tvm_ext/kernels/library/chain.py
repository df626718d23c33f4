"""Several kernels as one, which takes the large images of a network's first layers row by row.

A task is one row of the last kernel's result. Each kernel before it first makes the rows that are
missing, into a ring on the stack. So the tensors between them never exist, and a thread keeps its
band of rows with no barrier. Rows at the edge of a band are made by both threads.
"""

import abc
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.index_map import Shape, View
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, greatest, least
from tvm_ext.kernels.kernel import Kernel, Schedule
from tvm_ext.kernels.loops.form import Progress, Span, in_groups

MakeRows = Callable[[Index, Index], None]  # of an image, the group from this row on
Read = tuple[int, View, Shape, Span]  # an operand, how it is seen as this shape, and which rows


def reads_of(formula: Formula, shape: Shape, rows: Span) -> list[Read]:
    return [(operand, view, shape, rows) for operand, view in formula.loads]


@dataclass(frozen=True)
class Footing:
    """What a kernel needs to make all channels of a few rows at a time."""

    shape: Shape  # of its result, before an epilogue reshapes it
    height: int  # of a group of rows
    arrays: int  # that its `pack` returns
    stack_bytes: int
    weight_bytes: int


class Chainable(Kernel):
    @abc.abstractmethod
    def footing(self, schedule: Schedule) -> Footing | None:
        """None if this schedule has no such form."""

    @abc.abstractmethod
    def reads(self, schedule: Schedule, rows: Span) -> list[Read]:
        """All that these rows of the result depend on."""

    @abc.abstractmethod
    def by_rows(self, arguments: Arguments, schedule: Schedule) -> MakeRows:
        """Reserve the scratch, and return what writes the loops for one group."""


@dataclass(frozen=True)
class Link:
    kernel: Chainable
    schedule: Schedule
    footing: Footing
    result: TensorType
    weights: int  # how many of the chain's it takes
    operands: tuple[int, ...]  # the chain's, or the result of link n as ~n

    @property
    def rows(self) -> int:
        return self.result.shape[2]


@dataclass(frozen=True)
class Chain(Kernel):
    links: tuple[Link, ...]

    @property
    def kind(self) -> str:
        return "chain"

    @property
    def cycles(self) -> float:
        return sum(link.kernel.cycles for link in self.links)

    def needs(self, rows: Span, hold: Callable[[Index], Index] = lambda n: n) -> list[Span]:
        """The rows of each link's result that these of the last depend on."""
        found = {len(self.links) - 1: rows}
        for number, link in reversed(list(enumerate(self.links))):
            found[number] = hold(found[number][0]), hold(found[number][1])
            made = in_groups(found[number], link.footing.height)
            for source, _, _, (top, stop) in self._inner_reads(link, made):
                end = least(stop, self.links[source].rows)  # a last group may hang over the edge
                first, last = found.get(source, (top, end))
                found[source] = least(first, top), greatest(last, end)
        return [found[number] for number in range(len(self.links))]

    def _inner_reads(self, link: Link, rows: Span) -> Iterator[Read]:
        """With the numbers of the links that it reads."""
        for operand, view, shape, span in link.kernel.reads(link.schedule, rows):
            if link.operands[operand] < 0:
                yield ~link.operands[operand], view, shape, span

    @property
    def reads_whole_rows(self) -> bool:
        """Whether the links read each other's results as they were written."""
        return all(
            (shape, view) == (self.links[source].result.shape, View.whole(math.prod(shape)))
            for link in self.links
            for source, view, shape, _ in self._inner_reads(link, (0, 1))
        )

    @cached_property
    def lengths(self) -> list[int]:
        """Of each ring. One that divides the image's height is a view of the whole."""
        last = self.links[-1]
        needs = [self.needs((y, y + 1)) for y in range(last.rows)]
        lengths = []
        for link, spans in zip(self.links[:-1], zip(*needs, strict=True), strict=False):
            most = max(in_groups(span, link.footing.height)[1] - span[0] for span in spans)
            enough = range(min(max(most, 1), link.rows), link.rows + 1)
            lengths.append(next(length for length in enough if link.rows % length == 0))
        return lengths

    @cached_property
    def stack_bytes(self) -> int:
        rings = (
            link.result.size_bytes // (link.result.shape[0] * link.rows) * length
            for link, length in zip(self.links, self.lengths, strict=False)
        )
        return sum(rings) + sum(link.footing.stack_bytes for link in self.links)

    @property
    def cut_cycles(self) -> float:
        """What two threads both compute."""
        half, end = self.links[-1].rows // 2, self.links[-1].rows
        cycles = 0.0
        for link, above, below in zip(
            self.links, self.needs((0, half)), self.needs((half, end)), strict=True
        ):
            twice = (
                in_groups(above, link.footing.height)[1] - in_groups(below, link.footing.height)[0]
            )
            cycles += max(twice, 0) * link.kernel.cycles / (link.rows * link.result.shape[0])
        return cycles

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        left = iter(weights)
        return [
            array
            for link in self.links
            for array in link.kernel.pack(list(itertools.islice(left, link.weights)), link.schedule)
        ]

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, packed, last = arguments.code, iter(arguments.packed), self.links[-1]
        rings, views = [], []
        for link, length in zip(self.links, self.lengths, strict=False):
            batch, chunks, rows, columns, lanes = link.result.shape
            size = length * columns * lanes
            rings.append(code.scratch(link.result.dtype, chunks * size))
            views.append(View.of([(batch, 0), (chunks, size), (rows // length, 0), (size, 1)]))
        makers = []
        for number, link in enumerate(self.links):
            own = replace(
                arguments,
                operands=[arguments.operands[n] if n >= 0 else rings[~n] for n in link.operands],
                packed=list(itertools.islice(packed, link.footing.arrays)),
                rings={place: views[~n] for place, n in enumerate(link.operands) if n < 0},
            )
            if number < len(rings):
                own = replace(own, result=rings[number], rings={**own.rings, -1: views[number]})
            makers.append(
                (Progress(code, link.footing.height), link.kernel.by_rows(own, link.schedule))
            )
        for image, y in code.tasks(last.result.shape[0], last.rows):
            for (progress, make), span in zip(
                makers, self.needs((y, y + 1), code.hold), strict=True
            ):
                for row in progress.missing(image, span):
                    make(image, row)
