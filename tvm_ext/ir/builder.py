"""Building Relay in linear time, with every shape known as the graph grows, and constants folded.

TVM infers a type by walking all that lies upstream. A `Tensor` knows its own, so the common
operators need no inference. For any other, `emit` builds it on typed stand-ins, infers the type of
that fragment alone, and then joins it to the graph.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.ir import assumptions, free_calls, size_arithmetic
from tvm_ext.ir.graph import (
    DYNAMIC,
    Graph,
    Kind,
    Node,
    TensorType,
    address,
    array_view,
    constant,
    members,
    read_type,
)
from tvm_ext.ir.index_map import Run
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.operators import NUMPY_DTYPES, evaluate_call
from tvm_ext.ir.sizes import FreeExtent, exact_quotient, is_free, read_extent
from tvm_ext.support.errors import Error, Unsupported

_SMALL_ELEMENTS = 2**14  # arithmetic blows no constant up beyond this
_operator = functools.cache(relay.op.get)
_span: ContextVar[relay.Span | None] = ContextVar("span", default=None)
_check: ContextVar[Callable[[Tensor], None] | None] = ContextVar("check", default=None)


@contextlib.contextmanager
def building(
    span: relay.Span | None, check: Callable[[Tensor], None] | None = None
) -> Iterator[None]:
    """Give this span to the operators that are made within, and show each tensor to `check`."""
    tokens = _span.set(span), _check.set(check)
    if span is not None and assumptions.has_free_inputs():
        assumptions.current().layer = str(span.source_name.name)
    try:
        yield
    finally:
        _span.reset(tokens[0])
        _check.reset(tokens[1])


class Tensor:
    """A Relay expression with its type, or an array that is known at compile time."""

    __array_ufunc__ = None  # so that `array - tensor` reaches __rsub__

    def __init__(
        self, expr: relay.Expr | None, dims: Sequence[int], dtype: str, depth: int = 0
    ) -> None:
        self._expr = expr
        self.dims = tuple(dims)  # DYNAMIC where an extent is known only at run time
        self.dtype = dtype
        self.depth = depth  # operators on the longest path to it
        self.array: np.ndarray | None = None
        self.sizes: np.ndarray | None = None  # in place of `array`, if some of it is free
        self.length: Tensor | None = None  # the sizes that these floats were cast from
        self._origin: Tensor | None = None
        self._span = _span.get()
        if check := _check.get():
            check(self)

    @staticmethod
    def of(value: Any, dtype: str | None = None) -> Tensor:
        if (sizes := size_arithmetic.as_sizes(value)) is not None:
            tensor = Tensor(None, sizes.shape, dtype or "int64")
            tensor.sizes = sizes
            return tensor
        array = np.asarray(value, dtype)
        tensor = Tensor(None, array.shape, array.dtype.name)
        tensor.array = array
        return tensor

    @staticmethod
    def typed(expr: relay.Expr, tensor_type: relay.TensorType, depth: int = 0) -> Tensor:
        dtype = str(tensor_type.dtype)
        if isinstance(expr, relay.Constant) and dtype in NUMPY_DTYPES:
            tensor = Tensor.of(array_view(expr.data))
            tensor._expr = expr
            return tensor
        extents = [*map(read_extent, members(tensor_type.shape))]
        if any(isinstance(extent, int) and extent < 0 for extent in extents):
            raise Error(f"a tensor has the impossible shape {tuple(extents)}")
        for extent in filter(is_free, extents):
            assumptions.require(extent or 0)
        return _computed(expr, [DYNAMIC if e is None else e for e in extents], dtype, depth)

    @property
    def expr(self) -> relay.Expr:
        if self._expr is None and self.sizes is not None:
            values = self.sizes.reshape(-1)
            call = free_calls.call(free_calls.SIZES, [], self.dims, self.dtype, values=values)
            self._expr = spanned(call, self._span)
        elif self._expr is None and self.array is None and self._origin:
            call = free_calls.reshape(self._origin.expr, self.dims, self.dtype)
            self._expr = spanned(call, self._span)
        elif self._expr is None:
            self._expr = constant(self.array, supported(self.dtype))
            self.array = array_view(self._expr.data)  # one copy of a weight is enough
        return self._expr

    @property
    def origin(self) -> Tensor:
        """The tensor that this one is only a reshape of, or itself."""
        return self._origin or self

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_dynamic(self) -> bool:
        return DYNAMIC in self.dims

    @property
    def is_free(self) -> bool:
        return is_free(*self.dims)

    @property
    def known(self) -> np.ndarray | None:
        """The elements, if they are numbers or sizes."""
        return self.array if self.sizes is None else self.sizes

    def holding(self, elements: Any) -> Tensor:
        """A tensor of some of the `known` elements."""
        return Tensor.of(elements, None if self.sizes is None else self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """`dims`, for code that needs them all."""
        if self.is_dynamic:
            raise Unsupported(
                "the shape of its input depends on the data, which is not supported here"
            )
        return self.dims

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def value(self) -> np.ndarray:
        if self.sizes is not None:
            raise FreeExtent(*self.sizes.reshape(-1))
        if self.array is None:
            raise Unsupported("a shape, an axis or a like operand is not a constant, as it must be")
        return self.array

    def ints(self) -> list[int]:
        if self.sizes is not None:
            return list(self.sizes.reshape(-1))
        return [int(number) for number in self.value.reshape(-1)]

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise Error(f"axis {axis} does not exist in a tensor with {self.rank} axes")
        return axis % self.rank

    def like(self, value: Any) -> Tensor:
        """A tensor as it is; a number or an array as a constant of this tensor's dtype."""
        if value is None:
            raise Error("an operand is missing")
        return value if isinstance(value, Tensor) else Tensor.of(value, self.dtype)

    def astype(self, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        if self.array is not None:
            return Tensor.of(self.array.astype(supported(dtype)))
        if self.sizes is not None and dtype in ("int32", "int64"):
            return Tensor.of(self.sizes, dtype)
        if dtype == "bool":  # TVM's cast takes NaN for false
            return emit(relay.logical_not, self.equals(0))
        if (self.dtype, dtype) == ("float64", "float16"):  # TVM's runtime gets that one wrong
            return self.astype("float32").astype(dtype)
        result = self._then(relay.cast(self.expr, supported(dtype)), self.dims, dtype)
        result.length = self if self.sizes is not None and result.is_float else None
        return result

    def reshape(self, *shape: int) -> Tensor:
        """One extent may be -1. A chain of reshapes becomes a single one, or none."""
        if not self.is_dynamic or 0 in shape or (shape != self.dims and shape.count(-1) > 1):
            shape = self._resolved(shape)
        origin = self.origin
        if shape in (self.dims, origin.dims):
            return self if shape == self.dims else origin
        if 0 in shape:
            return empty(shape, self.dtype)
        if self.known is not None:
            return self.holding(self.known.reshape(shape))
        view = Tensor(None, shape, self.dtype, origin.depth + 1)
        view._origin = origin
        return view

    def _resolved(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        known = math.prod(extent for extent in shape if extent != -1)
        missing = self.size // (known or 1) if -1 in shape else 0
        if is_free(known) and -1 in shape and exact_quotient(self.size, known) is None:
            raise FreeExtent(self.size, known)
        wanted = tuple(missing if extent == -1 else extent for extent in shape)
        negative = shape.count(-1) > 1 or any(not is_free(n) and n < 0 for n in wanted)
        if negative or not assumptions.equate(math.prod(wanted), self.size):
            raise Error(f"a tensor of shape {self.shape} cannot be reshaped to {shape}")
        for extent in filter(is_free, shape):
            if not _is_product(extent, self.shape):
                assumptions.require(extent)
        return wanted

    def along(self, axis: int, x: Tensor) -> Tensor:
        """This vector, shaped to broadcast along one axis of `x`."""
        return self.reshape(-1, *[1] * (x.rank - 1 - x.axis(axis)))

    def transpose(self, *axes: int) -> Tensor:
        order = [self.axis(axis) for axis in axes]
        if sorted(order) != list(range(self.rank)):
            raise Error(f"{axes} is no order of {self.rank} axes")
        dims = [self.dims[axis] for axis in order]
        moved = [axis for axis in order if self.dims[axis] != 1 or self.is_dynamic]
        if moved == sorted(moved):
            return self.reshape(*dims)
        if self.known is not None:
            return self.holding(self.known.transpose(order))
        return self._then(relay.transpose(self.expr, order), dims)

    def moveaxis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(*order)

    def sliced(self, slices: dict[int, slice]) -> Tensor:
        """Python's slicing, on the given axes."""
        x, index = self, [slices.get(axis, slice(None)) for axis in range(self.rank)]
        if x.is_free or any(is_free(part.start, part.stop) for part in index):
            return x.along_runs(list(map(size_arithmetic.run_of, index, x.shape)))
        if x.known is not None:
            return x.holding(x.known[tuple(index)])
        ranges = [range(extent)[part] for extent, part in zip(x.shape, index, strict=True)]
        shape = tuple(map(len, ranges))
        if 0 in shape:
            return Tensor.of(np.zeros(shape, x.dtype))
        for axis, kept in enumerate(ranges):
            if kept.step < 0:
                x, last = x._then(relay.reverse(x.expr, axis), x.dims), x.dims[axis] - 1
                ranges[axis] = range(last - kept[0], last - kept[-1] + 1, -kept.step)
        if shape == x.shape:
            return x
        begins, ends = [kept[0] for kept in ranges], [kept[-1] + 1 for kept in ranges]
        steps = [kept.step if len(kept) > 1 else 1 for kept in ranges]
        return x._then(relay.strided_slice(x.expr, begins, ends, steps), shape)

    def along_runs(self, runs: Sequence[Run]) -> Tensor:
        """A slice of a tensor with free axes. The caller knows that each run lies inside."""
        shape, steps = tuple(run.count for run in runs), [run.step for run in runs]
        if shape == self.shape and min(steps) > 0:
            return self
        begin = [run.start for run in runs]
        call = free_calls.call(
            free_calls.SLICE, [self.expr], shape, self.dtype, begin=begin, steps=steps
        )
        return self._then(call, shape)

    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        if is_free(*shape):
            return self._then(free_calls.broadcast_to(self.expr, shape, self.dtype), shape)
        return emit(relay.broadcast_to, self, shape)

    def flip(self, *axes: int) -> Tensor:
        return self.sliced({self.axis(axis): slice(None, None, -1) for axis in axes})

    def resize(self, shape: Sequence[int], begin: Sequence[int] | None = None) -> Tensor:
        """The box of this shape that starts at `begin`; what lies past the end is zero."""
        if tuple(shape) == self.dims and not any(begin or ()):
            return self
        box = zip(begin or [0] * self.rank, shape, strict=True)
        x = self.sliced({axis: slice(start, start + n) for axis, (start, n) in enumerate(box)})
        widths = [(0, new - old) for new, old in zip(shape, x.shape, strict=True)]
        if x.shape == tuple(shape):
            return x
        if x.array is not None:
            return Tensor.of(np.pad(x.array, widths))
        return x._then(relay.nn.pad(x.expr, widths, constant(0, x.dtype)), shape)

    def masked(self, keep: np.ndarray, value: Any) -> Tensor:
        """`value` wherever `keep` is false. Unlike `where`, it folds a constant of any size."""
        if self.array is not None:
            return Tensor.of(np.where(keep, self.array, self.like(value).value))
        return where(Tensor.of(keep), self, value)

    def clip(self, low: float, high: float) -> Tensor:
        if self.array is not None:
            return emit(relay.clip, self, float(low), float(high))
        return self._then(relay.clip(self.expr, float(low), float(high)), self.dims)

    def saturated(self, dtype: str) -> Tensor:
        """Clipped and cast to an integer type."""
        return self.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)

    def _then(self, call: relay.Call, dims: Sequence[int], dtype: str = "") -> Tensor:
        return _computed(spanned(call, _span.get()), dims, dtype or self.dtype, self.depth + 1)

    def equals(self, other: Any) -> Tensor:
        return elementwise("equal", self, other)

    def __add__(self, other: Any) -> Tensor:
        return elementwise("add", self, other)

    def __sub__(self, other: Any) -> Tensor:
        return elementwise("subtract", self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return self.like(other) - self

    def __mul__(self, other: Any) -> Tensor:
        return elementwise("multiply", self, other)

    def __truediv__(self, other: Any) -> Tensor:
        return elementwise("divide", self, other)

    def __rshift__(self, other: Any) -> Tensor:
        return elementwise("right_shift", self, other)

    def __neg__(self) -> Tensor:
        return elementwise("negative", self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __lt__(self, other: Any) -> Tensor:
        return elementwise("less", self, other)

    def __gt__(self, other: Any) -> Tensor:
        return elementwise("greater", self, other)


def _is_product(extent: int, shape: Sequence[int]) -> bool:
    """Whether it is some of these extents times a count, and so is not negative either."""
    for factor in filter(is_free, shape):
        extent = exact_quotient(extent, factor) or extent
    return not is_free(extent) and extent >= 0


def empty(shape: Sequence[int], dtype: str) -> Tensor:
    """A tensor with an axis of length 0."""
    if not is_free(*shape):
        return Tensor.of(np.zeros(shape, dtype))
    return Tensor(free_calls.broadcast_to(constant(0, dtype), shape, dtype), shape, dtype)


def counting(count: int) -> Tensor:
    """0, 1, 2 and so on, for a free count."""
    call = free_calls.call(free_calls.COUNT, [], [count], "int64")
    return Tensor(spanned(call, _span.get()), [count], "int64")


def supported(dtype: str) -> str:
    if dtype not in NUMPY_DTYPES:
        raise Unsupported(
            f"tensors of type {'string' if dtype == 'object' else dtype} are not supported"
        )
    return dtype


def elementwise(op: str, first: Tensor, *others: Any) -> Tensor:
    """A broadcasting operator without attributes, by its name. Numbers take the first's dtype."""
    operands = [first, *map(first.like, others)]
    if any(x.is_dynamic for x in operands):
        return emit(lambda *exprs: relay.Call(_operator(op), exprs), *operands)
    shape = assumptions.broadcast_shapes(*(x.dims for x in operands))
    result = TensorType(shape, _result_dtype(op, *(x.dtype for x in operands)))
    if any(x.sizes is not None for x in operands):
        sizes = size_arithmetic.elementwise(op, [x.known for x in operands])
        if sizes is not None:
            return Tensor.of(sizes, result.dtype)
    arrays = [x.array for x in operands if x.array is not None]
    if len(arrays) == len(operands) and _stays_small(result, arrays):
        folded = evaluate_call(op, {}, arrays, result)
        if folded is not None:
            return Tensor.of(folded)
    call = relay.Call(_operator(op), [x.expr for x in operands], None, None, _span.get())
    return _computed(call, shape, result.dtype, 1 + max(x.depth for x in operands))


@functools.cache
def _result_dtype(op: str, *dtypes: str) -> str:
    scalars = [relay.Var("x", relay.TensorType((), supported(dtype))) for dtype in dtypes]
    return str(relay.transform.InferTypeLocal(relay.Call(_operator(op), scalars)).dtype)


def where(condition: Tensor, x: Tensor, y: Any) -> Tensor:
    return elementwise("where", condition, x, x.like(y))


def round_half_even(x: Tensor) -> Tensor:
    """Relay's `round` takes halves away from zero; an odd result of that steps back."""
    away = elementwise("round", x)
    return where(abs(away - x).equals(0.5), elementwise("round", x * 0.5) * 2, away)


def emit(build: Callable[..., Any], *args: Any, **attrs: Any) -> Tensor:
    """`build(*args, **attrs)` for a Relay constructor, with tensors in place of expressions."""
    (result,) = emit_all(build, *args, **attrs)
    return result


def emit_typed(
    result: TensorType, build: Callable[..., Any], *operands: Tensor, **attrs: Any
) -> Tensor:
    """`emit` without inference, for one call on operands whose shapes the caller has checked."""
    is_plain = all(x.dtype == result.dtype and not (x.is_dynamic or x.is_free) for x in operands)
    if not is_plain or all(x.known is not None for x in operands):
        return emit(build, *operands, **attrs)
    call = spanned(build(*(x.expr for x in operands), **attrs), _span.get())
    return _computed(call, result.shape, result.dtype, 1 + max(x.depth for x in operands))


def emit_all(build: Callable[..., Any], *args: Any, **attrs: Any) -> list[Tensor]:
    """`emit` for a constructor that may return a tuple."""
    sources: list[tuple[relay.Var, Tensor]] = []

    def stand_in(argument: Any) -> Any:
        if isinstance(argument, list):
            return [stand_in(member) for member in argument]
        if not isinstance(argument, Tensor):
            return argument
        if argument.array is not None:
            return argument.expr
        dims = [relay.Any() if extent == DYNAMIC else extent for extent in argument.dims]
        sources.append((relay.Var("x", relay.TensorType(dims, argument.dtype)), argument))
        return sources[-1][0]

    fragment = build(*map(stand_in, args), **attrs)
    if isinstance(fragment, relay.expr.TupleWrapper):
        fragment = fragment.astuple()
    result_type = relay.transform.InferTypeLocal(fragment)
    if not sources and (array := _folded(fragment, result_type)) is not None:
        return [Tensor.of(array)]
    if sources and all(tensor.sizes is not None for _, tensor in sources):
        given = {address(var): tensor.sizes for var, tensor in sources}
        if (sizes := size_arithmetic.folded(Graph(fragment), given, result_type)) is not None:
            return [Tensor.of(sizes, str(result_type.dtype))]
    expr, length = _joined(fragment, {var: tensor.expr for var, tensor in sources})
    depth = length + max((tensor.depth for _, tensor in sources), default=0)
    if isinstance(result_type, relay.TensorType):
        return [Tensor.typed(expr, result_type, depth)]
    if isinstance(expr, relay.Tuple):
        fields = list(expr.fields)
    else:
        fields = [relay.TupleGetItem(expr, i, _span.get()) for i in range(len(result_type.fields))]
    return [Tensor.typed(*pair, depth + 1) for pair in zip(fields, result_type.fields, strict=True)]


def _stays_small(result: TensorType, operands: Sequence[np.ndarray]) -> bool:
    return result.elements <= max(sum(array.size for array in operands), _SMALL_ELEMENTS)


def _folded(fragment: relay.Expr, result_type: relay.Type) -> Any:
    """The value of one operator on constants: shape arithmetic, and weights being prepared."""
    *operands, call = Graph(fragment).nodes
    result = read_type(result_type)
    if not call.op or not isinstance(result, TensorType) or any(node.op for node in operands):
        return None
    if result.is_free:
        return None
    if not _stays_small(result, [node.value for node in operands if node.kind is Kind.CONSTANT]):
        return None
    values = [
        tuple(field.value for field in x.inputs) if x.kind is Kind.TUPLE else x.value
        for x in call.inputs
    ]
    return evaluate_call(call.op, call.attrs, values, result)


def _joined(fragment: relay.Expr, sources: dict[relay.Var, relay.Expr]) -> tuple[relay.Expr, int]:
    """The fragment on its real inputs and with the present span, and its longest path."""
    graph, span = Graph(fragment), _span.get()
    lengths: dict[Node, int] = {}
    for node in graph.nodes:
        lengths[node] = max((lengths[source] + 1 for source in node.inputs), default=0)
    if any(n.kind is Kind.OTHER or (n.kind is Kind.CALL and not n.op) for n in graph.nodes):
        return relay.bind(fragment, sources), lengths[graph.result]
    real = {address(var): expr for var, expr in sources.items()}

    def join(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
        if node.kind is Kind.CALL:
            return relay.Call(node.expr.op, inputs, node.expr.attrs, None, span)
        return real.get(address(node.expr))

    return rewrite(graph, join), lengths[graph.result]


def spanned(call: relay.Call, span: relay.Span | None) -> relay.Call:
    return call if span is None else relay.Call(call.op, call.args, call.attrs, None, span)


def _computed(expr: relay.Expr, dims: Sequence[int], dtype: str, depth: int) -> Tensor:
    tensor = Tensor(expr, dims, dtype, depth)
    if 0 in dims and not tensor.is_dynamic:  # nothing to compute, and schedules divide by extents
        return empty(tensor.shape, dtype)
    return tensor
