"""Spelling free dimensions as TVM's VM knows them: `Any` in the types, and sizes as data."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import relay

from tvm_ext.frontend import shape_functions
from tvm_ext.ir import free_calls
from tvm_ext.ir.assumptions import Assumptions
from tvm_ext.ir.builder import Tensor, elementwise, emit, spanned
from tvm_ext.ir.graph import DYNAMIC, Graph, Kind, Node, TensorType, address, constant
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import typed
from tvm_ext.ir.sizes import Symbol, evaluated, is_free, substituted, symbols_of


def for_the_vm(cases: Sequence[tuple[relay.Function, Assumptions]]) -> relay.Function:
    """One function of stock operators, with an `If` between the cases."""
    shape_functions.add_missing()
    functions = [typed(tvm.IRModule({"main": function}))["main"] for function, _ in cases]
    first, declared = functions[0], cases[0][1].inputs
    inputs = {}
    for var, (name, shape) in zip(first.params, declared.items(), strict=True):
        dtype, dims = str(var.checked_type.dtype), [relay.Any() if is_free(n) else n for n in shape]
        own = relay.Var(var.name_hint, relay.TensorType(dims, dtype), var.span)
        inputs[name] = Tensor(own, [DYNAMIC if is_free(n) else n for n in shape], dtype)
    writers = [
        _Writer(f, assumed, inputs) for f, (_, assumed) in zip(functions, cases, strict=True)
    ]
    types = zip(*(writer.output_types for writer in writers), strict=True)
    differs = [len(set(column)) > 1 for column in types]
    body = writers[-1].body(differs)
    for writer in reversed(writers[:-1]):
        body = relay.If(writer.condition().expr, writer.body(differs), body)
    return relay.Function([tensor.expr for tensor in inputs.values()], body, attrs=first.attrs)


def _operation(op: str) -> Callable[[Tensor | int, Tensor | int], Tensor]:
    return lambda a, b: elementwise(op, a if isinstance(a, Tensor) else Tensor.of(a, "int64"), b)


_FUNCTIONS = {
    "least": _operation("minimum"),
    "greatest": _operation("maximum"),
    "floored": lambda a, b: _operation("floor_divide")(a, _operation("maximum")(b, 1)),
}


class _Writer:
    def __init__(
        self, function: relay.Function, assumed: Assumptions, inputs: dict[str, Tensor]
    ) -> None:
        self._graph, self._assumed, self._inputs = Graph(function.body), assumed, inputs
        self._vars = dict(zip(map(address, function.params), inputs.values(), strict=True))
        result = self._graph.result.type
        self.output_types = result if isinstance(result, tuple) else (result,)
        self._lengths: dict[Symbol, Tensor] = {}
        self._sizes: dict[int, Tensor] = {}
        self._expected: list[tuple[Tensor, int]] = []  # an axis's length, and what it must be
        for name, shape in assumed.inputs.items():
            for axis, extent in enumerate(shape):
                for symbol in symbols_of(extent):
                    lengths = emit(relay.shape_of, inputs[name], "int64")
                    length = emit(relay.take, lengths, Tensor.of(axis, "int32"))
                    if symbol in assumed.values or symbol in self._lengths:
                        self._expected.append((length, substituted(extent, assumed.values)))
                    else:
                        self._lengths[symbol] = length

    def condition(self) -> Tensor:
        flags = self._assumed.conditions.items()
        truths = [self._inputs[name].reshape().equals(value) for name, value in flags]
        truths += [self._size(r.size) > -1 for r in self._assumed.requirements]
        return functools.reduce(functools.partial(elementwise, "logical_and"), truths)

    def body(self, differs: Sequence[bool]) -> relay.Expr:
        """An output whose shape `differs` between the cases has no extent in its type."""
        body = rewrite(self._graph, self._stock)
        fields = list(body.fields) if self._graph.result.kind is Kind.TUPLE else [body]
        for number in np.flatnonzero(differs):
            result = self.output_types[number]
            assert isinstance(result, TensorType)
            fields[number] = self._with_unknown_shape(fields[number], result)
        body = relay.Tuple(fields) if self._graph.result.kind is Kind.TUPLE else fields[0]
        return self._checked(body)

    def _with_unknown_shape(self, value: relay.Expr, result: TensorType) -> relay.Expr:
        shape = self._vector(result.shape)
        if not result.is_free:  # a sum with nothing, which no pass can fold
            shape = relay.add(shape, (self.condition().astype("int64") - 1).expr)
        return relay.op.dyn._make.reshape(value, shape, True)

    def _checked(self, body: relay.Expr) -> relay.Expr:
        """Relay has no assertion, but the VM stops at a `match` that no clause fits."""
        truths = [length.equals(self._size(size)) for length, size in self._expected]
        truths += [self._size(r.size) > -1 for r in self._assumed.requirements]
        if not truths:
            return body
        holds = functools.reduce(functools.partial(elementwise, "logical_and"), truths)
        return relay.If(holds.expr, body, relay.Match(relay.Tuple([]), [], False))

    def _size(self, extent: int) -> Tensor:
        if extent not in self._sizes:
            value = evaluated(extent, self._lengths.__getitem__, _FUNCTIONS)
            self._sizes[extent] = value if isinstance(value, Tensor) else Tensor.of(value, "int64")
        return self._sizes[extent]

    def _vector(self, extents: Sequence[int]) -> relay.Expr:
        if not is_free(*extents):
            return constant(extents, "int64")
        return relay.concatenate([self._size(extent).reshape(1).expr for extent in extents], 0)

    def _stock(self, node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
        if node.kind is Kind.VAR:
            return self._vars[address(node.expr)].expr
        if node.op not in free_calls.OPS:
            return None
        attrs, shape, dtype = node.attrs, node.shape, node.tensor.dtype
        match node.op:
            case free_calls.SIZES:
                made = relay.cast(self._vector(attrs["values"]), dtype)
            case free_calls.COUNT:
                made = relay.arange(constant(0, dtype), self._size(*shape).expr, dtype=dtype)
            case free_calls.BROADCAST:
                made = relay.broadcast_to(inputs[0], self._vector(shape))
            case free_calls.SLICE:
                made = inputs[0]
                for axis, extent in enumerate(node.inputs[0].shape):
                    run = attrs["begin"][axis], shape[axis], attrs["steps"][axis]
                    if run != (0, extent, 1):
                        made = relay.take(made, self._positions(*run), axis)
            case _:
                made = relay.op.dyn._make.reshape(inputs[0], self._vector(shape), True)
        # In a reshape, 0 keeps an extent; the numbers bring the fixed ones back into the type.
        fixed = [0 if is_free(extent) else extent for extent in shape]
        return relay.reshape(spanned(made, node.expr.span), fixed)

    def _positions(self, start: int, count: int, step: int) -> relay.Expr:
        numbers = relay.arange(constant(0, "int64"), self._size(count).expr, dtype="int64")
        return numbers * constant(step, "int64") + self._size(start).expr
