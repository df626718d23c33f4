"""Nearest and bilinear resizing, a row at a time, with the elementwise operators around it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tvm_ext.ir.graph import Node
from tvm_ext.ir.resizes import Resize
from tvm_ext.ir.sizes import most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import INDEX, Index, remainder
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.vectors import Value, convert, literal, splat
from tvm_ext.kernels.kernel import Kernel, Schedule
from tvm_ext.kernels.select.anchors import Resampled
from tvm_ext.kernels.select.matcher import Draft, Fused, Matcher, Proposal

_NARROWEST = 4  # of the pixels that are worth a vector each


@dataclass(frozen=True)
class Resampling(Kernel):
    """The rows above and below are blended onto the stack, and the columns from there.

    Gathered columns cost more than rows, so an image that grows taller takes them first.
    """

    resize: Resize
    data: Formula
    epilogue: Formula

    @property
    def kind(self) -> str:
        return "resize"

    @property
    def cycles(self) -> float:
        r = self.resize
        gathered = min(r.rows.size, r.rows.outputs) if self._gathers else 0
        rows = max(gathered, r.rows.outputs / self.cpu.lanes)
        return most(r.outer) * rows * r.columns.outputs * r.inner * 3

    @property
    def _gathers(self) -> bool:
        """Whether a vector holds several pixels, each lane from a place of its own."""
        return self.resize.inner < _NARROWEST

    @property
    def _columns_first(self) -> bool:
        r = self.resize
        fits = self._fit(r.columns.size + 2 * r.columns.outputs)
        return self._gathers and r.rows.outputs > r.rows.size and fits

    def _fit(self, pixels: int) -> bool:
        return 4 * pixels * self.resize.inner <= self.cpu.stack_bytes

    def schedules(self) -> list[Schedule]:
        return [Schedule()] * self._fit(self.resize.columns.size)

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        """The rows, and the offsets in a row, that each output reads; then their shares."""
        r, each = self.resize, np.arange(self.resize.inner if self._gathers else 1, dtype="int32")
        offsets = (r.columns.pixels()[..., None] * r.inner + each).reshape(1 + r.is_linear, -1)
        shares = [r.rows.shares(), r.columns.shares().repeat(len(each), axis=1)]
        return [r.rows.pixels(), offsets, *shares * r.is_linear]

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, r, lanes = arguments.code, self.resize, self.cpu.lanes
        line = code.scratch(self.data.dtype, r.columns.size * r.inner)
        if self._columns_first:
            self._emit_columns_first(arguments, line)
            return
        for image, y in code.tasks(r.outer, r.rows.outputs):
            self._blend_rows(arguments, line, image, *self._taps(arguments, 0, y, r.rows.outputs))
            if self._gathers:
                for x, count, total in self._gathered(arguments, line):
                    self._finish_run(arguments, (image, y, x), count, total)
                continue
            shape = (r.outer, r.rows.outputs, r.columns.outputs, r.inner)
            for x in code.loop(r.columns.outputs):
                offsets, shares = self._taps(arguments, 1, x, r.columns.outputs)
                for lane, count in code.pieces(r.inner, lanes):
                    total = _blended(lambda n: line.load(offsets[n] + lane, count), shares, count)
                    arguments.finish(self.epilogue, Place(shape, (image, y, x, lane), count), total)

    def _emit_columns_first(self, arguments: Arguments, line: Array) -> None:
        """A thread keeps the last even and the last odd row that it has resized."""
        code, r = arguments.code, self.resize
        width = r.columns.outputs * r.inner
        kept, keys = code.scratch(self.data.dtype, 2 * width), code.scratch(INDEX, 2)
        code.store(keys, 0, literal(-1, INDEX, 2))
        for image, y in code.tasks(r.outer, r.rows.outputs):
            rows, shares = self._taps(arguments, 0, y, r.rows.outputs)
            slots = [code.hold(remainder(row, 2)) for row in rows]
            for row, slot in zip(rows, slots, strict=True):
                with code.when_new(keys, image * r.rows.size + row, slot):
                    self._blend_rows(arguments, line, image, [row], [])
                    for x, _, total in self._gathered(arguments, line):
                        code.store(kept, slot * width + x, total)
            for x, count in code.pieces(width, self.cpu.lanes):
                total = _blended(lambda n: kept.load(slots[n] * width + x, count), shares, count)
                self._finish_run(arguments, (image, y, x), count, total)

    def _gathered(self, arguments: Arguments, line: Array) -> Iterator[tuple[Index, int, Value]]:
        """(start, lanes, value) along a resized row."""
        width = self.resize.columns.outputs * self.resize.inner
        for x, count in arguments.code.pieces(width, self.cpu.lanes):
            offsets, shares = self._taps(arguments, 1, x, width, count)
            yield x, count, _blended(lambda side: line.load(offsets[side]), shares, count)

    def _finish_run(
        self, arguments: Arguments, start: tuple[Index, ...], lanes: int, total: Value
    ) -> None:
        r = self.resize
        shape = (r.outer, r.rows.outputs, r.columns.outputs * r.inner)
        arguments.finish(self.epilogue, Place(shape, start, lanes), total)

    def _blend_rows(
        self, arguments: Arguments, line: Array, image: Index, rows: Sequence[Value],
        shares: Sequence[Value],
    ) -> None:  # fmt: skip
        code, r = arguments.code, self.resize
        shape = (r.outer, r.rows.size, r.columns.size, r.inner)
        if self._gathers:
            shape = (*shape[:2], 1, r.columns.size * r.inner)
        for x in code.loop(shape[2]):
            for lane, count in code.pieces(shape[3], self.cpu.lanes):

                def read(side: int) -> Value:
                    place = Place(shape, (image, rows[side], x, lane), count)
                    return arguments.value(self.data, place)

                code.store(line, x * shape[3] + lane, _blended(read, shares, count))

    def _taps(
        self, arguments: Arguments, axis: int, output: Index, outputs: int, lanes: int = 1
    ) -> tuple[list[Value], list[Value]]:
        """Where some outputs read along an axis, and with which shares."""
        hold, tables = arguments.code.hold, arguments.packed[axis::2]
        starts = [side * outputs + output for side in range(len(tables))]
        places = [hold(convert(tables[0].load(start, lanes), INDEX)) for start in starts]
        return places, [
            hold(shares.load(start, lanes)) for shares in tables[1:] for start in starts
        ]


def _blended(read: Callable[[int], Value], shares: Sequence[Value], lanes: int) -> Value:
    if not shares:
        return read(0)
    return read(0) * splat(shares[0], lanes) + read(1) * splat(shares[1], lanes)


class ResizeMatcher(Matcher):
    def proposals(self, node: Node) -> Iterator[Proposal]:
        if isinstance(group := self.groups.by_exit.get(node), Resampled):
            yield partial(self._fuse, group, plain=False)
            yield partial(self._fuse, group, plain=True)

    def _fuse(self, group: Resampled, *, plain: bool) -> Fused:
        draft = Draft(self.groups)
        data, epilogue = draft.cheap_input(group, plain=plain, each="row"), draft.epilogue(group)
        return draft.finish(Resampling(self.cpu, group.resize, data, epilogue))
