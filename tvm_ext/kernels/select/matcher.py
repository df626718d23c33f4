"""What a kernel's file needs to find its operators in a graph."""

import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tvm_ext.ir.graph import Node, TensorType
from tvm_ext.ir.index_map import Broadcasting, View, moved
from tvm_ext.ir.passes import is_disabled
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.isa.product import Product
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.panel import narrowest
from tvm_ext.kernels.select.anchors import Contracting, Group, Weights, factor_moves
from tvm_ext.kernels.select.formulas import Declined, Operands, stored_value
from tvm_ext.kernels.select.groups import Groups, widening

NARROWING = "NarrowWeights"  # in `disabled_pass`, this keeps the weights of float layers float32
_CHEAP_STEPS = 3


@dataclass(frozen=True)
class Fused:
    """One kernel, and what it takes from the graph."""

    kernel: Kernel
    operands: Operands
    weights: tuple[tuple[Node, Weights], ...] = ()  # each with the constant that it comes from

    @property
    def operand_types(self) -> tuple[TensorType, ...]:
        return tuple(
            node.tensor if stored_value(node) is None else TensorType(node.tensor.shape, "int32")
            for node in self.operands.nodes
        )


def sources_of(node: Node, found: Fused | str) -> Sequence[Node]:
    """What a node's kernel reads, be it ours or TVM's."""
    return found.operands.nodes if isinstance(found, Fused) else node.inputs


Proposal = Callable[[], Fused]  # may raise Declined("its inputs or weights do not fit int16")


class Matcher(abc.ABC):
    """Finds one kind of kernel in one graph."""

    def __init__(self, groups: Groups) -> None:
        self.groups, self.cpu = groups, groups.cpu

    @abc.abstractmethod
    def proposals(self, node: Node) -> Iterator[Proposal]:
        """The ways to compute a node, the most fused first; none for another kind of operator."""


class Draft:
    """The formulas of one kernel that is built around anchors."""

    def __init__(self, groups: Groups) -> None:
        self.groups, self.operands = groups, Operands(groups.stored, groups.cpu)
        self._inputs: dict[Node, Formula] = {}  # by anchor

    def input(self, group: Group, *, plain: bool = False) -> Formula:
        """A `plain` input is read from memory, and at most widened."""
        members = widening(group.node) if plain else self.groups.prologue(group)
        self.operands.computed[group.node] = None
        moves, through = (group.moves, not plain) if isinstance(group, Contracting) else ((), False)
        data = self.operands.formula(
            group.node.inputs[0], members, moves=moves, through_moves=through
        )
        self._inputs[group.node] = data
        return data

    def cheap_input(self, group: Group, *, plain: bool, each: str = "tap") -> Formula:
        """For a kernel that evaluates its input again for `each` of something."""
        if (data := self.input(group, plain=plain)).cost > _CHEAP_STEPS:
            raise Declined(f"its input takes too long to compute for each {each}")
        return data

    def factor(self, group: Group, position: int, members: list[Node], depth_last: bool) -> Formula:
        """A factor of a matrix product, as (batch, side, depth) or (batch, depth, side)."""
        assert isinstance(group, Contracting) and group.matrices
        moves = factor_moves(group.node, group.matrices, position, depth_last=depth_last)
        return self.operands.formula(group.node.inputs[position], members, moves=moves)

    def computed_weights(self, group: Group) -> Formula:
        """A convolution's, as they lie in memory."""
        return self.operands.formula(group.node.inputs[1], through_moves=False)

    def epilogue(self, group: Group) -> Formula:
        return self._after(group, group.exit, group.epilogue)

    def between(self, first: Group, second: Group) -> Formula:
        """The second group's input, from the sums of the first."""
        self.operands.computed[second.node] = None
        members = [*first.epilogue, *widening(second.node)]
        self._inputs[second.node] = self._after(first, second.node.inputs[0], members)
        return self._inputs[second.node]

    def _after(self, group: Group, root: Node, members: Sequence[Node]) -> Formula:
        reach = partial(self._reach, group.node)
        return self.operands.formula(root, members, anchor=group.node, reach=reach)

    def _reach(self, anchor: Node, view: View) -> np.ndarray | None:
        """How large an integer convolution's sums can be, for a constant of its channels."""
        shape, data = anchor.tensor.shape, self._inputs.get(anchor)
        if data is None or len(shape) != 5 or len(anchor.inputs) != 2:
            return None
        channels = (1, shape[1], 1, 1, shape[4])
        if view != moved(shape[1] * shape[4], [Broadcasting(channels, shape)]):
            return None
        sizes = np.abs(anchor.inputs[1].value.astype("int32")).sum(axis=(1, 2, 3, 4), dtype="int64")
        return sizes.reshape(-1) * max(map(abs, data.bounds()))

    def contraction(self, group: Contracting, data: Formula) -> Contraction:
        """The group's contraction, with the fastest product that is exact for this input."""
        c = group.contraction
        if data.dtype != "float32":
            c = c.using(self._integer_product(group, data))
        if group.weights is None:
            return c
        weights, cpu = group.weights(), self.groups.cpu
        folding = cpu.folding_product() if data.dtype == "float32" else None
        if folding and c.may_fold(group.units, data) and not weights[group.units :].any():
            c = replace(c, product=folding)
        halves = cpu.widens_float16 or cpu.portable  # one copy serves all its CPUs
        if c.product.weight == "float32" and (is_disabled(NARROWING) or _is_untrained(weights)):
            return c.holding(weights, "float32")
        return c.holding(weights, narrowest(weights, c.product.weight, halves=halves))

    def _integer_product(self, group: Contracting, data: Formula) -> Product:
        (low, high), values = data.bounds(), group.node.inputs[1].value
        inputs = min(low, 0), max(high, 0)  # padding is zero
        weights = int(values.min()), int(values.max())
        if not all(-(2**15) <= bound < 2**15 for bound in (*inputs, *weights)):
            raise Declined("its inputs or weights do not fit int16")
        return self.groups.cpu.integer_product(inputs, weights)

    def finish(self, kernel: Kernel, *groups: Group | None) -> Fused:
        """The kernel gets the weights of these groups, in this order."""
        weights = tuple((g.node.inputs[1], g.weights) for g in groups if g and g.weights)
        return Fused(kernel, self.operands, weights)


def _is_untrained(weights: np.ndarray) -> bool:
    """Zeros, ones or an identity. `load_params` may bring trained weights for the same kernel."""
    parts = weights.flat[:256], weights
    return all(((part == 0) | (part == 1)).all() for part in parts)
