"""Attention for one query, as in a step of text generation, with the keys in the lanes.

The time goes into reading the keys and values, so heads that share them are computed together.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from tvm import tir

from tvm_ext.ir.operators.steps import PEAK
from tvm_ext.ir.sizes import is_free, most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit import maths
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, least, ramp
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, lanes_of, literal, pick, splat
from tvm_ext.kernels.isa.product import Run

if TYPE_CHECKING:
    from tvm_ext.kernels.library.attention import Attention

_MOST_HEADS = 4  # together
_MOST_VECTORS = 4  # of a value in one pass over the keys, unless they are short and many


def reciprocal(k: Attention, total: Value) -> Value:
    """What the weighted values are scaled by. Without keys, the result is zero."""
    one, zero = (literal(number, "float32", lanes_of(total)) for number in (1, 0))
    if k.drops_nan:
        return tir.Select(total > zero, one / total, zero)
    return tir.Select(as_expr(k.keys) > 0, one / total, zero) if is_free(k.keys) else one / total


def kept_weight(k: Attention, weight: Value) -> Value:
    zero = literal(0, "float32", lanes_of(weight))
    return tir.Select(weight > zero, weight, zero) if k.drops_nan else weight


def _grouped_heads(k: Attention) -> int:
    """How many neighbouring heads read the same keys and values."""
    sharing = []
    for formula, width in ((k.key, k.depth), (k.value, k.units)):
        axes = formula.loads[0][1].axes((k.heads, k.keys, width))
        extent, stride = axes[0][-1] if axes and axes[0] else (1, 0)
        sharing.append(extent if stride == 0 and not is_free(extent) else 1)
    return max(n for n in range(1, _MOST_HEADS + 1) if not any(count % n for count in sharing))


def _row_length(k: Attention) -> int:
    return ceil_div(most(k.keys), k.cpu.lanes) * k.cpu.lanes


class OneQuery:
    def __init__(self, kernel: Attention, arguments: Arguments) -> None:
        self.kernel, self.arguments = kernel, arguments
        self.code, self.lanes = arguments.code, kernel.cpu.lanes
        self.heads, self.row = _grouped_heads(kernel), _row_length(kernel)
        self.queries, self.scores, self.scales = (
            self.code.scratch("float32", self.heads * length)
            for length in (kernel.depth, self.row, 1)
        )

    @staticmethod
    def scratch_bytes(kernel: Attention) -> int:
        return 4 * _grouped_heads(kernel) * (kernel.depth + _row_length(kernel) + 1)

    def attend(self, head: Index, query: Index) -> None:
        """One query of `heads` heads, from this one on."""
        code, k, lanes = self.code, self.kernel, self.lanes
        for member in code.loop(self.heads):
            for vector in code.loop(k.depth // lanes):
                at = (head + member, query, vector * lanes)
                value = self.arguments.value(
                    k.query, Place((k.heads, k.queries, k.depth), at, lanes)
                )
                code.store(self.queries, member * k.depth + vector * lanes, value)
        for block in code.loop(ceil_div(k.keys, lanes)):
            for member in code.loop(self.heads):
                products = self._products(head, member, block * lanes)
                at = (head + member, query, block * lanes)
                place = Place((k.heads, k.queries, k.keys), at, lanes, last=k.keys - 1)
                score = self.arguments.value(k.score, place, products)
                code.store(self.scores, member * self.row + block * lanes, score)
        for member in code.loop(self.heads):
            self._exponentiate(member)
        self._weigh(head, query)

    def _products(self, head: Index, member: Index, first: Index) -> Value:
        """The query times a vector of keys, of which the last stands in for those past the end."""
        code, k, lanes = self.code, self.kernel, self.lanes
        sums = Sums(code, "float32", lanes, 1, lanes).start()
        for number in code.loop(lanes, unroll=True):
            key = code.hold(least(first + number, k.keys - 1))
            for vector in code.loop(k.depth // lanes, unroll=k.depth <= 8 * lanes):
                place = Place((k.heads, k.keys, k.depth), (head, key, vector * lanes), lanes)
                query = self.queries.load(member * k.depth + vector * lanes, lanes)
                product = query * self.arguments.value(k.key, place)
                code.store(sums.registers, number, product + sums.registers.load(number))
        return sums.lane_totals()

    def _across(self, op: str, vector: Value) -> Value:
        """The lanes combined, in every lane."""
        for shift in (2**n for n in range(self.lanes.bit_length() - 1)):
            other = pick([vector], [lane ^ shift for lane in range(self.lanes)])
            vector = self.code.hold(self.arguments.combine(op, vector, other))
        return vector

    def _exponentiate(self, member: Index) -> None:
        code, keys, lanes = self.code, self.kernel.keys, self.lanes
        zero = literal(0, "float32", lanes)
        peaks = code.variable(literal(float(np.finfo("float32").min), "float32", lanes))
        totals = code.variable(zero)
        for block in code.loop(ceil_div(keys, lanes)):
            score = self.scores.load(member * self.row + block * lanes, lanes)
            code.store(peaks, 0, self.arguments.combine(PEAK, peaks.load(0), score))
        peak = self._across(PEAK, peaks.load(0))
        for block in code.loop(ceil_div(keys, lanes)):
            index = member * self.row + block * lanes
            weight = code.hold(maths.exp_of_negative(code, self.scores.load(index, lanes) - peak))
            code.store(self.scores, index, kept_weight(self.kernel, weight))
            exists = ramp(block * lanes, lanes) < splat(as_expr(keys), lanes)
            code.store(totals, 0, totals.load(0) + tir.Select(exists, weight, zero))
        total = pick([self._across("add", totals.load(0))], [0])
        code.store(self.scales, member, reciprocal(self.kernel, total))

    def _weigh(self, head: Index, query: Index) -> None:
        code, k, lanes = self.code, self.kernel, self.lanes
        product, wanted = k.cpu.float_product(), max(_MOST_VECTORS, k.cpu.registers // lanes)
        wide = min(wanted, (k.cpu.registers - 2) // (self.heads + 1))

        def place(rows: int, head: Index, row: Index, vector: Index) -> Place:
            return Place((k.heads, rows, k.units), (head, row, vector * lanes), lanes)

        for first, vectors in code.pieces(k.units // lanes, wide):
            sums = Sums(code, "float32", lanes, self.heads, vectors).start()
            for key, steps in code.pieces(k.keys, product.run_steps):
                product.multiply_run(
                    sums,
                    Run(self.scores, key, self.row, range(steps)),
                    lambda s, v: self.arguments.value(
                        k.value, place(k.keys, head, key + s, first + v)
                    ),
                )
            for member, vector, total in sums.drain(k.epilogue.cost + 1):
                at = place(k.queries, head + member, query, first + vector)
                self.arguments.finish(
                    k.epilogue, at, total * splat(self.scales.load(member), lanes)
                )
