"""Loops over a sliding window. Padding is never stored: taps that fall on it are skipped."""

import itertools
from collections.abc import Iterator

from tvm_ext.ir.windows import Axis, Window
from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.indices import Index, greatest, least, quotient

Taps = tuple[range, ...]  # for each tap, the pixels of a tile whose input exists


def unit_window(rows: int, columns: int) -> Window:
    """One tap on each pixel."""
    return Window((Axis(rows, rows), Axis(columns, columns)))


def live_range(axis: Axis, output: Index) -> tuple[Index, Index]:
    """The first tap whose input exists, and the one after the last."""
    if not axis.is_padded:
        return 0, axis.taps
    first, round_up = axis.source(output), axis.dilation - 1
    start = quotient(greatest(0 - first, 0) + round_up, axis.dilation)
    stop = quotient(greatest(axis.size - first, 0) + round_up, axis.dilation)
    return start, least(stop, axis.taps)


def live_taps(code: Code, axis: Axis, output: Index) -> Iterator[Index]:
    """A loop over the taps whose input exists."""
    start, stop = live_range(axis, output)
    return code.loop(code.hold(stop), code.hold(start))


def row_tiles(code: Code, axis: Axis, width: int) -> Iterator[tuple[Index, int, Taps]]:
    """(first output, outputs, taps) of each tile. Tiles that are alike share a loop."""
    starts = range(0, axis.outputs, width)
    for (count, taps), run in itertools.groupby(starts, lambda start: _tile(axis, start, width)):
        members = list(run)
        for number in code.loop(len(members)):
            yield number * width + members[0], count, taps


def _tile(axis: Axis, start: int, width: int) -> tuple[int, Taps]:
    count = min(width, axis.outputs - start)
    taps = []
    for tap in range(axis.taps):
        live = [p for p in range(count) if 0 <= axis.source(start + p, tap) < axis.size]
        taps.append(range(live[0], live[-1] + 1) if live else range(0))
    return count, tuple(taps)


def window_workload(window: Window) -> dict[str, list[int]]:
    fields = {"size": "size", "outputs": "outputs", "taps": "taps", "strides": "stride"}
    fields |= {"dilation": "dilation", "padding": "before"}
    return {key: [getattr(axis, name) for axis in window] for key, name in fields.items()}
