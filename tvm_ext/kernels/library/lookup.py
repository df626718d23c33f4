"""Rows of an embedding that is also a dense layer's weight, read from that layer's panels.

A language model's largest weight is thus stored once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.sizes import most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import INDEX, greatest, least, quotient
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.kernel import Kernel, Schedule, schedules_of
from tvm_ext.kernels.library.matmul import Matmul, MatmulMatcher
from tvm_ext.kernels.select.anchors import Contracting
from tvm_ext.kernels.select.formulas import Declined, Operands
from tvm_ext.kernels.select.matcher import Fused, Matcher, Proposal


@dataclass(frozen=True)
class Lookup(Kernel):
    count: int
    index: Formula  # is clamped to the table
    dense: Matmul

    @property
    def kind(self) -> str:
        return "lookup"

    @property
    def cycles(self) -> float:
        return 8 * most(self.count) * self.dense.contraction.channels

    def schedules(self) -> list[Schedule]:
        """Only the packing that suits the dense layer."""
        return [Schedule(vectors=best.vectors) for best in schedules_of(self.dense)[:1]]

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        return self.dense.pack(weights, schedule)

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, c = arguments.code, self.dense.contraction
        width = schedule.vectors * c.lanes
        for (number,) in code.tasks(self.count):
            index = arguments.value(self.index, Place((self.count,), (number,), 1), dtype=INDEX)
            unit = code.hold(greatest(least(index, self.dense.columns - 1), 0))
            first = code.hold(quotient(unit, width) * width)
            stride = code.hold(least(width, c.vectors * c.lanes - first))  # the last is narrower
            for channel in code.loop(c.channels):
                weight = arguments.packed[0].load(first * c.depth + channel * stride + unit - first)
                code.store(arguments.result, number * c.channels + channel, weight)


class LookupMatcher(Matcher):
    def proposals(self, node: Node) -> Iterator[Proposal]:
        if node.op != "take" or node.inputs[0].kind is not Kind.CONSTANT or not node.is_static:
            return
        table, how = node.inputs[0], [node.attrs[key] for key in ("axis", "batch_dims", "mode")]
        if how != [0, 0, "clip"] or table.tensor.dtype != "float32" or len(table.shape) != 2:
            return
        for group in list(self.groups.by_exit.values()) if len(table.users) > 1 else ():
            is_dense = isinstance(group, Contracting) and group.node.op == "nn.dense"
            if is_dense and group.weights and group.node.inputs[1] is table:
                for proposal in MatmulMatcher(self.groups).proposals(group.exit):
                    yield partial(self._fuse, node, proposal)

    def _fuse(self, node: Node, proposal: Proposal) -> Fused:
        dense, indices = proposal(), node.inputs[1]
        if type(dense.kernel) is not Matmul or not indices.tensor.elements:
            raise Declined("take has no kernel of ours")
        operands = Operands(self.groups.stored, computed={node: None})
        index = operands.formula(indices, self.groups.feeders(node))
        kernel = Lookup(self.cpu, indices.tensor.elements, index, dense.kernel)
        return Fused(kernel, operands, dense.weights)
