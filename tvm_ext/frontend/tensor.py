"""Building a Relay graph in linear time, with every shape known as it grows.

TVM infers a type by walking all that lies upstream. `emit` builds each operator on typed
stand-ins, infers the type of that fragment alone, and then joins it to the graph.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import tvm
from tvm import relay

from tvm_ext.frontend import limits
from tvm_ext.frontend.errors import LayerError, Refusal, Unsupported
from tvm_ext.ir.graph import (
    Graph,
    Kind,
    Node,
    TensorType,
    address,
    array_view,
    constant,
    read_type,
)
from tvm_ext.ir.numpy_ops import evaluate_call
from tvm_ext.support.errors import Error, summarize

DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)
_SMALL_ELEMENTS = 2**14  # folding blows no constant up beyond this
_span: ContextVar[relay.Span | None] = ContextVar("span", default=None)


class Tensor:
    """A value of the model: a Relay expression with its type, or an array known at import."""

    __array_ufunc__ = None  # so that `array * tensor` reaches __rmul__

    def __init__(
        self, expr: relay.Expr | None, dims: Sequence[int | None], dtype: str, depth: int = 0
    ) -> None:
        limits.check_shape(dims)
        if depth > limits.DEPTH:
            raise Unsupported(
                f"the graph is over {limits.DEPTH:,} operators deep, too deep for TVM"
            )
        self._expr = expr
        self.dims = tuple(dims)  # None where an extent depends on the data
        self.dtype = dtype
        self.depth = depth
        self.array: np.ndarray | None = None

    @staticmethod
    def of(value: Any, dtype: str | None = None) -> Tensor:
        array = np.asarray(value, dtype)
        tensor = Tensor(None, array.shape, array.dtype.name)
        tensor.array = array
        return tensor

    @staticmethod
    def input(name: str, shape: Sequence[int], dtype: str) -> Tensor:
        limits.check_shape(shape)
        var = relay.Var(name, relay.TensorType(shape, supported(dtype)), _span_named(name))
        return Tensor(var, shape, dtype)

    @property
    def expr(self) -> relay.Expr:
        if self._expr is None:
            self._expr = constant(self.array, supported(self.dtype))
            self.array = array_view(self._expr.data)  # one copy of a weight is enough
        return self._expr

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def shape(self) -> tuple[int, ...]:
        known = tuple(extent for extent in self.dims if extent is not None)
        if len(known) != self.rank:
            raise Unsupported(
                "the shape of its input depends on the data, which is not supported here"
            )
        return known

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def value(self) -> np.ndarray:
        if self.array is None:
            raise Unsupported("a shape, an axis or a like operand is not a constant, as it must be")
        return self.array

    def ints(self) -> list[int]:
        return [int(number) for number in self.value.reshape(-1)]

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise Error(f"axis {axis} does not exist in a tensor with {self.rank} axes")
        return axis % self.rank

    def like(self, value: Any) -> Tensor:
        """A tensor as it is; a number or an array as a constant of this tensor's dtype."""
        return value if isinstance(value, Tensor) else Tensor.of(value, self.dtype)

    def astype(self, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        if self.array is not None:
            return Tensor.of(self.array.astype(dtype))
        if dtype == "bool":  # TVM's cast takes NaN for false
            return emit(relay.logical_not, emit(relay.equal, self, self.like(0)))
        if (self.dtype, dtype) == ("float64", "float16"):  # TVM's runtime gets that one wrong
            return self.astype("float32").astype(dtype)
        return emit(relay.cast, self, supported(dtype))

    def reshape(self, *shape: int) -> Tensor:
        known = math.prod(extent for extent in shape if extent != -1)
        wanted = tuple(self.size // max(known, 1) if extent == -1 else extent for extent in shape)
        if math.prod(wanted) != self.size or min(wanted, default=0) < 0 or shape.count(-1) > 1:
            raise Error(f"a tensor of shape {self.shape} cannot be reshaped to {shape}")
        if wanted == self.shape:
            return self
        if self.array is not None:
            return Tensor.of(self.array.reshape(wanted))
        if not self.size:
            return Tensor.of(np.zeros(wanted, self.dtype))
        return emit(relay.reshape, self, wanted)

    def transpose(self, *axes: int) -> Tensor:
        order = [self.axis(axis) for axis in axes]
        if sorted(order) != list(range(self.rank)):
            raise Error(f"{axes} is no order of {self.rank} axes")
        if order == sorted(order):
            return self
        if self.array is not None:
            return Tensor.of(self.array.transpose(order))
        return emit(relay.transpose, self, order)

    def moveaxis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(*order)

    def __add__(self, other: Any) -> Tensor:
        return emit(relay.add, self, self.like(other))

    def __sub__(self, other: Any) -> Tensor:
        return emit(relay.subtract, self, self.like(other))

    def __rsub__(self, other: Any) -> Tensor:
        return self.like(other) - self

    def __mul__(self, other: Any) -> Tensor:
        return emit(relay.multiply, self, self.like(other))

    def __truediv__(self, other: Any) -> Tensor:
        return emit(relay.divide, self, self.like(other))

    def __neg__(self) -> Tensor:
        return emit(relay.negative, self)

    def __lt__(self, other: Any) -> Tensor:
        return emit(relay.less, self, self.like(other))

    def __gt__(self, other: Any) -> Tensor:
        return emit(relay.greater, self, self.like(other))


def supported(dtype: str) -> str:
    if dtype not in DTYPES:
        raise Unsupported(
            f"tensors of type {'string' if dtype == 'object' else dtype} are not supported"
        )
    return dtype


@contextlib.contextmanager
def layer(name: str, operator: str) -> Iterator[None]:
    """Give the model's name to the operators that are emitted within, and to their errors."""
    token = _span.set(_span_named(name))
    try:
        yield
    except (Refusal, LayerError):  # the name of an inner layer has those of its callers
        raise
    except Exception as error:
        raise LayerError(f'{operator} "{name}": {summarize(error)}') from error
    finally:
        _span.reset(token)


def emit(build: Callable[..., Any], *args: Any, **attrs: Any) -> Tensor:
    """`build(*args, **attrs)` for a Relay constructor, with tensors in place of expressions."""
    (result,) = emit_all(build, *args, **attrs)
    return result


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
        dims = [relay.Any() if extent is None else extent for extent in argument.dims]
        sources.append((relay.Var("x", relay.TensorType(dims, argument.dtype)), argument))
        return sources[-1][0]

    fragment = build(*map(stand_in, args), **attrs)
    if isinstance(fragment, relay.expr.TupleWrapper):
        fragment = fragment.astuple()
    result_type = relay.transform.InferTypeLocal(fragment)
    if not sources and (array := _folded(fragment, result_type)) is not None:
        return [Tensor.of(array)]
    expr, length = _joined(fragment, {var: tensor.expr for var, tensor in sources})
    depth = length + max((tensor.depth for _, tensor in sources), default=0)
    if isinstance(result_type, relay.TensorType):
        return [_typed(expr, result_type, depth)]
    if isinstance(expr, relay.Tuple):
        fields = list(expr.fields)
    else:
        fields = [relay.TupleGetItem(expr, i, _span.get()) for i in range(len(result_type.fields))]
    return [_typed(*pair, depth + 1) for pair in zip(fields, result_type.fields, strict=True)]


def function(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> relay.Function:
    if not outputs:
        raise Error("the model has no outputs")
    results = [output.expr for output in outputs]
    body = results[0] if len(results) == 1 else relay.Tuple(results)
    return relay.Function([tensor.expr for tensor in inputs], body)


def _folded(fragment: relay.Expr, result_type: relay.Type) -> Any:
    """The value of one operator on constants: shape arithmetic, and weights being prepared."""
    *operands, call = Graph(fragment).nodes
    result = read_type(result_type)
    if not call.op or not isinstance(result, TensorType) or any(node.op for node in operands):
        return None
    stored = sum(node.value.size for node in operands if node.kind is Kind.CONSTANT)
    if result.elements > max(stored, _SMALL_ELEMENTS):
        return None
    values = [
        tuple(field.value for field in x.inputs) if x.kind is Kind.TUPLE else x.value
        for x in call.inputs
    ]
    return evaluate_call(call.op, call.attrs, values, result)


def _joined(fragment: relay.Expr, sources: dict[relay.Var, relay.Expr]) -> tuple[relay.Expr, int]:
    """The fragment on its real inputs and with the layer's span, and its longest path."""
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

    return graph.rewrite(join), lengths[graph.result]


def _typed(expr: relay.Expr, tensor_type: relay.TensorType, depth: int) -> Tensor:
    if isinstance(expr, relay.Constant):
        return Tensor.of(array_view(expr.data))
    dims = [d.value if isinstance(d, tvm.tir.IntImm) else None for d in tensor_type.shape]
    tensor = Tensor(expr, dims, str(tensor_type.dtype), depth)
    if 0 in dims and None not in dims:  # nothing to compute, and TVM's schedules divide by extents
        return Tensor.of(np.zeros(tensor.shape, tensor.dtype))
    return tensor


def _span_named(name: str) -> relay.Span:
    return relay.Span(tvm.ir.SourceName(name), 0, 0, 0, 0)
