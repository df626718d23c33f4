"""softmax(f(Q K^T)) V for a few vectors of queries at a time; the score matrix never exists.

Scores are kept transposed, with the queries in the lanes, so softmax needs no step across lanes.
Too few queries to fill the lanes are taken one at a time, by `one_query.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tvm_ext.ir.convolutions import MatrixProduct, read_matrix_product
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.index_map import View
from tvm_ext.ir.sizes import interval, is_free, most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit import maths
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import (
    Index,
    as_expr,
    ceil_div,
    digits_of,
    greatest,
    least,
    quotient,
)
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.steps import LOAD, Step
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import literal, splat
from tvm_ext.kernels.isa.product import Run
from tvm_ext.kernels.kernel import Kernel, Schedule, result_workload
from tvm_ext.kernels.library.one_query import OneQuery, kept_weight, reciprocal
from tvm_ext.kernels.loops.tile import tiles
from tvm_ext.kernels.select.anchors import Contracting, Group
from tvm_ext.kernels.select.formulas import Declined
from tvm_ext.kernels.select.fusible import fusible_reduction, is_reshape
from tvm_ext.kernels.select.matcher import Draft, Fused, Matcher, Proposal

_TYPICAL_LENGTH = 192  # what tiles are chosen for, where a length is free


@dataclass(frozen=True)
class Attention(Kernel):
    heads: int  # times the batch
    queries: int  # a few, at least one vector of them, or free
    keys: int
    depth: int
    units: int  # of a value: whole vectors
    query: Formula  # as (head, query, depth)
    key: Formula  # as (head, key, depth)
    score: Formula  # of the product, as (head, query, key)
    value: Formula  # as (head, key, unit)
    epilogue: Formula
    drops_nan: bool = False  # a softmax that is NaN, as over a fully masked row, counts as zero

    @property
    def kind(self) -> str:
        return "attention"

    @property
    def cycles(self) -> float:
        products = self.heads * self.queries * self.keys * (self.depth + self.units)
        return most(products) / self.cpu.lanes / 2

    def workload(self) -> dict[str, Any]:
        sizes = {"batch": self.heads, "queries": self.queries, "keys": self.keys}
        sizes |= {"channels": self.depth, "units": self.units}
        return sizes | result_workload(self.epilogue)

    @property
    def is_free(self) -> bool:
        return is_free(self.queries, self.keys)

    @property
    def _few(self) -> int:
        """Up to this many queries are faster one at a time."""
        return max(self.cpu.lanes // 4, 1)

    @property
    def takes_one_query(self) -> bool:
        """Whether there may be few queries, and the keys can be read a vector at a time."""
        view, shape = self.key.loads[0][1], (self.heads, self.keys, self.depth)
        in_vectors = self.depth % self.cpu.lanes == 0 and view.stride(shape, 2) == 1
        return in_vectors and interval(self.queries)[0] <= self._few

    def schedules(self) -> list[Schedule]:
        lanes, fitting = self.cpu.lanes, partial(tiles, self.cpu, self.cpu.float_product())
        queries, keys = (_TYPICAL_LENGTH if is_free(n) else n for n in (self.queries, self.keys))
        rows = most(self.keys) + self.depth + 1
        own = OneQuery.scratch_bytes(self) if self.takes_one_query else 0
        firsts = fitting(keys, max(queries // lanes, 1), self.depth, overlap=True)
        return [
            Schedule(first.pixels, first.vectors).then(last.pixels, last.vectors)
            for first in (firsts if self.is_free else firsts[:8])
            if own + 4 * rows * first.vectors * lanes <= self.cpu.stack_bytes
            for last in fitting(lanes, self.units // lanes, keys, overlap=True)[:3]
        ]

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, lanes, wide = arguments.code, self.cpu.lanes, schedule.vectors
        single = OneQuery(self, arguments) if self.takes_one_query else None
        few = _is_at_most(self.queries, self._few) if single else 0
        loops = _Loops(self, arguments, schedule) if few != 1 else None
        vectors, together = ceil_div(self.queries, lanes), single.heads if single else 1
        blocks = vectors // wide + vectors % wide if is_free(vectors) else ceil_div(vectors, wide)
        tasks = few * self.queries + (1 - few) * together * blocks
        for group, number in code.tasks(self.heads // together, tasks):
            if single:
                with code.when(few == 1 or as_expr(few) > 0):
                    single.attend(group * together, number)
            if loops:
                with code.when(few == 0 or as_expr(few) < 1):
                    block, member = digits_of(number, (blocks, together))
                    loops.attend(code.hold(group * together + member), block)


def _is_at_most(size: int, limit: int) -> int:
    """0 or 1."""
    return least(greatest(limit + 1 - size, 0), 1)


class _Loops:
    """The steps for some vectors of one head's queries, from query `top` on.

    A fixed number of queries or keys ends in a block that steps back. A free one may be too small
    for that, so there the last query or key stands in for those past the end.
    """

    def __init__(self, kernel: Attention, arguments: Arguments, schedule: Schedule) -> None:
        self.kernel, self.arguments, self.schedule = kernel, arguments, schedule
        self.code, self.lanes = arguments.code, kernel.cpu.lanes
        self.panel, self.scores, self.scales = (
            self.code.scratch("float32", rows * schedule.vectors * self.lanes)
            for rows in (kernel.depth, most(kernel.keys), 1)
        )
        self.last_query = kernel.queries - 1 if self._ends_in_part else None

    @property
    def _ends_in_part(self) -> bool:
        return is_free(self.kernel.queries) or self.kernel.queries < self.lanes

    def attend(self, head: Index, block: Index) -> None:
        for top, vectors in self._queries(block):
            self.transpose(head, top, vectors)
            self.exponentiate(self.score(head, top, vectors), vectors)
            self.weigh(head, top, vectors * self.lanes)

    def _queries(self, block: Index) -> Iterator[tuple[Index, int]]:
        """(top, vectors) of a block. After the wide ones, free queries come in single vectors."""
        code, lanes, wide = self.code, self.lanes, self.schedule.vectors
        queries = self.kernel.queries
        vectors = ceil_div(queries, lanes)
        if not is_free(queries):
            for first, count in code.piece(block, vectors, wide):
                yield code.hold(least(first * lanes, max(queries - count * lanes, 0))), count
            return
        whole = as_expr(vectors // wide)
        with code.when(as_expr(block) < whole):
            yield code.hold(block * (wide * lanes)), wide
        if wide > 1:
            with code.when(as_expr(block) >= whole):
                yield code.hold((whole * (wide - 1) + block) * lanes), 1

    def transpose(self, head: Index, top: Index, vectors: int) -> None:
        code, lanes, k = self.code, self.lanes, self.kernel
        for vector in code.loop(vectors):
            for d in code.loop(k.depth):
                at = (head, top + vector * lanes, d)
                place = Place((k.heads, k.queries, k.depth), at, lanes, 1, last=self.last_query)
                query = self.arguments.value(k.query, place)
                code.store(self.panel, (d * vectors + vector) * lanes, query)

    def score(self, head: Index, top: Index, vectors: int) -> Array:
        """Fill `scores`, and return the greatest of each query."""
        code, lanes, k, pixels = self.code, self.lanes, self.kernel, self.schedule.pixels
        lowest = literal(float(np.finfo("float32").min), "float32", lanes)
        peaks = Sums(code, "float32", lanes, 1, vectors).start(lambda _: lowest).registers
        key_shape, shape = (k.heads, k.keys, k.depth), (k.heads, k.queries, k.keys)
        product = k.cpu.float_product()
        run_steps = product.run_steps if k.key.loads[0][1].stride(key_shape, 2) == 1 else 1
        for number in code.loop(ceil_div(k.keys, pixels)):
            start = number * pixels
            if not is_free(k.keys):
                start = code.hold(least(start, k.keys - pixels))

            def key(pixel: Index) -> Index:
                return least(start + pixel, k.keys - 1) if is_free(k.keys) else start + pixel

            sums = Sums(code, "float32", lanes, pixels, vectors).start()
            for d, steps in code.pieces(k.depth, run_steps):
                product.multiply_vectors(
                    sums,
                    lambda p: self.arguments.value(
                        k.key, Place(key_shape, (head, key(p), d), steps)
                    ),
                    lambda s, v: self.panel.load(((d + s) * vectors + v) * lanes, lanes),
                    steps,
                )
            for pixel, vector, total in sums.drain(k.score.cost):
                at = (head, top + vector * lanes, key(pixel))
                place = Place(shape, at, lanes, axis=1, last=self.last_query)
                score = code.hold(self.arguments.value(k.score, place, total))
                code.store(self.scores, (key(pixel) * vectors + vector) * lanes, score)
                code.store(peaks, vector, code.bounded("maximum", peaks.load(vector), score))
        return peaks

    def exponentiate(self, peaks: Array, vectors: int) -> None:
        code, lanes = self.code, self.lanes
        totals = Sums(code, "float32", lanes, 1, vectors).start().registers
        for key in code.loop(self.kernel.keys):
            for vector in code.loop(vectors, unroll=True):
                index = (key * vectors + vector) * lanes
                below_peak = self.scores.load(index, lanes) - peaks.load(vector)
                weight = code.hold(maths.exp_of_negative(code, below_peak))
                code.store(self.scores, index, kept_weight(self.kernel, weight))
                code.store(totals, vector, totals.load(vector) + weight)
        for vector in code.loop(vectors, unroll=True):
            scale = reciprocal(self.kernel, totals.load(vector))
            code.store(self.scales, vector * lanes, scale)

    def weigh(self, head: Index, top: Index, queries: int) -> None:
        code, lanes, k, pixels = self.code, self.lanes, self.kernel, self.schedule.pixels_after

        def place(rows: int, row: Index, vector: Index) -> Place:
            return Place((k.heads, rows, k.units), (head, row, vector * lanes), lanes)

        there = code.hold(least(queries, k.queries - top)) if self._ends_in_part else queries
        for first, vectors in code.pieces(k.units // lanes, self.schedule.vectors_after):
            for number in code.loop(quotient(there + (pixels - 1), pixels)):
                query = code.hold(least(number * pixels, queries - pixels))
                sums = Sums(code, "float32", lanes, pixels, vectors).start()
                for key in code.loop(k.keys):
                    k.cpu.float_product().multiply_run(
                        sums,
                        Run(self.scores, key * queries + query, 1, [0]),
                        lambda _, v: self.arguments.value(k.value, place(k.keys, key, first + v)),
                    )
                for pixel, vector, total in sums.drain(k.epilogue.cost + 1):
                    scale = splat(self.scales.load(query + pixel), lanes)
                    at = place(k.queries, top + query + pixel, first + vector)
                    with code.when(not self._ends_in_part or as_expr(query + pixel) < there):
                        self.arguments.finish(k.epilogue, at, total * scale)


class AttentionMatcher(Matcher):
    """batch_matmul, elementwise operators, softmax, batch_matmul."""

    def proposals(self, node: Node) -> Iterator[Proposal]:
        weighing = self.groups.by_exit.get(node)
        if not weighing or not (second := _batched(weighing)) or second.transposed[0]:
            return
        weights = _before_reshapes(weighing.node.inputs[0])
        softmax = _before_dropping_nan(weights)
        reduction = fusible_reduction(softmax) if softmax.op == "nn.softmax" else None
        scoring = reduction and self.groups.by_exit.get(_before_reshapes(softmax.inputs[0]))
        if not reduction or not scoring or not (first := _batched(scoring)):
            return
        is_last_axis = reduction.axes == (len(reduction.shape) - 1,)
        over_keys = is_last_axis and reduction.count == first.units
        private = len(weights.users) == len(scoring.exit.users) == 1
        aligned = scoring.node.tensor.shape == weighing.node.inputs[0].tensor.shape
        in_vectors = second.units % self.cpu.lanes == 0 and not is_free(first.depth, second.units)
        if over_keys and private and aligned and first.batch == second.batch and in_vectors:
            yield partial(self._fuse, scoring, softmax, weighing, weights is not softmax)

    def _fuse(self, scoring: Group, softmax: Node, weighing: Group, drops_nan: bool) -> Fused:
        assert isinstance(scoring, Contracting)
        heads, queries, keys = scoring.node.tensor.shape
        depth, units = scoring.contraction.channels, weighing.node.tensor.shape[2]
        draft, feeders = Draft(self.groups), self.groups.feeders(scoring.node)
        draft.operands.computed[softmax] = None
        query, key = (draft.factor(scoring, side, feeders, True) for side in (0, 1))
        query, key = _scale_queries(query, key, heads * queries * depth)
        value = draft.factor(weighing, 1, [], depth_last=False)
        # Keys and values are read in the innermost loops, where nothing else has room.
        unit_stride = value.plain_load and value.plain_load[1].stride((heads, keys, units), 2)
        if not key.plain_load or unit_stride != 1:
            raise Declined("its keys or values are computed, or its values are strided")
        formulas = (query, key, draft.epilogue(scoring), value, draft.epilogue(weighing))
        kernel = Attention(self.cpu, heads, queries, keys, depth, units, *formulas, drops_nan)
        if not (kernel.is_free or kernel.takes_one_query or queries >= self.cpu.lanes):
            raise Declined("its queries do not fill a vector")
        return draft.finish(kernel)


def _batched(group: Group) -> MatrixProduct | None:
    return read_matrix_product(group.node) if group.node.op == "nn.batch_matmul" else None


def _before_reshapes(node: Node) -> Node:
    while is_reshape(node) and len(node.users) == 1:
        node = node.inputs[0]
    return node


def _before_dropping_nan(node: Node) -> Node:
    """The x of `where(isnan(x), 0, x)`, which PyTorch puts after attention's softmax."""
    if node.op != "where" or not node.is_static:
        return node
    test, fill, x = node.inputs
    is_zero = fill.kind is Kind.CONSTANT and not fill.value.any() and x.type == node.type
    private = test.users == [node] and len(x.users) == 2
    return x if test.op == "isnan" and test.inputs == (x,) and is_zero and private else node


def _scale_queries(query: Formula, key: Formula, elements: int) -> tuple[Formula, Formula]:
    """Move a single factor from the keys to the queries, which are evaluated only once."""
    if [bool(step.arguments) for step in key.steps] != [False, False, True]:
        return query, key
    factor, keys = sorted(key.steps[:2], key=_varies)
    if key.steps[2].op != "multiply" or _varies(factor) or keys.op != LOAD:
        return query, key
    if factor.op == LOAD:
        operand, view = factor.detail
        factor = replace(factor, detail=(operand, View.of([(elements, 0)], view.offset)))
    last = len(query.steps) - 1
    scaled = (*query.steps, factor, Step("multiply", "float32", (last, last + 1)))
    return Formula(scaled), Formula((keys,))


def _varies(step: Step) -> bool:
    return step.op == LOAD and any(stride for _, stride in step.detail[1].digits)
