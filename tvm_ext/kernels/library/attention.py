"""softmax(f(Q K^T)) V for a few vectors of queries at a time; the score matrix never exists.

Scores are kept transposed, with the queries in the lanes, so softmax needs no step across lanes.
"""

from dataclasses import dataclass

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit import maths
from tvm_ext.kernels.emit.code import Array, Index, ceil_div, least, literal, splat
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.view import Place
from tvm_ext.kernels.isa.product import FLOAT
from tvm_ext.kernels.kernel import Arguments, Kernel, Schedule
from tvm_ext.kernels.loops.tile import Sums, tiles


@dataclass(frozen=True)
class Attention(Kernel):
    heads: int  # times the batch
    queries: int  # at least one vector of them
    keys: int
    depth: int
    units: int  # of a value: whole vectors
    query: Formula  # as (head, query, depth)
    key: Formula  # as (head, key, depth)
    score: Formula  # of the product, as (head, query, key)
    value: Formula  # as (head, key, unit)
    epilogue: Formula

    @property
    def kind(self) -> str:
        return "attention"

    @property
    def cycles(self) -> float:
        return (
            self.heads * self.queries * self.keys * (self.depth + self.units) / self.cpu.lanes / 2
        )

    def schedules(self) -> list[Schedule]:
        cpu, lanes = self.cpu, self.cpu.lanes
        scores = tiles(cpu, FLOAT, self.keys, self.queries // lanes, self.depth, overlap=True)
        return [
            Schedule(
                first.pixels, first.vectors, pixels_after=last.pixels, vectors_after=last.vectors
            )
            for first in scores[:8]
            if 4 * (self.keys + self.depth + 1) * first.vectors * lanes <= cpu.stack_bytes
            for last in tiles(cpu, FLOAT, lanes, self.units // lanes, self.keys, overlap=True)[:3]
        ]

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, lanes = arguments.code, self.cpu.lanes
        vectors = ceil_div(self.queries, lanes)
        with code.threads(self.is_parallel) as tasks:
            most = schedule.vectors * lanes
            panel, scores, scales = (
                code.scratch("float32", n * most) for n in (self.depth, self.keys, 1)
            )
            for head, number in tasks.over(self.heads, ceil_div(vectors, schedule.vectors)):
                for first, count in code.piece(number, vectors, schedule.vectors):
                    top = code.hold(least(first * lanes, self.queries - count * lanes))
                    self._transpose(arguments, panel, (head, top), count)
                    peaks = self._score(
                        arguments, panel, scores, (head, top), (schedule.pixels, count)
                    )
                    self._exponentiate(arguments, scores, peaks, scales, count)
                    self._weigh(arguments, scores, scales, (head, top), count * lanes, schedule)

    def _transpose(
        self, arguments: Arguments, panel: Array, start: tuple[Index, Index], vectors: int
    ) -> None:
        code, lanes, (head, top) = arguments.code, self.cpu.lanes, start
        for vector in code.loop(vectors):
            for d in code.loop(self.depth):
                place = Place(
                    (self.heads, self.queries, self.depth),
                    (head, top + vector * lanes, d),
                    lanes,
                    axis=1,
                )
                code.store(
                    panel, (d * vectors + vector) * lanes, arguments.value(self.query, place)
                )

    def _score(
        self,
        arguments: Arguments,
        panel: Array,
        scores: Array,
        start: tuple[Index, Index],
        tile: tuple[int, int],
    ) -> Array:
        """Fill `scores`, and return the greatest of each query."""
        code, lanes, (head, top), (pixels, vectors) = arguments.code, self.cpu.lanes, start, tile
        lowest = literal(float(np.finfo("float32").min), "float32", lanes)
        peaks = Sums(code, "float32", lanes, 1, vectors).start(lambda _: lowest).registers
        key_shape, score_shape = (
            (self.heads, self.keys, self.depth),
            (self.heads, self.queries, self.keys),
        )
        for number in code.loop(ceil_div(self.keys, pixels)):
            key = code.hold(least(number * pixels, self.keys - pixels))
            sums = Sums(code, "float32", lanes, pixels, vectors).start()
            for d in code.loop(self.depth):
                sums.add(
                    FLOAT,
                    lambda p: arguments.value(self.key, Place(key_shape, (head, key + p, d), 1)),
                    lambda v: panel.load((d * vectors + v) * lanes, lanes),
                )
            for pixel, vector, total in sums.drain(self.score.cost):
                place = Place(score_shape, (head, top + vector * lanes, key + pixel), lanes, axis=1)
                score = code.hold(arguments.value(self.score, place, total))
                code.store(scores, ((key + pixel) * vectors + vector) * lanes, score)
                code.store(peaks, vector, tir.Max(peaks.load(vector), score))
        return peaks

    def _exponentiate(
        self, arguments: Arguments, scores: Array, peaks: Array, scales: Array, vectors: int
    ) -> None:
        code, lanes = arguments.code, self.cpu.lanes
        totals = Sums(code, "float32", lanes, 1, vectors).start().registers
        for key in code.loop(self.keys):
            for vector in code.loop(vectors, unroll=True):
                index = (key * vectors + vector) * lanes
                weight = code.hold(
                    maths.exp_of_negative(code, scores.load(index, lanes) - peaks.load(vector))
                )
                code.store(scores, index, weight)
                code.store(totals, vector, totals.load(vector) + weight)
        for vector in code.loop(vectors, unroll=True):
            code.store(scales, vector * lanes, literal(1, "float32", lanes) / totals.load(vector))

    def _weigh(
        self,
        arguments: Arguments,
        scores: Array,
        scales: Array,
        start: tuple[Index, Index],
        queries: int,
        schedule: Schedule,
    ) -> None:
        code, lanes, (head, top), pixels = (
            arguments.code,
            self.cpu.lanes,
            start,
            schedule.pixels_after,
        )
        value_shape, shape = (
            (self.heads, self.keys, self.units),
            (self.heads, self.queries, self.units),
        )
        for first, vectors in code.pieces(self.units // lanes, schedule.vectors_after):
            for number in code.loop(ceil_div(queries, pixels)):
                query = code.hold(least(number * pixels, queries - pixels))
                sums = Sums(code, "float32", lanes, pixels, vectors).start()
                for key in code.loop(self.keys):
                    sums.add(
                        FLOAT,
                        lambda p: scores.load(key * queries + query + p),
                        lambda v: arguments.value(
                            self.value, Place(value_shape, (head, key, (first + v) * lanes), lanes)
                        ),
                    )
                for pixel, vector, total in sums.drain(self.epilogue.cost + 1):
                    place = Place(
                        shape, (head, top + query + pixel, (first + vector) * lanes), lanes
                    )
                    arguments.finish(
                        self.epilogue, place, total * splat(scales.load(query + pixel), lanes)
                    )
