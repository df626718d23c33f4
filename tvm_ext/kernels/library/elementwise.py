"""Elementwise formulas over any views, with reductions inside: softmax, norms, means, sums."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tvm_ext.ir.aliases import view_offsets
from tvm_ext.ir.graph import Node
from tvm_ext.ir.index_map import Shape, View, moved
from tvm_ext.ir.operators import data_of, read_moves
from tvm_ext.ir.operators.steps import PEAK, REDUCE
from tvm_ext.ir.sizes import is_free, most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import LINE_BYTES, Code
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, ceil_div
from tvm_ext.kernels.emit.places import Place, common_shape, locate
from tvm_ext.kernels.emit.steps import Step
from tvm_ext.kernels.emit.sums import across_lanes
from tvm_ext.kernels.emit.vectors import Value, literal, resized, vector_type
from tvm_ext.kernels.kernel import ENOUGH_TASKS, Kernel, Schedule
from tvm_ext.kernels.loops.traffic import L1_BYTES
from tvm_ext.kernels.select.formulas import Declined, Operands
from tvm_ext.kernels.select.fusible import DTYPES, NO_STRIDES, fusible_reduction, is_elementwise
from tvm_ext.kernels.select.matcher import Fused, Matcher, Proposal

_Position = dict[int, Index]  # by axis
_ONLY_COPIES = "it leaves its elements in order"  # so the memory stage can make it a view
_CHAINS = 4  # independent partial results, which hide the latency of combining
_SPAN = 1024  # elements of a long innermost axis in one task
_STRIP = 128  # the same, where an input is transposed


@dataclass(frozen=True)
class Elementwise(Kernel):
    elements: int
    formula: Formula
    kept: View | None = None  # the reductions' results, broadcast over all the elements
    collapses: bool = False  # whether the result has the reductions' shape

    @property
    def kind(self) -> str:
        return "elementwise" if self.kept is None else "reduce"

    @property
    def cycles(self) -> float:
        return most(self.elements) / self.cpu.lanes * (2 + self.formula.cost / 2)

    @cached_property
    def _shape(self) -> Shape:
        views = [view for _, view in self.formula.loads]
        return common_shape([self.kept, *views] if self.kept else views, self.elements)

    @cached_property
    def _reduced(self) -> list[int]:
        axes = range(len(self._shape))
        return [a for a in axes if self.kept and self.kept.stride(self._shape, a) == 0]

    @cached_property
    def _crossing(self) -> int | None:
        """The axis that fills a cache line of a transposed input, if a row's lines overflow L1."""
        shape, last = self._shape, len(self._shape) - 1
        if self._reduced or is_free(*shape) or shape[last] * LINE_BYTES <= L1_BYTES:
            return None
        strided = (v for _, v in self.formula.loads if (v.stride(shape, last) or 0) > 1)
        return next(
            (a for view in strided for a in range(last) if view.stride(shape, a) == 1), None
        )

    def overwritable(self, schedule: Schedule) -> Formula | None:
        return None if self.collapses else self.formula

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, shape, last = arguments.code, self._shape, len(self._shape) - 1
        if self._crossing is not None:
            self._emit_in_strips(arguments, self._crossing)
            return
        outer = [axis for axis in range(last) if axis not in self._reduced]
        cut = 0
        fewest = [1 if is_free(shape[axis]) else shape[axis] for axis in outer]
        while cut < len(outer) and math.prod(fewest[:cut]) < ENOUGH_TASKS:
            cut += 1
        vertical = last not in self._reduced
        span = None
        if vertical and not outer[cut:]:
            span = self.cpu.lanes if self._reduced else _SPAN
        extents = [
            *(shape[axis] for axis in outer[:cut]),
            ceil_div(shape[last], span) if span else 1,
        ]
        for *task, number in code.tasks(*extents):
            for rest in _nest(code, [shape[axis] for axis in outer[cut:]]):
                at = dict(zip(outer, [*task, *rest], strict=True))
                if not vertical:
                    self._group(arguments, at, 1)
                    continue
                for start, count in (
                    code.piece(number, shape[last], span) if span else [(0, shape[last])]
                ):
                    for offset, lanes in self._vectors(code, count):
                        self._group(arguments, {**at, last: start + offset}, lanes)

    def _emit_in_strips(self, arguments: Arguments, crossing: int) -> None:
        """Each line of the input is used up while it is in the cache."""
        code, shape, last = arguments.code, self._shape, len(self._shape) - 1
        outer = [axis for axis in range(last) if axis != crossing]
        for *task, number in code.tasks(*(shape[a] for a in outer), ceil_div(shape[last], _STRIP)):
            for start, count in code.piece(number, shape[last], _STRIP):
                for index in code.loop(shape[crossing]):
                    at = {**dict(zip(outer, task, strict=True)), crossing: index}
                    for offset, lanes in self._vectors(code, count):
                        self._group(arguments, {**at, last: start + offset}, lanes)

    def _vectors(self, code: Code, count: int) -> Iterator[tuple[Index, int]]:
        """(start, lanes) along the innermost axis. Bytes come a whole register at a time."""
        lanes, together = self.cpu.lanes, self.cpu.byte_pixels
        if together > 1 and self.formula.has_bytes and not self._reduced and not is_free(count):
            lanes *= together
        return code.pieces(count, lanes)

    def _group(self, arguments: Arguments, at: _Position, lanes: int) -> None:
        """All the elements that share their reductions; `lanes` such groups side by side."""
        code, formula = arguments.code, self.formula
        reduced: dict[int, Value] = {}
        for number, step in enumerate(formula.steps):
            if step.op == REDUCE:
                reduced[number] = self._reduce(arguments, step, reduced, at, lanes)
        if self.collapses and self.kept:
            place = Place(self._shape, tuple(at.get(a, 0) for a in range(len(self._shape))), lanes)
            value = arguments.value(formula, place, reduced=reduced)
            code.store(arguments.result, locate(self.kept, place.shape, place.position), value)
            return
        for _, place in self._sweep(code, at, lanes, chains=1):
            value = arguments.value(formula, place, reduced=reduced)
            code.store(arguments.result, place.flat, value)

    def _sweep(
        self, code: Code, at: _Position, lanes: int, chains: int
    ) -> Iterator[tuple[Index, Place]]:
        """(chain, place) over the reduced axes."""
        shape, axes = self._shape, range(len(self._shape))
        if not self._reduced:
            yield 0, Place(shape, tuple(at[axis] for axis in axes), lanes)
            return
        *outer, inner = self._reduced
        unit = self.cpu.lanes if inner == len(shape) - 1 else 1
        whole, rest = divmod(shape[inner], unit)
        for indices in _nest(code, [shape[axis] for axis in outer]):
            known = {**at, **dict(zip(outer, indices, strict=True))}

            def place(index: Index, width: int) -> Place:
                return Place(shape, tuple(known.get(axis, index) for axis in axes), width)

            for start, count in code.pieces(whole, chains):
                for chain in code.loop(count, unroll=True):
                    yield chain, place((start + chain) * unit, max(unit, lanes))
            if is_free(rest):
                yield from ((0, place(index, 1)) for index in code.loop(shape[inner], whole * unit))
            elif rest:
                yield 0, place(whole * unit, rest)

    def _reduce(
        self, arguments: Arguments, step: Step, reduced: dict[int, Value], at: _Position, lanes: int
    ) -> Value:
        code = arguments.code
        horizontal = len(self._shape) - 1 in self._reduced
        width = self.cpu.lanes if horizontal else lanes
        combine = partial(arguments.combine, step.detail)
        neutral = _neutral(step.detail, step.dtype)
        chains = code.registers(vector_type(step.dtype, width), _CHAINS)
        for chain in range(_CHAINS):
            code.store(chains, chain, literal(neutral, step.dtype, width))
        for chain, place in self._sweep(code, at, lanes, _CHAINS):
            value = arguments.value(self.formula, place, reduced=reduced, result=step.arguments[0])
            code.store(chains, chain, combine(chains.load(chain), resized(value, width, neutral)))
        total = chains.load(0)
        for chain in range(1, _CHAINS):
            total = combine(total, chains.load(chain))
        return across_lanes(code, total, combine) if horizontal else code.hold(total)


def _neutral(operation: str, dtype: str) -> float:
    low, high = (
        (-np.inf, np.inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return {"add": 0, "maximum": low, PEAK: low, "minimum": high}[operation]


def _nest(code: Code, extents: Sequence[int]) -> Iterator[tuple[Index, ...]]:
    if not extents:
        yield ()
        return
    for index in code.loop(extents[0]):
        for rest in _nest(code, extents[1:]):
            yield (index, *rest)


class ElementwiseMatcher(Matcher):
    """The last resort, which also takes an epilogue that no kernel could keep with its anchor."""

    def proposals(self, node: Node) -> Iterator[Proposal]:
        if group := self.groups.by_exit.get(node):
            self.groups.dissolve(group)
        if read_moves(node) is not None or _computes(node):
            yield partial(self._fuse, node)

    def _fuse(self, root: Node) -> Fused:
        if (own := read_moves(root)) is not None:
            view = moved(data_of(root).tensor.elements, own)
            if view is None:
                raise Declined(NO_STRIDES)
            if _is_view(root, view):
                raise Declined(_ONLY_COPIES)
        if root.tensor.dtype not in DTYPES:
            raise Declined(f"{root.tensor.dtype} has no kernel of ours")
        members, elements = [root, *self.groups.feeders(root, _computes)], root.tensor.elements
        for reduction in dict.fromkeys(filter(None, map(fusible_reduction, members))):
            whole = math.prod(reduction.shape)
            if elements not in (whole, whole // reduction.count):
                continue
            operands, collapses = Operands(self.groups.stored, self.cpu), elements != whole
            moves = (reduction.spreading,) if collapses else ()
            formula = operands.formula(root, members, moves=moves, reduction=reduction)
            if root not in operands.nodes and any(step.op == REDUCE for step in formula.steps):
                kept = moved(whole // reduction.count, [reduction.spreading])
                return Fused(Elementwise(self.cpu, whole, formula, kept, collapses), operands)
        operands = Operands(self.groups.stored, self.cpu)
        formula = operands.formula(root, members)
        view = formula.plain_load[1] if formula.plain_load else None
        if root in operands.nodes:
            raise Declined(NO_STRIDES)
        if view and _is_view(root, view) and len(members) == 1:
            raise Declined(_ONLY_COPIES)
        return Fused(Elementwise(self.cpu, elements, formula), operands)


def _is_view(root: Node, view: View) -> bool:
    """With a free end, only a whole tensor can be one."""
    return view.is_contiguous and (not root.is_free or bool(root.op and view_offsets(root)))


def _computes(node: Node) -> bool:
    return is_elementwise(node) or fusible_reduction(node) is not None
