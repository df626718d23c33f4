"""The two ends of a register tile: what its sums start from, and the epilogue that they meet."""

from collections.abc import Iterator
from dataclasses import replace

from tvm_ext.ir.index_map import Shape
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.steps import ANCHOR, LOAD
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, lanes_of

Position = tuple[Index, ...]


class Ending:
    """An epilogue on a result of this shape, whose last two axes are pixels and channels.

    If the shape is packed, as (batch, vector, ..., lane), sums of `total` may start from the bias.
    """

    def __init__(
        self, arguments: Arguments, formula: Formula, shape: Shape, total: str | None = None
    ) -> None:
        cpu = arguments.cpu
        self.arguments, self.shape, self.formula = arguments, shape, formula
        self.together = cpu.byte_pixels if formula.has_bytes else 1
        self.bias: Formula | None = None
        if total and total in cpu.starts_from_bias:
            self._take_bias(total)

    def _take_bias(self, total: str) -> None:
        steps = list(self.formula.steps)
        users = [n for n, s in enumerate(steps) if any(steps[a].op == ANCHOR for a in s.arguments)]
        if len(users) != 1 or (steps[users[0]].op, steps[users[0]].dtype) != ("add", total):
            return
        anchor, other = sorted(
            (steps[a] for a in steps[users[0]].arguments), key=lambda s: s.op != ANCHOR
        )
        spatial = (0, *range(2, len(self.shape) - 1))
        if other.op == LOAD and all(other.detail[1].stride(self.shape, a) == 0 for a in spatial):
            steps[users[0]] = anchor
            self.bias, self.formula = Formula((other,)), replace(self.formula, steps=tuple(steps))

    def start(self, vector: Index, correction: Value | None = None) -> Value | None:
        """What the sums of this vector start from; None for zero."""
        if self.bias is None:
            return correction
        position = (0, vector, *[0] * (len(self.shape) - 2))
        bias = self.arguments.value(self.bias, Place(self.shape, position, self.shape[-1]))
        return bias if correction is None else bias + correction

    def drain(
        self, sums: Sums, vectors: range | None = None
    ) -> Iterator[tuple[Index, Index, Value]]:
        """(pixel, vector, sum), where a sum may be that of several pixels."""
        cpu, cost = self.arguments.cpu, self.formula.shortened().cost
        unrolled = cost <= max(cpu.unrolled_cost, cpu.unrolled_byte_cost * (self.together > 1))
        return sums.drain(0 if unrolled else cost, vectors, together=self.together)

    def value(self, position: Position, total: Value, dtype: str) -> Value:
        return self.arguments.value(self.formula, self._place(position, total), total, dtype=dtype)

    def finish(self, position: Position, total: Value) -> None:
        """Store the result for a sum from `drain`."""
        self.arguments.finish(self.formula, self._place(position, total), total)

    def _place(self, position: Position, total: Value) -> Place:
        lanes = min(lanes_of(total), self.arguments.cpu.lanes)
        return Place(self.shape, position, lanes, pixels=lanes_of(total) // lanes)
