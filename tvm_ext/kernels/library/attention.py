"""softmax(f(Q K^T)) V for a few vectors of queries at a time; the score matrix never exists.

Scores are kept transposed, with the queries in the lanes, so softmax needs no step across lanes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tvm import tir

from tvm_ext.ir.convolutions import MatrixProduct, read_matrix_product
from tvm_ext.ir.graph import Node
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit import maths
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, ceil_div, least
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.steps import LITERAL, LOAD, Step
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import literal, splat
from tvm_ext.kernels.kernel import Kernel, Schedule, result_workload
from tvm_ext.kernels.loops.tile import tiles
from tvm_ext.kernels.select.anchors import Contracting, Group
from tvm_ext.kernels.select.formulas import Declined
from tvm_ext.kernels.select.fusible import fusible_reduction, is_reshape
from tvm_ext.kernels.select.matcher import Draft, Fused, Matcher, Proposal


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
        products = self.heads * self.queries * self.keys * (self.depth + self.units)
        return products / self.cpu.lanes / 2

    def workload(self) -> dict[str, Any]:
        sizes = {"batch": self.heads, "queries": self.queries, "keys": self.keys}
        sizes |= {"channels": self.depth, "units": self.units}
        return sizes | result_workload(self.epilogue)

    def schedules(self) -> list[Schedule]:
        lanes, fitting = self.cpu.lanes, partial(tiles, self.cpu, self.cpu.float_product())
        return [
            Schedule(first.pixels, first.vectors).then(last.pixels, last.vectors)
            for first in fitting(self.keys, self.queries // lanes, self.depth, overlap=True)[:8]
            if 4 * (self.keys + self.depth + 1) * first.vectors * lanes <= self.cpu.stack_bytes
            for last in fitting(lanes, self.units // lanes, self.keys, overlap=True)[:3]
        ]

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, lanes = arguments.code, self.cpu.lanes
        vectors = ceil_div(self.queries, lanes)
        loops = _Loops(self, arguments, schedule)
        for head, number in code.tasks(self.heads, ceil_div(vectors, schedule.vectors)):
            for first, count in code.piece(number, vectors, schedule.vectors):
                top = code.hold(least(first * lanes, self.queries - count * lanes))
                loops.transpose(head, top, count)
                loops.exponentiate(loops.score(head, top, count), count)
                loops.weigh(head, top, count * lanes)


class _Loops:
    """The steps for some vectors of one head's queries, from query `top` on."""

    def __init__(self, kernel: Attention, arguments: Arguments, schedule: Schedule) -> None:
        self.kernel, self.arguments, self.schedule = kernel, arguments, schedule
        self.code, self.lanes = arguments.code, kernel.cpu.lanes
        self.panel, self.scores, self.scales = (
            self.code.scratch("float32", rows * schedule.vectors * self.lanes)
            for rows in (kernel.depth, kernel.keys, 1)
        )

    def transpose(self, head: Index, top: Index, vectors: int) -> None:
        code, lanes, k = self.code, self.lanes, self.kernel
        for vector in code.loop(vectors):
            for d in code.loop(k.depth):
                at = (head, top + vector * lanes, d)
                place = Place((k.heads, k.queries, k.depth), at, lanes, axis=1)
                query = self.arguments.value(k.query, place)
                code.store(self.panel, (d * vectors + vector) * lanes, query)

    def score(self, head: Index, top: Index, vectors: int) -> Array:
        """Fill `scores`, and return the greatest of each query."""
        code, lanes, k, pixels = self.code, self.lanes, self.kernel, self.schedule.pixels
        lowest = literal(float(np.finfo("float32").min), "float32", lanes)
        peaks = Sums(code, "float32", lanes, 1, vectors).start(lambda _: lowest).registers
        key_shape, shape = (k.heads, k.keys, k.depth), (k.heads, k.queries, k.keys)
        for number in code.loop(ceil_div(k.keys, pixels)):
            key = code.hold(least(number * pixels, k.keys - pixels))
            sums = Sums(code, "float32", lanes, pixels, vectors).start()
            for d in code.loop(k.depth):
                k.cpu.float_product().multiply_add(
                    sums,
                    lambda p: self.arguments.value(k.key, Place(key_shape, (head, key + p, d), 1)),
                    lambda v: self.panel.load((d * vectors + v) * lanes, lanes),
                )
            for pixel, vector, total in sums.drain(k.score.cost):
                place = Place(shape, (head, top + vector * lanes, key + pixel), lanes, axis=1)
                score = code.hold(self.arguments.value(k.score, place, total))
                code.store(self.scores, ((key + pixel) * vectors + vector) * lanes, score)
                code.store(peaks, vector, tir.Max(peaks.load(vector), score))
        return peaks

    def exponentiate(self, peaks: Array, vectors: int) -> None:
        code, lanes = self.code, self.lanes
        totals = Sums(code, "float32", lanes, 1, vectors).start().registers
        for key in code.loop(self.kernel.keys):
            for vector in code.loop(vectors, unroll=True):
                index = (key * vectors + vector) * lanes
                below_peak = self.scores.load(index, lanes) - peaks.load(vector)
                weight = code.hold(maths.exp_of_negative(code, below_peak))
                code.store(self.scores, index, weight)
                code.store(totals, vector, totals.load(vector) + weight)
        for vector in code.loop(vectors, unroll=True):
            scale = literal(1, "float32", lanes) / totals.load(vector)
            code.store(self.scales, vector * lanes, scale)

    def weigh(self, head: Index, top: Index, queries: int) -> None:
        code, lanes, k, pixels = self.code, self.lanes, self.kernel, self.schedule.pixels_after

        def place(rows: int, row: Index, vector: Index) -> Place:
            return Place((k.heads, rows, k.units), (head, row, vector * lanes), lanes)

        for first, vectors in code.pieces(k.units // lanes, self.schedule.vectors_after):
            for number in code.loop(ceil_div(queries, pixels)):
                query = code.hold(least(number * pixels, queries - pixels))
                sums = Sums(code, "float32", lanes, pixels, vectors).start()
                for key in code.loop(k.keys):
                    k.cpu.float_product().multiply_add(
                        sums,
                        lambda p: self.scores.load(key * queries + query + p),
                        lambda v: self.arguments.value(k.value, place(k.keys, key, first + v)),
                    )
                for pixel, vector, total in sums.drain(k.epilogue.cost + 1):
                    scale = splat(self.scales.load(query + pixel), lanes)
                    at = place(k.queries, top + query + pixel, first + vector)
                    self.arguments.finish(k.epilogue, at, total * scale)


class AttentionMatcher(Matcher):
    """batch_matmul, elementwise operators, softmax, batch_matmul."""

    def proposals(self, node: Node) -> Iterator[Proposal]:
        weighing = self.groups.by_exit.get(node)
        if not weighing or not (second := _batched(weighing)) or second.transposed[0]:
            return
        softmax = _before_reshapes(weighing.node.inputs[0])
        reduction = fusible_reduction(softmax) if softmax.op == "nn.softmax" else None
        scoring = reduction and self.groups.by_exit.get(_before_reshapes(softmax.inputs[0]))
        if not reduction or not scoring or not (first := _batched(scoring)):
            return
        is_last_axis = reduction.axes == (len(reduction.shape) - 1,)
        over_keys = is_last_axis and reduction.count == first.units
        private = len(softmax.users) == len(scoring.exit.users) == 1
        aligned = scoring.node.tensor.shape == weighing.node.inputs[0].tensor.shape
        in_vectors = first.rows >= self.cpu.lanes and second.units % self.cpu.lanes == 0
        if over_keys and private and aligned and first.batch == second.batch and in_vectors:
            yield partial(self._fuse, scoring, softmax, weighing)

    def _fuse(self, scoring: Group, softmax: Node, weighing: Group) -> Fused:
        assert isinstance(scoring, Contracting)
        heads, queries, keys = scoring.node.tensor.shape
        depth, units = scoring.contraction.channels, weighing.node.tensor.shape[2]
        draft, feeders = Draft(self.groups), self.groups.feeders(scoring.node)
        draft.operands.computed[softmax] = None
        query, key = _scale_queries(*(draft.factor(scoring, i, feeders, True) for i in (0, 1)))
        value = draft.factor(weighing, 1, [], depth_last=False)
        # Keys and values are read in the innermost loops, where nothing else has room.
        unit_stride = value.plain_load and value.plain_load[1].stride((heads, keys, units), 2)
        if not key.plain_load or unit_stride != 1:
            raise Declined("its keys or values are computed, or its values are strided")
        formulas = (query, key, draft.epilogue(scoring), value, draft.epilogue(weighing))
        return draft.finish(Attention(self.cpu, heads, queries, keys, depth, units, *formulas))


def _batched(group: Group) -> MatrixProduct | None:
    return read_matrix_product(group.node) if group.node.op == "nn.batch_matmul" else None


def _before_reshapes(node: Node) -> Node:
    while is_reshape(node) and len(node.users) == 1:
        node = node.inputs[0]
    return node


def _scale_queries(query: Formula, key: Formula) -> tuple[Formula, Formula]:
    """Move a constant factor from the keys to the queries, which are evaluated only once."""
    steps = {step.op: step for step in key.steps}
    if len(key.steps) != 3 or set(steps) != {LOAD, LITERAL, "multiply"}:
        return query, key
    last = len(query.steps) - 1
    scaled = (*query.steps, steps[LITERAL], Step("multiply", "float32", (last, last + 1)))
    return Formula(scaled), Formula((steps[LOAD],))
