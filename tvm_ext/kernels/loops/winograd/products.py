"""The small matrix products, one at each point of the transformed tiles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tvm_ext.ir.index_map import View
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import LINE_BYTES, Array, Code
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, least
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, literal
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.loops.contraction import Source
from tvm_ext.kernels.loops.panel import Lookahead, Panel
from tvm_ext.kernels.loops.toom_cook import (
    evaluated,
    spread,
    spreading_gains,
)
from tvm_ext.kernels.loops.winograd.plan import (
    IN_REGISTERS,
    Plan,
    at_points,
)

Fetch = Callable[[Index, Index], None]  # runs before the products of a point, from a tile on


class Planes:
    """Scratch as (point, vector, tile, lane)."""

    def __init__(self, code: Code, dtype: str, points: int, elements: int) -> None:
        # Points are an odd number of cache lines apart, so that they fall in different sets.
        line = LINE_BYTES // np.dtype(dtype).itemsize
        self.stride = (ceil_div(elements, line) | 1) * line
        self.array = code.scratch(dtype, points * self.stride)


class Products:
    """From the planes of a band's `inputs` to those of one panel's `sums`."""

    def __init__(self, plan: Plan, arguments: Arguments, schedule: Schedule) -> None:
        self.arguments, self.code, self.schedule = arguments, arguments.code, schedule
        c = self.contraction = plan.contraction
        self.m, self.band = schedule.winograd, schedule.band
        self.chunks, points = ceil_div(c.channels, c.lanes), (self.m + 2) ** 2
        plane, product = self.band * c.lanes, c.product
        self.inputs = Planes(self.code, product.data, points, self.chunks * plane)
        self.sums = Planes(self.code, product.total, points, schedule.vectors * plane)
        row = (self.m + 2) * c.depth * schedule.vectors * c.lanes
        on_stack = plan.is_late(schedule) and schedule.late != IN_REGISTERS
        self.room = self.code.scratch(product.weight, row) if on_stack else None

    def multiply(self, first: Index, vectors: int, fetch: Fetch) -> None:
        if self.schedule.late == IN_REGISTERS:
            self._multiply_in_registers(first)
            return
        code, side, packed = self.code, self.m + 2, self.arguments.packed
        stored, c = self.contraction, at_points(self.contraction, self.m)
        sweeps, point_size = ceil_div(self.band, self.schedule.pixels), c.depth * vectors * c.lanes
        if self.room is None:
            point_size = c.depth * (c.strip or vectors) * c.lanes
            ahead = c.lookahead(code, packed[0], c.panel_start(first) + point_size, vectors, sweeps)
            for point in code.loop(side * side):
                self._multiply_point(
                    point, c.panel(packed, first, ahead), point * point_size, vectors, fetch
                )
            return
        end = stored.panel_start(first + vectors)
        ahead = stored.lookahead(code, packed[0], end, vectors, sweeps * side * side // 9)
        for row in code.loop(side):
            for i in range(side):
                with code.when(as_expr(row).equal(i)):
                    self._transform_weights(stored.panel(packed, first), self.room, i, vectors)
            for j in code.loop(side):
                panel = replace(c, strip=0).panel([self.room], 0, ahead)
                self._multiply_point(row * side + j, panel, j * point_size, vectors, fetch)

    def _multiply_in_registers(self, vector: Index) -> None:
        """For so few tiles that the sums of a whole row of points fit the registers."""
        code, c, side, packed = self.code, self.contraction, self.m + 2, self.arguments.packed
        panel, gains = c.panel(packed, vector), spreading_gains(side)
        lines = ceil_div(c.weight_bytes // c.vectors, LINE_BYTES * side * c.depth)
        ahead = Lookahead(packed[0], code.variable(c.panel_start(vector + 1)), lines)
        for row in range(side):
            sums = Sums(code, "float32", c.lanes, side * self.band, 1).start()
            for first, count in code.pieces(c.depth, c.lanes):
                for lane in code.loop(count):
                    ahead.advance(code)
                    start = row * side * self.inputs.stride + first * self.band + lane
                    self._add_channel(sums, start, self._row_of_weights(panel, first + lane, row))
            for j in range(side):
                gain = literal(gains[row] * gains[j], "float32", c.lanes)
                for tile in code.loop(self.band, unroll=True):
                    at = (row * side + j) * self.sums.stride + tile * c.lanes
                    total = sums.registers.load(j * self.band + tile)
                    code.store(self.sums.array, at, total * gain)

    def _row_of_weights(self, panel: Panel, channel: Index, row: int) -> list[Value]:
        code, depth, step = self.code, self.contraction.depth, panel.step_size(1)
        at = code.hold(channel * step)
        taps = [panel.load(at + tap * depth * step, 0) for tap in range(9)]
        columns = [code.hold(evaluated(code, self.m, taps[j::3])[row]) for j in range(3)]
        return evaluated(code, self.m, columns)

    def _add_channel(self, sums: Sums, start: Index, weights: Sequence[Value]) -> None:
        code, inputs = self.code, self.inputs
        for j, weight in enumerate(map(code.hold, weights)):
            for tile in code.loop(self.band, unroll=True):
                at, slot = start + j * inputs.stride + tile * sums.lanes, j * self.band + tile
                value = inputs.array.load(at, sums.lanes, stride=0)
                code.store(sums.registers, slot, value * weight + sums.registers.load(slot))

    def _multiply_point(
        self, point: Index, panel: Panel, offset: Index, vectors: int, fetch: Fetch
    ) -> None:
        code, band, pixels = self.code, self.band, self.schedule.pixels
        c = at_points(self.contraction, self.m)
        shape = (c.window.taps, self.chunks, 1, band, c.lanes)
        view = View.of([(shape[0], self.inputs.stride), (math.prod(shape[1:]), 1)])
        source = Source(self.inputs.array, view, shape)
        for sweep in code.loop(ceil_div(band, pixels)):
            tile = code.hold(least(sweep * pixels, band - pixels))
            fetch(point, tile)
            sums = c.start(code, (), 0, pixels, vectors)
            c.add_channels(sums, source, (point, 0, 0, tile), panel, offset)
            for pixel, vector, total in sums.drain(0):
                at = (vector * band + tile + pixel) * c.lanes
                code.store(self.sums.array, point * self.sums.stride + at, total)

    def _transform_weights(self, panel: Panel, room: Array, row: int, vectors: int) -> None:
        """One row of points, as the taps of a panel."""
        code, c, m = self.code, self.contraction, self.m
        tap_size, stored_step = c.depth * vectors * c.lanes, panel.step_size(vectors)
        for step in code.loop(c.steps // 9):
            for vector in code.loop(vectors):
                offset = code.hold(step * (vectors * panel.width))
                start = code.hold(step * stored_step) if c.strip else offset
                stored_tap = c.steps // 9 * stored_step
                taps = [panel.load(start + tap * stored_tap, vector) for tap in range(9)]
                columns = [code.hold(spread(m, row, taps[j::3])) for j in range(3)]
                for j in range(m + 2):
                    at = j * tap_size + offset + vector * panel.width
                    code.store(room, at, spread(m, j, columns))
