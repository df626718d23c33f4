"""Concatenation where shapes are free, and the step by which a cache grows in place."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tvm_ext.ir import free_calls
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.sizes import most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.kernel import Kernel, Schedule
from tvm_ext.kernels.select.formulas import Declined, Operands
from tvm_ext.kernels.select.fusible import DTYPES
from tvm_ext.kernels.select.matcher import Fused, Matcher, Proposal

_MOST_PIECES = 32  # each has code of its own


@dataclass(frozen=True)
class Join(Kernel):
    """The result is (outer, length, inner). Its pieces lie along the middle, from `start` on."""

    outer: int
    length: int
    inner: int
    start: int
    pieces: tuple[tuple[int, Formula], ...]  # each with its length

    @property
    def kind(self) -> str:
        return "join"

    @property
    def cycles(self) -> float:
        rows = sum(length for length, _ in self.pieces)
        return 2 * most(self.outer * rows * self.inner) / self.cpu.lanes

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, lanes = arguments.code, self.cpu.lanes
        for (outer,) in code.tasks(self.outer):
            start = self.start
            for length, formula in self.pieces:
                offset = code.hold((outer * self.length + start) * self.inner)
                rows, columns = (1, length) if self.inner == 1 else (length, self.inner)
                for row in code.loop(rows):
                    for column, count in code.pieces(columns, lanes):
                        place = Place((self.outer, rows, columns), (outer, row, column), count)
                        index = offset + row * columns + column
                        code.store(arguments.result, index, arguments.value(formula, place))
                start += length


class JoinMatcher(Matcher):
    """With fixed shapes, the memory plan makes most concatenations free, and TVM has the rest."""

    def proposals(self, node: Node) -> Iterator[Proposal]:
        if node.op == free_calls.APPEND:
            (axis,), (start,) = node.attrs["axis"], node.attrs["start"]
            yield partial(self._fuse, node, node, axis, start)
            yield partial(self._fuse, node, node, axis, start, plain=True)
        elif node.op == "concatenate" and node.is_free and node.inputs[0].kind is Kind.TUPLE:
            yield partial(self._fuse, node, node.inputs[0], node.attrs["axis"] % len(node.shape), 0)

    def _fuse(self, node: Node, holder: Node, axis: int, start: int, plain: bool = False) -> Fused:
        """The pieces are the inputs of `holder`."""
        if node.tensor.dtype not in DTYPES:
            raise Declined(f"{node.tensor.dtype} has no kernel of ours")
        if len(holder.inputs) > _MOST_PIECES:
            raise Declined(f"it joins over {_MOST_PIECES} tensors")
        operands = Operands(self.groups.stored, self.cpu)
        members = [] if plain else self.groups.feeders(holder)
        pieces = tuple((x.shape[axis], operands.formula(x, members)) for x in holder.inputs)
        operands.computed[node] = None
        outer, inner = math.prod(node.shape[:axis]), math.prod(node.shape[axis + 1 :])
        return Fused(Join(self.cpu, outer, node.shape[axis], inner, start, pieces), operands)
