"""Reading a Relay module into the planner's program, with each distinct kernel lowered once."""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relay, tir
from tvm.relay.backend import te_compiler

from tvm_ext.backends.ethos_u.launch import Launch
from tvm_ext.codegen.bodies import Body, LateBody, with_shapes
from tvm_ext.codegen.fusion import callee, fuse
from tvm_ext.codegen.fusion_limit import is_injective
from tvm_ext.codegen.kept_calls import optimized, without_records
from tvm_ext.codegen.lower_passes import users_passes, with_users_passes
from tvm_ext.codegen.npu_steps import NpuStep, npu_step
from tvm_ext.codegen.origin import Origin
from tvm_ext.ir import kernel_call
from tvm_ext.ir.aliases import is_join, view_offsets
from tvm_ext.ir.composites import operators
from tvm_ext.ir.graph import Graph, Kind, Node, TensorType, Type, address, read_type
from tvm_ext.ir.kept import Kept
from tvm_ext.ir.passes import is_disabled
from tvm_ext.ir.sizes import FreeExtent, is_free, most
from tvm_ext.memory.program import Compute, Join, Operation, Program, View
from tvm_ext.support.errors import Error, explained
from tvm_ext.support.text import UniqueNames

Value = int | tuple["Value", ...]  # a tensor of the program, or a Relay tuple of them
_NAME_LIMIT = 80
_MOST_ELEMENTS = 2**31 - 1  # TVM's kernels index with 32 bits
_FIX_IT = "Give the input a fixed shape, or list several, as in --shape x=1,3,48,320."
_TE_COMPILER = threading.Lock()


@dataclass(frozen=True)
class Lowered:
    """A program, and what its tensors and operations stand for. Operations have unique names."""

    program: Program
    types: list[TensorType]
    input_names: list[str]
    weights: dict[int, tvm.nd.NDArray]
    callees: dict[str, Body | Launch | relay.Function]  # a function is an external region
    origins: dict[str, Origin]


def lower(mod: tvm.IRModule, target: tvm.target.Target, *, plans_npu: bool = False) -> Lowered:
    """With `plans_npu`, an Ethos-U region is no external function, but a step like any other."""
    return _Reader(mod, target, plans_npu).read()


def flatten(value: Value) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    else:
        for member in value:
            yield from flatten(member)


@dataclass(frozen=True)
class _StockKernel:
    function: relay.Function
    body: Body
    arguments: list[int]  # the positions that the body reads; a tuple has fields that it may not
    overwritable: tuple[int, ...]


class _Reader:
    def __init__(self, mod: tvm.IRModule, target: tvm.target.Target, plans_npu: bool) -> None:
        self.mod, self.target, self._plans_npu = mod, target, plans_npu
        self.fused = fuse(mod, target)
        self.types: list[TensorType] = []
        self.operations: list[Operation] = []
        self.weights: dict[int, tvm.nd.NDArray] = {}
        self.callees: dict[str, Body | Launch | relay.Function] = {}
        self.origins: dict[str, Origin] = {}
        self._names = UniqueNames()
        self._weights_by_checksum: dict[tuple, list[tuple[int, np.ndarray]]] = {}
        self._shares_weights = not is_disabled("DeduplicateConstants")
        self._our_kernels: dict[str, tuple[Body, bool]] = {}  # and whether it is as we wrote it
        self._kept: Origin | None = None  # of the kept call that is being read
        self._stock_kernels: dict[tuple[int, bool], list[_StockKernel]] = {}  # by hash, if kept

    def read(self) -> Lowered:
        fused = self.fused
        names = [str(var.name_hint) for var in self.mod["main"].params]
        parameters = [self._new(read_type(var.checked_type)) for var in fused.function.params]
        graph = Graph(fused.function.body)
        results = self._read_graph(graph, fused.function, parameters)
        assert isinstance(results, tuple)
        arguments = iter(results[1:])
        for call, result in zip(fused.finished, parameters[len(names) :], strict=True):
            values = (
                self._weight(n) if n.kind is Kind.CONSTANT else next(arguments) for n in call.inputs
            )
            if (kept := Kept.of(call)) is None:
                self._finished_call(call, tuple(flatten(tuple(values))), tuple(flatten(result)))
            else:
                varying = [next(arguments) for n in call.inputs if n.kind is not Kind.CONSTANT]
                self._kept_call(call, kept, varying, result)
        outputs = tuple(flatten(results[0]))
        program = Program(
            sizes=tuple(tensor.size_bytes for tensor in self.types),
            types=tuple(self.types),
            inputs=tuple(flatten(tuple(parameters[: len(names)]))),
            constants=tuple(self.weights),
            outputs=outputs,
            operations=_in_order_of_need(self.operations, outputs),
        )
        return Lowered(program, self.types, names, self.weights, self.callees, self.origins)

    def _new(self, value_type: Type) -> Value:
        if isinstance(value_type, tuple):
            return tuple(self._new(member) for member in value_type)
        assert value_type is not None
        return self._tensor(value_type)

    def _tensor(self, tensor_type: TensorType) -> int:
        if tensor_type.is_free and most(tensor_type.elements) > _MOST_ELEMENTS:
            raise Error(
                f"at the bounds, a tensor of shape {list(tensor_type.shape)} has over "
                f"{_MOST_ELEMENTS:,} elements. Give lower bounds."
            )
        self.types.append(tensor_type)
        return len(self.types) - 1

    def _name(self, wish: str, origin: Origin) -> str:
        name = self._names.take(wish[:_NAME_LIMIT])
        self.origins[name] = origin
        return name

    def _weight(self, constant: Node) -> int:
        data = constant.expr.data
        tensor_type = TensorType(tuple(data.shape), str(data.dtype))
        raw = constant.value.reshape(-1).view(np.uint8)
        similar = self._weights_by_checksum.setdefault((tensor_type, zlib.crc32(raw.data)), [])
        for tensor, other in similar:
            is_one_array = raw.ctypes.data == other.ctypes.data
            if is_one_array or (self._shares_weights and np.array_equal(raw, other)):
                return tensor
        tensor = self._tensor(tensor_type)
        self.weights[tensor] = data
        similar.append((tensor, raw))
        return tensor

    def _read_graph(self, graph: Graph, function: relay.Function, bound: Sequence[Value]) -> Value:
        variables = dict(zip(map(address, function.params), bound, strict=True))
        values: dict[Node, Value] = {}
        for node in graph.nodes:
            inputs = tuple(values[source] for source in node.inputs)
            if node.kind is Kind.VAR:
                values[node] = variables[address(node.expr)]
            elif node.kind is Kind.CONSTANT:
                values[node] = self._weight(node)
            elif node.kind is Kind.TUPLE:
                values[node] = inputs
            elif node.kind is Kind.ITEM:
                assert isinstance(inputs[0], tuple)
                values[node] = inputs[0][node.index]
            elif node.op is None:
                values[node] = self._fused_call(node, inputs)
            else:
                values[node] = self._view_or_join(node, inputs[0])
        return values[graph.result]

    def _view_or_join(self, call: Node, data: Value) -> Value:
        assert call.op is not None
        result, origin = self._new(call.type), Origin.of([call.layer])
        if (offsets := view_offsets(call)) is None:
            if not is_join(call):
                raise Error(f"TVM has no kernel for {call.op}. Remove it from the module.")
            name = self._name(call.op, origin)
            self.operations.append(Join(name, tuple(flatten(data)), *flatten(result)))
        else:
            (source,) = flatten(data)
            for offset, part in zip(offsets, flatten(result), strict=True):
                self.operations.append(View(self._name(call.op, origin), source, offset, part))
        return result

    def _fused_call(self, call: Node, inputs: tuple[Value, ...]) -> Value:
        function = call.expr.op
        graph = Graph(function.body)
        calls = graph.calls()
        if all(view_offsets(inner) is not None or is_join(inner) for inner in calls):
            return self._read_graph(graph, function, inputs)
        wish = "_".join(["fused", *(inner.op or "call" for inner in calls)])
        layers = (inner.layer for inner in calls)
        name = self._name(
            wish, self._kept or Origin.of(layers, "tvm", self.fused.reason_for(calls))
        )
        arguments, result = list(flatten(inputs)), self._new(call.type)
        results = tuple(flatten(result))
        kernel = self._stock_kernel(name, function, calls, arguments, results)
        used = tuple(arguments[position] for position in kernel.arguments)
        self._compute(name, kernel.body, used, results, kernel.overwritable)
        return result

    def _stock_kernel(
        self,
        name: str,
        function: relay.Function,
        calls: list[Node],
        arguments: list[int],
        results: tuple[int, ...],
    ) -> _StockKernel:
        similar = self._stock_kernels.setdefault(
            (tvm.ir.structural_hash(function), bool(self._kept)), []
        )
        for kernel in similar:
            if tvm.ir.structural_equal(kernel.function, function):
                return kernel
        names = ", ".join(dict.fromkeys(str(call.op) for call in calls))
        layers = "".join(f' (layer "{layer}")' for layer in self.origins[name].layers[:1])
        fact = f"TVM cannot compile {names}{layers} for {self.target}"
        remedy = "Replace the operator, or give it a layout and type that TVM implements."
        if extents := [
            n for tensor in (*arguments, *results) for n in self.types[tensor].shape if is_free(n)
        ]:
            fact, remedy = f"{names}{layers}: {FreeExtent(*extents)}", _FIX_IT
        with (
            explained(fact, remedy),
            contextlib.nullcontext() if self._kept else without_records(),
        ):
            lowered = _lower_with_te(function, self.target)
        shapes = [self.types[tensor].shape for tensor in (*arguments, *results)]
        body = Body.of(name, with_shapes(lowered, shapes))
        mentioned = set(map(address, tir.analysis.undefined_vars(body.statement)))
        used = [i for i in range(len(arguments)) if address(body.pointers[i]) in mentioned]
        body = body.without([i for i in range(len(arguments)) if i not in used])
        injective = len(body.pointers) == len(used) + 1 and all(map(is_injective, calls))
        overwritable = body.elementwise_arguments() if injective else ()
        similar.append(_StockKernel(function, body, used, overwritable))
        return similar[-1]

    def _finished_call(self, call: Node, inputs: tuple[int, ...], results: tuple[int, ...]) -> None:
        if call.op == kernel_call.OP:
            kernel = kernel_call.KernelCall.of(call)
            name = self._name(kernel.name, Origin.of(kernel.layers or [call.layer]))
            if kernel.name not in self._our_kernels:
                self._our_kernels[kernel.name] = _our_body(name, kernel.function)
            body, is_as_written = self._our_kernels[kernel.name]
            self._compute(name, body, inputs, results, kernel.overwritable if is_as_written else ())
        else:
            region = callee(self.mod, call)
            name = self._name(str(region.attrs["global_symbol"]), Origin.of_region(region))
            if self._plans_npu and (step := npu_step(name, region, self.target)):
                self._npu_call(name, step, inputs, results)
            else:
                self.callees[name] = region
                self.operations.append(Compute(name, inputs, results, external=True))

    def _npu_call(
        self, name: str, step: NpuStep, inputs: tuple[int, ...], results: tuple[int, ...]
    ) -> None:
        for array in step.weights:
            inputs += (self._tensor(TensorType(tuple(array.shape), str(array.dtype))),)
            self.weights[inputs[-1]] = array
        if isinstance(launch := step.callee, Body):
            return self._compute(name, launch, inputs, results, ())
        # Larger than any output, so that it never becomes the caller's buffer.
        size_bytes = max(launch.scratch_bytes, *(span.size_bytes + 1 for span in launch.outputs))
        block = self._tensor(TensorType((size_bytes,), "uint8"))
        self.callees[name], moved = launch, (launch.moved_first,)
        self.operations.append(Compute(name, inputs, (block,), overwritable=moved, grows=True))
        for span, result in zip(launch.outputs, results, strict=True):
            view = self._name("npu_output", Origin.of(self.origins[name].layers[-1:]))
            self.operations.append(View(view, block, span.offset, result))

    def _kept_call(self, call: Node, kept: Kept, inputs: list[Value], result: Value) -> None:
        self._kept = origin = Origin.of((n.layer for n in operators(call)), "tvm", kept.reason)
        with explained(f"TVM cannot compile {kept.reason}", "Check that relay.build can."):
            function = optimized(call, kept, self.target)
        made = self._read_graph(Graph(function.body), function, inputs)
        self._kept = None
        for source, view in zip(flatten(made), flatten(result), strict=True):
            self.operations.append(View(self._name("kept", origin), source, 0, view))

    def _compute(
        self,
        name: str,
        body: Body,
        inputs: tuple[int, ...],
        results: tuple[int, ...],
        overwritable: tuple[int, ...],
    ) -> None:
        workspaces = tuple(self._tensor(TensorType((n,), "uint8")) for n in body.workspace_bytes)
        self.callees[name] = body
        self.operations.append(Compute(name, inputs, results, workspaces, overwritable))


def _our_body(name: str, function: tir.PrimFunc | tvm.runtime.PackedFunc) -> tuple[Body, bool]:
    """And whether it is as we wrote it."""
    if isinstance(function, tvm.runtime.PackedFunc):
        if not users_passes():
            return LateBody(name, lambda: Body.of(name, function(), is_ours=True)), True
        function = function()
    changed = with_users_passes(function)
    return Body.of(name, changed, is_ours=True), changed is function


def _lower_with_te(function: relay.Function, target: tvm.target.Target) -> tir.PrimFunc:
    """All threads share the compiler's cache, whose key leaves out the pass context and tuning
    logs. So it is empty before and after, and nothing that it holds is kept."""
    compiler, key = te_compiler.get(), te_compiler.CCacheKey(function, target)
    with _TE_COMPILER:
        compiler.clear()
        try:
            # TECompiler.lower would bury the cause of an error under the text of the function.
            cached = tvm.get_global_func("relay.backend._TECompilerLower")(compiler, key, "default")
        finally:
            compiler.clear()
    return cached.funcs[cached.prim_fn_var]


def _in_order_of_need(operations: list[Operation], outputs: Sequence[int]) -> tuple[Operation, ...]:
    """Depth first from the outputs, as TVM orders a graph; what no output needs is left out."""
    producers: dict[int, tuple[Operation, tuple[int, ...]]] = {}
    for operation in operations:
        if isinstance(operation, Compute):
            producers.update(dict.fromkeys(operation.results, (operation, operation.inputs)))
        else:
            inputs = operation.pieces if isinstance(operation, Join) else (operation.source,)
            producers[operation.result] = (operation, inputs)
    ordered: dict[str, Operation] = {}
    stack = [(tensor, False) for tensor in reversed(outputs)]
    while stack:
        tensor, ready = stack.pop()
        if tensor not in producers or producers[tensor][0].name in ordered:
            continue
        operation, inputs = producers[tensor]
        if ready:
            ordered[operation.name] = operation
        else:
            stack += [(tensor, True), *((source, False) for source in reversed(inputs))]
    return tuple(ordered.values())
