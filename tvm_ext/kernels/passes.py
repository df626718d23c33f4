"""The pass that replaces groups of operators by calls of our kernels."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Node, TensorType, constant
from tvm_ext.ir.index_map import View
from tvm_ext.ir.kernel_call import OP, KernelCall, left_to_tvm
from tvm_ext.ir.late_weights import with_packed_weight
from tvm_ext.ir.mutator import Mutator
from tvm_ext.ir.passes import graph_pass
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.chaining import chained
from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.halves import widening_by_bits
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.kernel import Kernel, Schedule, schedules_of
from tvm_ext.kernels.library import MATCHERS
from tvm_ext.kernels.packings import Packings
from tvm_ext.kernels.ranges import RangeCode, on_extremes, range_readers
from tvm_ext.kernels.select.assignment import assign_kernels
from tvm_ext.kernels.select.formulas import stored_value
from tvm_ext.kernels.select.matcher import Fused, sources_of

Chooser = Callable[[Kernel], Schedule | None]  # None leaves the choice to the cost model
_A_VIEW = "strided_slice: it leaves out the range that a kernel appended to its result"


def SelectKernels(
    cpu: Cpu, choose: Chooser | None = None, packings: Packings | None = None, *, late: bool = False
) -> tvm.transform.Pass:
    """Fuse and schedule what our kernels cover. Sums are reordered, so floats are not bit-exact.

    With `late`, each kernel's TIR is written only when code generation asks for it.
    """

    def select(graph: Graph) -> relay.Expr:
        assigned = assign_kernels(graph, cpu, MATCHERS)
        return _Selection(assigned, choose, packings or Packings(), late).mutate(graph.result)

    return graph_pass("SelectKernels", select)


def lower(
    kernel: Kernel,
    schedule: Schedule,
    operands: Sequence[TensorType],
    packed: Sequence[np.ndarray | TensorType],
    result: TensorType,
    *,
    with_range: bool = False,
) -> tvm.tir.PrimFunc:
    """The kernel as a function of its operands, its packed weights and its result.

    `with_range` makes the result flat, and appends the extremes that `ranges.py` describes.
    """
    types = [*operands, *_types(packed), result]
    cpu, count, parallel = kernel.cpu, len(operands), kernel.is_parallel
    if with_range:
        code: Code = RangeCode(types, cpu, parallel=parallel)
    else:
        code = Code(types, parallel=parallel, **cpu.dialect)
    *inputs, output = code.parameters
    kernel.emit(Arguments(cpu, code, inputs[:count], inputs[count:], output), schedule)
    function = code.function(_name(kernel, schedule, types, with_range))
    return widening_by_bits(function) if cpu.portable and not cpu.widens_float16 else function


def _types(arrays: Sequence[np.ndarray | TensorType]) -> list[TensorType]:
    return [TensorType(array.shape, str(array.dtype)) for array in arrays]


def _name(kernel: Kernel, schedule: Schedule, types: list[TensorType], with_range: bool) -> str:
    digest = hashlib.sha256(repr((kernel, schedule, types)).encode()).hexdigest()
    return f"{kernel.kind}{'_range' * with_range}_{digest[:10]}"


class _Selection(Mutator[relay.Expr]):
    def __init__(
        self, assigned: Mapping[Node, Fused | str], choose: Chooser | None, packings: Packings,
        late: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        self.choose, self.packings, self.late = choose, packings, late
        self.functions: dict[tuple, tuple[str, tvm.tir.PrimFunc | tvm.runtime.PackedFunc]] = {}
        self.readers = range_readers(assigned)
        self.ranged = set(self.readers.values())
        self.extended: dict[Node, tuple[relay.Expr, TensorType]] = {}  # results with their range
        schedules = {n: self._schedule(f) for n, f in assigned.items() if isinstance(f, Fused)}
        self.schedules, self.assigned = schedules, chained(assigned, schedules, self.ranged)

    def sources(self, node: Node) -> Sequence[Node]:
        return sources_of(node, self.assigned[node])

    def rebuild(self, node: Node, inputs: list[relay.Expr]) -> relay.Expr:
        fused = self.assigned[node]
        if isinstance(fused, str):
            kept = with_packed_weight(node, inputs)
            if node.op is None or node.op == OP:
                return kept
            return left_to_tvm(kept, fused if fused.startswith(node.op) else f"{node.op}: {fused}")
        pairs = zip(inputs, map(stored_value, fused.operands.nodes), strict=True)
        operands = [expr if narrow is None else constant(narrow) for expr, narrow in pairs]
        return self._call(node, fused, operands)

    def _schedule(self, fused: Fused) -> Schedule:
        options = schedules_of(fused.kernel)
        is_tunable = self.choose and not any(node.is_free for node in fused.operands.computed)
        best = (self.choose(fused.kernel) if self.choose and is_tunable else None) or options[0]
        return self.packings.choose(fused, [best, *options])

    def _call(self, node: Node, fused: Fused, operands: list[relay.Expr]) -> relay.Expr:
        kernel, schedule, types = fused.kernel, self.schedules[node], fused.operand_types
        if source := self.readers.get(node):
            position = fused.operands.nodes.index(source)
            operands[position], extended = self.extended[source]
            kernel = on_extremes(kernel, extended)
            types = (*types[:position], extended, *types[position + 1 :])
        packed = kernel.pack([weights() for _, weights in fused.weights], schedule)
        with_range = node in self.ranged
        key = (kernel, schedule, types, node.tensor, with_range)
        if key not in self.functions:
            weights = _types(packed)
            write = partial(lower, kernel, schedule, types, weights, node.tensor)
            self.functions[key] = (
                _name(kernel, schedule, [*types, *weights, node.tensor], with_range),
                tvm.runtime.convert(write)
                if self.late and not with_range
                else write(with_range=with_range),
            )
        (name, function), span = self.functions[key], node.expr.span
        layers = tuple(dict.fromkeys(filter(None, (n.layer for n in fused.operands.computed))))
        arguments = [*operands, *map(constant, packed)]
        if not with_range:
            overwritable = _overwritable(fused, schedule, node.tensor)
            return KernelCall(name, function, node.tensor, overwritable, layers).on(arguments, span)
        extended = TensorType((int(function.buffer_map[function.params[-1]].shape[0]),), "float32")
        call = KernelCall(name, function, extended, (), layers).on(arguments, span)
        self.extended[node] = call, extended
        values = relay.strided_slice(call, [0], [node.tensor.elements])
        return left_to_tvm(relay.reshape(left_to_tvm(values, _A_VIEW), node.shape), _A_VIEW)


def _overwritable(fused: Fused, schedule: Schedule, result: TensorType) -> tuple[int, ...]:
    """The operands of which each element is read only for the result's element at its address."""
    last = fused.kernel.overwritable(schedule)
    if last is None:
        return ()
    others = list(fused.operands.formulas)
    others.remove(last)
    whole = View.whole(result.elements)
    elsewhere = {number for formula in others for number, _ in formula.loads}
    elsewhere |= {number for number, view in last.loads if view != whole}
    return tuple(
        number
        for number, node in enumerate(fused.operands.nodes)
        if number not in elsewhere
        and (node.tensor.elements, node.tensor.dtype) == (result.elements, result.dtype)
    )
