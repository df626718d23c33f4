"""Making the kernel of a group: a convolution, a matrix product, a pool, or a chain of them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tvm_ext.ir.graph import Node
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.isa.cpu import KIB, Cpu
from tvm_ext.kernels.isa.product import integer_product
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.kernels.library.convolution import Convolution
from tvm_ext.kernels.library.matmul import Matmul
from tvm_ext.kernels.library.sliding import Sliding
from tvm_ext.kernels.loops import winograd
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.ring import Neighbour
from tvm_ext.kernels.loops.window import Axis, Window
from tvm_ext.kernels.select.anchors import Contracting, Weights, Windowed
from tvm_ext.kernels.select.formulas import Declined, Operands
from tvm_ext.kernels.select.groups import Fused, Group, Groups, Proposal, widening

_CHEAP = 3  # steps of an input formula that is evaluated for each tap
_EXACT_FLOAT = 2**24
_WORTH_KEEPING_BYTES = 96 * KIB  # a smaller tensor stays in cache between kernels anyway


def heavy_kernels(groups: Groups, group: Group, cpu: Cpu) -> Iterator[Proposal]:
    """The ways to compute a group's exit, the most fused first."""
    maker = _Maker(groups, cpu)
    feeding = groups.producer(group)
    if feeding and isinstance(feeding.anchor, Windowed) and _follows(group, cpu):
        first = groups.producer(feeding)
        if first and _leads(first, cpu):
            yield lambda: maker.sliding(feeding, before=first, after=group)
        yield lambda: maker.sliding(feeding, after=group)
    if isinstance(group.anchor, Windowed):
        if feeding and _leads(feeding, cpu):
            yield lambda: maker.sliding(group, before=feeding)
        yield lambda: maker.sliding(group)
        yield lambda: maker.sliding(group, plain=True)
    else:
        yield lambda: maker.contracting(group)
        yield lambda: maker.contracting(group, plain=True)


def _is_convolution(group: Group) -> bool:
    anchor = group.anchor
    return (
        isinstance(anchor, Contracting) and anchor.units is None and anchor.contraction.groups == 1
    )


def _leads(group: Group, cpu: Cpu) -> bool:
    """Row by row, a convolution rereads either its weights or its input, so one must be small."""
    if not isinstance(group.anchor, Contracting) or not _is_convolution(group):
        return False
    c = group.anchor.contraction
    reread = min(c.weight_bytes, group.node.inputs[0].tensor.size_bytes)
    wide = group.node.tensor.shape[3] >= 6
    return wide and reread <= cpu.l2_bytes // 4 and not winograd.applies(c)


def _follows(group: Group, cpu: Cpu) -> bool:
    if not isinstance(group.anchor, Contracting) or not _is_convolution(group):
        return False
    c, data = group.anchor.contraction, group.node.inputs[0].tensor
    large = data.size_bytes >= _WORTH_KEEPING_BYTES and data.shape[3] >= 16
    return (
        c.window.is_pointwise
        and not group.anchor.moves
        and c.inner == cpu.lanes
        and large
        and c.weight_bytes <= cpu.l2_bytes // 8
    )


def _weights(*groups: Group | None) -> tuple[tuple[Node, Weights], ...]:
    return tuple((g.node.inputs[1], g.anchor.weights) for g in groups if g and g.anchor.weights)


class _Maker:
    def __init__(self, groups: Groups, cpu: Cpu) -> None:
        self.groups, self.cpu = groups, cpu

    def _input(
        self, operands: Operands, group: Group, *, plain: bool = False, through_moves: bool = True
    ) -> Formula:
        members = widening(group.node) if plain else self.groups.prologue(group)
        moves = group.anchor.moves if isinstance(group.anchor, Contracting) else ()
        operands.computed[group.node] = None
        return operands.formula(
            group.node.inputs[0], members, moves=moves, through_moves=through_moves and not plain
        )

    @staticmethod
    def _between(operands: Operands, first: Group, second: Group) -> Formula:
        operands.computed[second.node] = None
        members = [*first.epilogue, *widening(second.node)]
        return operands.formula(second.node.inputs[0], members, anchor=first.node)

    def _contraction(self, group: Group, data: Formula, *, by_rows: bool = False) -> Contraction:
        anchor = group.anchor
        assert isinstance(anchor, Contracting)
        c = anchor.contraction
        if by_rows and c.window.is_pointwise:
            rows, columns = group.node.tensor.shape[2:4]
            c = replace(c, window=Window(Axis(rows, rows), Axis(columns, columns)))
        if data.dtype == "float32":
            return c
        product = integer_product(self.cpu, data.bounds(), group.node.inputs[1].value)
        if product is None:
            raise Declined
        return replace(c, product=product)

    def contracting(self, group: Group, *, plain: bool = False) -> Fused:
        anchor, operands = group.anchor, Operands(self.groups.shuffles)
        assert isinstance(anchor, Contracting)
        data = self._input(operands, group, plain=plain)
        epilogue = operands.formula(group.exit, group.epilogue, anchor=group.node)
        c = self._contraction(group, data)
        kernel: Kernel
        if c.window.is_pointwise and c.groups == 1:
            right = None
            if anchor.weights is None:
                right = operands.formula(
                    group.node.inputs[1], self.groups.prologue(group), moves=anchor.right_moves
                )
            kernel = Matmul(self.cpu, anchor.batch, c, data, epilogue, anchor.units, right)
        elif data.cost > _CHEAP:
            raise Declined
        else:
            kernel = Convolution(self.cpu, anchor.batch, c, data, epilogue)
        return Fused(kernel, operands, _weights(group))

    def sliding(
        self,
        group: Group,
        *,
        before: Group | None = None,
        after: Group | None = None,
        plain: bool = False,
    ) -> Fused:
        anchor, operands = group.anchor, Operands(self.groups.shuffles)
        assert isinstance(anchor, Windowed)
        for earlier, later in ((before, group), (group, after)):
            if earlier and later and earlier.node.tensor.shape != later.node.inputs[0].tensor.shape:
                raise Declined
        first = last = None
        if before:
            source = self._input(operands, before)
            first = Neighbour(self._contraction(before, source, by_rows=True), source)
            data = self._between(operands, before, group)
        else:
            data = self._input(operands, group, plain=plain, through_moves=False)
        if (first.formula if first else data).cost > _CHEAP:
            raise Declined
        if data.dtype != "float32":
            weights = np.abs(group.node.inputs[1].value.astype("int64"))
            if max(map(abs, data.bounds())) * int(weights.sum(axis=(2, 3)).max()) >= _EXACT_FLOAT:
                raise Declined
        if after:
            epilogue = self._between(operands, group, after)
            result = operands.formula(after.exit, after.epilogue, anchor=after.node)
            last = Neighbour(self._contraction(after, epilogue, by_rows=True), result)
        else:
            epilogue = operands.formula(group.exit, group.epilogue, anchor=group.node)
        batch, chunks = group.node.tensor.shape[:2]
        kernel = Sliding(
            self.cpu,
            anchor.operation,
            batch,
            chunks,
            anchor.window,
            data,
            epilogue,
            anchor.counted,
            first,
            last,
        )
        return Fused(kernel, operands, _weights(before, group, after))
