"""Rows of an embedding, read from packed weights: a dense layer's panels, or blocks of a few bits.

A language model's largest weight is thus stored once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.index_map import Shape
from tvm_ext.ir.quantized_arrays import read_block_weight
from tvm_ext.ir.sizes import most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import INDEX, Index, greatest, least
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.vectors import Value
from tvm_ext.kernels.kernel import Kernel, Schedule, schedules_of
from tvm_ext.kernels.library.blocked import Blocked, BlockedMatcher, read_blocks
from tvm_ext.kernels.library.matmul import Matmul, MatmulMatcher
from tvm_ext.kernels.loops.blocks import Blocks
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.panel import panel_of, widen
from tvm_ext.kernels.select.anchors import Weights
from tvm_ext.kernels.select.formulas import Declined, Operands
from tvm_ext.kernels.select.matcher import Fused, Matcher, Proposal


@dataclass(frozen=True)
class Lookup(Kernel):
    count: int
    index: Formula  # is clamped to the table
    table: Contraction | Blocks
    widths: tuple[int, ...]  # the vectors that a panel may have, the best first
    shape: Shape  # of the table

    @property
    def kind(self) -> str:
        return "lookup"

    @property
    def cycles(self) -> float:
        return 8 * most(self.count) * self.shape[1]

    def schedules(self) -> list[Schedule]:
        return [Schedule(vectors=vectors) for vectors in self.widths]

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        if isinstance(self.table, Blocks):
            return self.table.pack(weights, schedule.vectors)
        return self.table.pack(weights[0], schedule.vectors)

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, (rows, columns) = arguments.code, self.shape
        read = self.table.row if isinstance(self.table, Blocks) else self._row
        for (number,) in code.tasks(self.count):
            index = arguments.value(self.index, Place((self.count,), (number,), 1), dtype=INDEX)
            unit = code.hold(greatest(least(index, rows - 1), 0))
            for column, value in read(code, arguments.packed, schedule.vectors, unit):
                code.store(arguments.result, number * columns + column, value)

    def _row(
        self, code: Code, packed: Sequence[Array], vectors: int, unit: Index
    ) -> Iterator[tuple[Index, Value]]:
        c = self.table
        assert isinstance(c, Contraction)
        zeros = c.panel(packed, 0).zeros
        first, stride = panel_of(code, unit, c.vectors * c.lanes, c.lanes, vectors, c.strip)
        for channel in code.loop(c.channels):
            stored = packed[0].load(first * c.depth + channel * stride + unit - first)
            weight = widen(stored, "float32")
            yield channel, weight - zeros.load(unit) if zeros else weight


class LookupMatcher(Matcher):
    def proposals(self, node: Node) -> Iterator[Proposal]:
        if node.op != "take" or not node.is_static or not node.inputs[1].tensor.elements:
            return
        table, how = node.inputs[0], [node.attrs[key] for key in ("axis", "batch_dims", "mode")]
        if how != [0, 0, "clip"] or table.tensor.dtype != "float32" or len(table.shape) != 2:
            return
        is_blocked = read_block_weight(node) is not None
        if not is_blocked and table.kind is not Kind.CONSTANT:
            return
        matcher = (BlockedMatcher if is_blocked else MatmulMatcher)(self.groups)
        for group in list(self.groups.by_exit.values()) if len(table.users) > 1 else ():
            if group.node.op == "nn.dense" and group.node.inputs[1] is table:
                for proposal in matcher.proposals(group.exit):
                    yield partial(self._tied, node, proposal)
        if is_blocked:
            yield partial(self._fuse, node, (1,), *read_blocks(table, self.cpu))

    def _tied(self, node: Node, proposal: Proposal) -> Fused:
        """In the packing that suits the dense layer."""
        dense = proposal()
        kernel, options = dense.kernel, schedules_of(dense.kernel)
        if not isinstance(kernel, Matmul) or not options:
            raise Declined("take has no kernel of ours")
        table = kernel.blocks if isinstance(kernel, Blocked) else kernel.contraction
        widths = tuple(dict.fromkeys(option.vectors for option in options))
        return self._fuse(node, widths, table, dense.weights)

    def _fuse(
        self, node: Node, widths: tuple[int, ...], table: Contraction | Blocks,
        weights: tuple[tuple[Node, Weights], ...],
    ) -> Fused:  # fmt: skip
        operands, indices = Operands(self.groups.stored, computed={node: None}), node.inputs[1]
        index = operands.formula(indices, self.groups.feeders(node))
        count, shape = indices.tensor.elements, node.inputs[0].shape
        return Fused(Lookup(self.cpu, count, index, table, widths, shape), operands, weights)
