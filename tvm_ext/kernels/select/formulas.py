"""Turning a group of elementwise operators, moves and reductions into one formula."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from tvm_ext.ir.graph import Kind, Node
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.steps import ANCHOR, LITERAL, LOAD, Step
from tvm_ext.kernels.emit.view import Broadcasting, View, moved
from tvm_ext.kernels.select import operators
from tvm_ext.kernels.select.moves import Moves, read_moves
from tvm_ext.kernels.select.operators import Reduction

MOST_MEMBERS = 64  # of one formula; also bounds the recursion below


class Declined(Exception):
    """The group cannot be one kernel as proposed."""


@dataclass
class Operands:
    """What the formulas of one kernel read, and the nodes that they compute."""

    stored: Collection[Node] = ()  # moves that another kernel makes, so none looks through them
    nodes: list[Node] = field(default_factory=list)
    formulas: list[Formula] = field(default_factory=list)
    computed: dict[Node, None] = field(default_factory=dict)

    def formula(
        self,
        root: Node,
        members: Collection[Node] = (),
        *,
        moves: Moves = (),
        anchor: Node | None = None,
        reduction: Reduction | None = None,
        through_moves: bool = True,
    ) -> Formula:
        """`root` after `moves`. Members are computed in the formula; all else is loaded."""
        writer = _Writer(self, members, anchor, reduction, through_moves)
        formula = writer.finish(writer.term(root, moves, 0))
        self.formulas.append(formula)
        return formula


def stored_value(node: Node) -> np.ndarray | None:
    """A constant as int32: a mask, or a 64-bit one that fits, so LLVM knows that it is narrow."""
    if node.kind is not Kind.CONSTANT or node.tensor.dtype not in ("int64", "bool"):
        return None
    narrow = node.value.astype("int32")
    return narrow if np.array_equal(narrow, node.value) else None


@dataclass
class _Writer:
    operands: Operands
    members: Collection[Node]
    anchor: Node | None
    reduction: Reduction | None
    through_moves: bool
    steps: list[Step] = field(default_factory=list)
    numbers: dict[Step, int] = field(default_factory=dict)
    terms: dict[tuple[Node, View], int] = field(default_factory=dict)

    def __call__(self, op: str, *arguments: int, dtype: str = "", detail: object = None) -> int:
        if op == "multiply":  # x * sigmoid(y) needs one division and no multiplication
            for x, gate in (arguments, arguments[::-1]):
                if self.steps[gate].op == "sigmoid":
                    denominator = self("sigmoid_denominator", *self.steps[gate].arguments)
                    return self("divide", x, denominator)
        step = Step(op, dtype or self.steps[arguments[-1]].dtype, arguments, detail)
        if step not in self.numbers:
            self.numbers[step] = len(self.steps)
            self.steps.append(step)
        return self.numbers[step]

    def number(self, value: float, like: int) -> int:
        dtype = self.steps[like].dtype
        with np.errstate(over="ignore"):
            return self(LITERAL, dtype=dtype, detail=np.array(value).astype(dtype).tobytes())

    def finish(self, result: int) -> Formula:
        live = {result}
        for number in range(result, -1, -1):
            live.update(self.steps[number].arguments if number in live else ())
        renumbered = {old: new for new, old in enumerate(sorted(live))}
        kept = [self.steps[old] for old in renumbered]
        return Formula(
            tuple(replace(s, arguments=tuple(renumbered[a] for a in s.arguments)) for s in kept)
        )

    def term(self, node: Node, moves: Moves, depth: int) -> int:
        view = moved(node.tensor.elements, moves)
        if view is None:
            raise Declined
        if (node, view) not in self.terms:
            term = self._compute(node, moves, view, depth + 1) if depth < 2 * MOST_MEMBERS else None
            if term is not None:
                self.operands.computed[node] = None
            self.terms[node, view] = self._load(node, view) if term is None else term
        return self.terms[node, view]

    def _load(self, node: Node, view: View) -> int:
        dtype, narrowed = node.tensor.dtype, stored_value(node) is not None
        if not (dtype in operators.DTYPES or narrowed) or node is self.anchor:
            raise Declined
        if node.kind is Kind.CONSTANT and node.tensor.elements == 1 and dtype != "bool":
            return self(LITERAL, dtype=dtype, detail=node.value.tobytes())
        if node not in self.operands.nodes:
            self.operands.nodes.append(node)
        detail = (self.operands.nodes.index(node), view)
        if not narrowed:
            return self(LOAD, dtype=dtype, detail=detail)
        return self("cast", self(LOAD, dtype="int32", detail=detail), dtype=dtype)

    def _compute(self, node: Node, moves: Moves, view: View, depth: int) -> int | None:
        """The node's term from its inputs' terms; None if it has to be loaded."""
        whole = view == View.whole(node.tensor.elements)
        if node is self.anchor:
            return self(ANCHOR, dtype=node.tensor.dtype) if whole else None
        if node in self.operands.stored:
            return None
        if movement := read_moves(node):
            source, own = movement
            possible = moved(source.tensor.elements, own + moves) is not None
            wanted = self.through_moves or not own or node in self.members
            return self.term(source, own + moves, depth) if possible and wanted else None
        if node not in self.members and node.op not in operators.COMPARISONS:
            return None
        kept = self.reduction and moved(self._kept_elements, [self.reduction.spreading])
        if reduction := operators.read_reduction(node):
            fits = whole if node.op in operators.NORMALIZATIONS else view == kept
            if reduction != self.reduction or not fits:
                return None
            inputs = self._inputs(node, reduction.shape, (), depth)
            return (
                None
                if inputs is None
                else operators.spell_reduction(self, node, reduction.count, inputs)
            )
        repeated = any(stride == 0 for _, stride in view.digits) and view != kept
        if repeated and node.tensor.dtype != "bool":
            return None
        inputs = self._inputs(node, node.tensor.shape, moves, depth)
        return None if inputs is None else operators.spell(self, node, inputs)

    @property
    def _kept_elements(self) -> int:
        assert self.reduction
        return int(np.prod(self.reduction.spreading.shape))

    def _inputs(
        self, node: Node, shape: tuple[int, ...], moves: Moves, depth: int
    ) -> list[int] | None:
        paths = [
            (source, (Broadcasting(operators.input_shape(node, position), shape), *moves))
            for position, source in enumerate(node.inputs)
        ]
        if any(moved(source.tensor.elements, path) is None for source, path in paths):
            return None
        return [self.term(source, path, depth) for source, path in paths]
