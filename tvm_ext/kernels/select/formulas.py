"""Turning a group of elementwise operators, moves and reductions into one formula."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, Node, constant
from tvm_ext.ir.index_map import Broadcasting, Moves, Shape, View, moved
from tvm_ext.ir.operators import TABLE, Family, data_of, family_of, input_shape, read_moves
from tvm_ext.ir.operators.axes import Reduction
from tvm_ext.ir.operators.table import COMPARISONS
from tvm_ext.ir.sizes import is_free
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.rescaling import FLOOR
from tvm_ext.kernels.emit.steps import ANCHOR, LITERAL, LOAD, SIZE, Step
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.select.fusible import DTYPES, NO_STRIDES, fusible_reduction, widens_bytes
from tvm_ext.kernels.select.rescalings import Reach, in_floats, with_shortcuts

MOST_MEMBERS = 64  # of one formula; also bounds the recursion below


class Declined(Exception):
    """The operators cannot be one kernel as proposed. The message says why, for the report."""


@dataclass
class Operands:
    """What the formulas of one kernel read, and the nodes that they compute."""

    stored: Collection[Node] = ()  # moves that another kernel makes, so none looks through them
    cpu: Cpu | None = None  # whose shortcuts the formulas take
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
        reach: Reach | None = None,
    ) -> Formula:
        """`root` after `moves`. Members are computed in the formula; all else is loaded."""
        writer, known = _Writer(self, members, anchor, reduction, through_moves), len(self.nodes)
        formula = Formula.of(writer.steps, writer.term(root, moves, 0))
        if self.cpu and FLOOR in self.cpu.shortcuts:
            changed = in_floats(formula, self._constant, self._added, reach)
            formula = self._without_unread(changed, known) if changed else formula
        if self.cpu:
            formula = with_shortcuts(formula, self._constant, self.cpu)
        self.formulas.append(formula)
        return formula

    def _added(self, values: np.ndarray) -> int:
        expr = constant(values)
        relay.transform.InferTypeLocal(expr)
        self.nodes.append(Graph(expr).result)
        return len(self.nodes) - 1

    def _without_unread(self, formula: Formula, start: int) -> Formula:
        """Forget those operands from `start` on that the formula does not load."""
        kept = sorted({*range(start), *(number for number, _ in formula.loads)})
        self.nodes[:] = [self.nodes[number] for number in kept]
        steps = (
            replace(s, detail=(kept.index(s.detail[0]), s.detail[1])) if s.op == LOAD else s
            for s in formula.steps
        )
        return replace(formula, steps=tuple(steps))

    def _constant(self, operand: int) -> np.ndarray | None:
        node = self.nodes[operand]
        return node.value if node.kind is Kind.CONSTANT else None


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
        if op == "where" and (real := self._rounded_to_even(*arguments)) is not None:
            return self("round_even", real)
        step = Step(op, dtype or self.steps[arguments[-1]].dtype, arguments, detail)
        if step not in self.numbers:
            self.numbers[step] = len(self.steps)
            self.steps.append(step)
        return self.numbers[step]

    def _rounded_to_even(self, is_tie: int, even: int, away: int) -> int | None:
        """The argument, if these three are the `where` that `round_half_even` spells."""
        if self.steps[away].op != "round" or self.steps[away].dtype != "float32":
            return None
        (x,), half = self.steps[away].arguments, self.number(0.5, away)
        gap, halved = self("abs", self("subtract", away, x)), self("multiply", x, half)
        doubled = self("multiply", self("round", halved), self.number(2, x))
        return x if (is_tie, even) == (self("equal", gap, half, dtype="bool"), doubled) else None

    def number(self, value: float, like: int) -> int:
        dtype = self.steps[like].dtype
        if is_free(value):
            return self(SIZE, dtype=dtype, detail=value)
        with np.errstate(over="ignore"):
            return self(LITERAL, dtype=dtype, detail=np.array(value).astype(dtype).tobytes())

    def term(self, node: Node, moves: Moves, depth: int) -> int:
        view = moved(node.tensor.elements, moves)
        if view is None:
            raise Declined(NO_STRIDES)
        if (node, view) not in self.terms:
            term = self._compute(node, moves, view, depth + 1) if depth < 2 * MOST_MEMBERS else None
            if term is not None:
                self.operands.computed[node] = None
            self.terms[node, view] = self._load(node, view) if term is None else term
        return self.terms[node, view]

    def _load(self, node: Node, view: View) -> int:
        dtype, narrowed = node.tensor.dtype, stored_value(node) is not None
        if not (dtype in DTYPES or narrowed):
            raise Declined(f"it reads {dtype}, which has no kernel of ours")
        if node is self.anchor:
            raise Declined("it reads the sums before it in another order than they are made")
        if node.kind is Kind.CONSTANT and not node.shape and dtype != "bool":  # others are weights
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
        if (own := read_moves(node)) is not None:
            possible = moved(data_of(node).tensor.elements, own + moves) is not None
            wanted = self.through_moves or not own or node in self.members
            return self.term(data_of(node), own + moves, depth) if possible and wanted else None
        if node not in self.members and node.op not in COMPARISONS and not widens_bytes(node):
            return None
        spreading = self.reduction and self.reduction.spreading
        kept = spreading and moved(math.prod(spreading.shape), [spreading])
        if reduction := fusible_reduction(node):
            fits = whole if family_of(node) is Family.NORMALIZATION else view == kept
            if reduction != self.reduction or not fits:
                return None
            return self._spell(node, reduction.shape, (), depth, reduction.count)
        repeated = any(stride == 0 for _, stride in view.digits) and view != kept
        if repeated and node.tensor.dtype != "bool":
            return None
        return self._spell(node, node.tensor.shape, moves, depth)

    def _spell(self, node: Node, shape: Shape, moves: Moves, depth: int, *count: int) -> int | None:
        """The node's steps, on its inputs broadcast to `shape`. A reduction gives its `count`."""
        paths = [
            (source, (Broadcasting(input_shape(node, position), shape), *moves))
            for position, source in enumerate(node.inputs)
        ]
        spelling = TABLE[str(node.op)].steps
        if not spelling or any(moved(n.tensor.elements, path) is None for n, path in paths):
            return None
        return spelling(self, node, *count, *(self.term(n, path, depth) for n, path in paths))
