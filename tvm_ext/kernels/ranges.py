"""Finding a tensor's range in the kernel that makes it, as dynamic quantization needs.

Each task appends the least and the greatest of what it has stored to the result. Those are values
of the tensor, so a kernel that wants only its minimum or maximum reads them in its place.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tvm_ext.ir.graph import Node, TensorType
from tvm_ext.ir.index_map import View
from tvm_ext.ir.operators.steps import REDUCE
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr
from tvm_ext.kernels.emit.steps import LOAD
from tvm_ext.kernels.emit.sums import across_lanes
from tvm_ext.kernels.emit.vectors import lanes_of, literal, parts, resized
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.kernels.library.attention import Attention
from tvm_ext.kernels.library.elementwise import Elementwise
from tvm_ext.kernels.library.sliding import Sliding
from tvm_ext.kernels.loops.contraction import ContractionKernel
from tvm_ext.kernels.select.matcher import Fused

_NEUTRAL = {"minimum": np.inf, "maximum": -np.inf}
_STORING_FINAL_VALUES = (Attention, ContractionKernel, Elementwise, Sliding)
_WORTH_A_PASS = 4096  # elements


def range_readers(assigned: Mapping[Node, Fused | str]) -> dict[Node, Node]:
    """Each node whose kernel needs only the range of another kernel's result, with that result."""
    found = {}
    for node, fused in assigned.items():
        source = _ranged_operand(fused) if isinstance(fused, Fused) else None
        maker = assigned[source] if source else None
        if source and isinstance(maker, Fused) and isinstance(maker.kernel, _STORING_FINAL_VALUES):
            found[node] = source
    return found


def _ranged_operand(fused: Fused) -> Node | None:
    kernel = fused.kernel
    if not isinstance(kernel, Elementwise) or not kernel.collapses:
        return None
    count, steps = kernel.elements, kernel.formula.steps
    if not isinstance(count, int) or count < _WORTH_A_PASS or kernel.kept != _repeated(count):
        return None
    loads = [n for n, s in enumerate(steps) if s.op == LOAD and s.detail[1] != _repeated(count)]
    reductions = [step for step in steps if step.op == REDUCE]
    if len(loads) != 1 or reductions != [step for step in steps if loads[0] in step.arguments]:
        return None
    operand, view = steps[loads[0]].detail
    source = fused.operands.nodes[operand]
    is_whole = view == View.whole(count) and source.tensor.elements == count and not source.is_free
    are_extremes = all(step.detail in _NEUTRAL for step in reductions)
    return source if is_whole and are_extremes and source.tensor.dtype == "float32" else None


def _repeated(count: int) -> View:
    return View.of([(count, 0)])


def on_extremes(kernel: Kernel, extended: TensorType) -> Kernel:
    """A range's reader, for an operand that has its extremes appended."""
    assert isinstance(kernel, Elementwise)
    count = extended.elements - kernel.elements
    views = {
        _repeated(kernel.elements): _repeated(count),
        View.whole(kernel.elements): replace(View.whole(count), offset=kernel.elements),
    }
    steps = tuple(
        replace(step, detail=(step.detail[0], views[step.detail[1]])) if step.op == LOAD else step
        for step in kernel.formula.steps
    )
    return replace(kernel, elements=count, formula=Formula(steps), kept=_repeated(count))


class RangeCode(Code):
    """Appends each task's two extremes to the last parameter."""

    def __init__(self, parameters: Sequence[TensorType], cpu: Cpu, *, parallel: bool) -> None:
        super().__init__(parameters, parallel=parallel, **cpu.dialect)
        self._elements, self._lanes = parameters[-1].elements, cpu.lanes
        self._result = self.parameters[-1]
        self._combine = Arguments(cpu, self, (), (), self._result).combine
        self._extremes: dict[str, Array] = {}

    def tasks(self, *extents: int) -> Iterator[list[Index]]:
        start = self._elements
        whole = self.resize_last(TensorType((start + 2 * math.prod(extents),), "float32"))
        for task in super().tasks(*extents):
            for op, neutral in _NEUTRAL.items():
                self._extremes[op] = self.variable(literal(neutral, "float32", self._lanes))
            yield task
            number = sum(digit * math.prod(extents[axis + 1 :]) for axis, digit in enumerate(task))
            for place, (op, extremes) in enumerate(self._extremes.items()):
                value = across_lanes(self, extremes.load(0), partial(self._combine, op))
                self.store(whole, start + 2 * number + place, value)

    def store(self, array: Array, index: Index, value: Index) -> None:
        if array is self._result:
            value = self.hold(value)
            wanted = -(-lanes_of(as_expr(value)) // self._lanes) * self._lanes
            for op, extremes in self._extremes.items():
                for part in parts(resized(value, wanted, _NEUTRAL[op]), self._lanes):
                    super().store(extremes, 0, self._combine(op, part, extremes.load(0)))
        super().store(array, index, value)
