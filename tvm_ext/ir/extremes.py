"""Spelling operators so that TVM's kernels are right on NaN, infinities and a type's extremes.

TVM's `max` and `min` drop a NaN in their first operand, and its reductions start from the last
finite number. Within a fused kernel it also simplifies as if all floats were real numbers:
`x - x` and `x * 0` are 0, `x == x` is true, and `not a < b` is `b <= a`.

Every operator that is left to TVM passes through here last. Our own kernels and the NumPy
evaluators give the same values without it. docs/kernels.md lists them.
"""

import math
from collections.abc import Callable

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir.builder import Tensor, building, counting, elementwise, emit, emit_all, where
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.operators import NUMPY_DTYPES, RESHAPES, Family, named
from tvm_ext.ir.operators.axes import reduced_axes
from tvm_ext.ir.operators.table import COMPARISONS
from tvm_ext.ir.passes import rewrite_functions, typed
from tvm_ext.ir.sizes import is_free

# Takes the call and its inputs. None keeps the call.
Spelling = Callable[..., Tensor | list[Tensor] | None]
_ON_FLOATS: dict[str, Spelling] = {}
_ON_INTEGERS: dict[str, Spelling] = {}


def keep_extremes(mod: tvm.IRModule) -> tvm.IRModule:
    """The module as TVM has to see it. On ordinary numbers, only a division's last bit changes."""
    return typed(rewrite_functions(typed(mod), lambda graph: rewrite(graph, _respelled)))


def needs_respelling(op: str) -> bool:
    return op in _ON_FLOATS or op in _ON_INTEGERS


def _respelled(call: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
    if call.op is None or not needs_respelling(call.op):
        return None
    types = [source.expr.checked_type for source in call.inputs]
    dtype = str(getattr(types[0], "dtype", ""))
    spelling = (_ON_FLOATS if "float" in dtype else _ON_INTEGERS).get(call.op)
    if spelling is None or dtype not in NUMPY_DTYPES:
        return None
    with building(call.expr.span):
        operands = list(map(Tensor.typed, inputs, types))
        # The VM has no shape functions for several of the operators below.
        if any(0 in x.dims or x.is_dynamic for x in operands):
            return None
        result = spelling(call, *operands)
        if isinstance(result, list):
            return relay.Tuple([field.expr for field in result])
        return result and result.expr


def _spells(*ops: str, floats: bool = True, integers: bool = False) -> Callable[..., Spelling]:
    def register(spelling: Spelling) -> Spelling:
        _ON_FLOATS.update(dict.fromkeys(ops if floats else (), spelling))
        _ON_INTEGERS.update(dict.fromkeys(ops if integers else (), spelling))
        return spelling

    return register


def _again(call: Node, *operands: Tensor) -> Tensor:
    """The call's operator and attributes on other operands."""
    return emit(lambda *exprs: relay.Call(call.expr.op, exprs, call.expr.attrs), *operands)


# Maxima and minima of elements


def _extreme(op: str, a: Tensor, b: Tensor) -> Tensor:
    for bound, value in ((a, b), (b, a)):
        if bound.array is not None and not np.isnan(bound.array).any():
            return elementwise(op, bound, value)
    return where(elementwise("isnan", a), a, elementwise(op, a, b))


@_spells("maximum", "minimum")
def _maximum(call: Node, a: Tensor, b: Tensor) -> Tensor:
    return _extreme(str(call.op), a, b)


@_spells("nn.relu")
def _relu(_: Node, x: Tensor) -> Tensor:
    return _extreme("maximum", x.like(0), x)


@_spells("clip")
def _clip(call: Node, x: Tensor) -> Tensor:
    with np.errstate(over="ignore"):
        low, high = x.like(call.attrs["a_min"]), x.like(call.attrs["a_max"])
    return _extreme("maximum", low, _extreme("minimum", high, x))


# Hiding from the simplifier what it must not reason about


def _stored(x: Tensor) -> Tensor:
    """`x` as the end of a kernel, so that the next knows nothing of how it was made."""
    return emit(relay.annotation.stop_fusion, x)


def _origin(node: Node) -> Node:
    while node.op in (*RESHAPES, "copy"):
        node = node.inputs[0]
    return node


def _told_apart(call: Node, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    is_same = _origin(call.inputs[0]) is _origin(call.inputs[1])
    return a, _stored(emit(relay.copy, b)) if is_same else b


@_spells(*COMPARISONS)
def _comparison(call: Node, a: Tensor, b: Tensor) -> Tensor:
    return _stored(elementwise(str(call.op), *_told_apart(call, a, b)))


@_spells("not_equal")
def _not_equal(call: Node, a: Tensor, b: Tensor) -> Tensor:
    return elementwise("logical_not", _stored(elementwise("equal", *_told_apart(call, a, b))))


@_spells("cast")
def _cast(call: Node, x: Tensor) -> Tensor | None:
    return elementwise("logical_not", _stored(x.equals(0))) if _is_truth(call) else None


def _is_truth(cast: Node) -> bool:
    return str(cast.expr.checked_type.dtype) == "bool"


@_spells("subtract")
def _subtract(call: Node, a: Tensor, b: Tensor) -> Tensor | None:
    left, right = map(_origin, call.inputs)
    if _cancels(left, right):
        return _stored(a) - b
    if _cancels(right, left):
        return a - _stored(b)
    return elementwise("subtract", *_told_apart(call, a, b)) if left is right else None


def _cancels(total: Node, term: Node) -> bool:
    """Whether TVM may take `(x + term) - term` for `x`."""
    terms = map(_origin, total.inputs if total.op in ("add", "nn.bias_add") else ())
    return any(t is term or t.kind is term.kind is Kind.CONSTANT for t in terms)


def _from_memory(op: str, a: Tensor, b: Tensor) -> Tensor:
    """TVM writes a scalar constant into its kernel, and folds it there. A vector it loads."""
    result = elementwise(op, *(x.reshape(1) if _number(x) is not None else x for x in (a, b)))
    return result if a.rank or b.rank else result.reshape()


def _number(x: Tensor) -> float | None:
    return None if x.array is None or x.rank else float(x.array)


@_spells("multiply", "divide")
def _product(call: Node, a: Tensor, b: Tensor) -> Tensor | None:
    divisor = _number(b) if call.op == "divide" else None
    # TVM multiplies by the reciprocal, which is exact for most powers of two only.
    is_inexact = divisor is not None and not (
        abs(math.frexp(divisor)[0]) == 0.5 and abs(divisor) >= np.finfo(b.dtype).tiny
    )
    return _from_memory(str(call.op), a, b) if is_inexact or 0 in map(_number, (a, b)) else None


@_spells("power")
def _power(_: Node, x: Tensor, exponent: Tensor) -> Tensor | None:
    """TVM logs a warning about GPUs for each exponent from 3 on that it can see."""
    return _from_memory("power", x, exponent) if (_number(exponent) or 0) >= 3 else None


@_spells("nn.leaky_relu")
def _leaky_relu(call: Node, x: Tensor) -> Tensor | None:
    return None if call.attrs["alpha"] else where(x > 0, x, _from_memory("multiply", x, x.like(0)))


@_spells("negative")
def _negative(_: Node, x: Tensor) -> Tensor:
    return x * -1  # 0 - x has no negative zero


@_spells("sign", integers=True)
def _sign(_: Node, x: Tensor) -> Tensor | None:
    if x.is_float:
        return where(elementwise("isnan", x), x, elementwise("sign", x))
    return elementwise("minimum", x, 1) if x.dtype.startswith("uint") else None  # has no -1


# Hyperbolic functions, which TVM makes of exponentials that overflow early and cancel near zero


def _odd_series(x: Tensor, elsewhere: Tensor, *coefficients: float) -> Tensor:
    """x + c1 x^3 + c2 x^5 + c3 x^7, where the next term is below the last bit."""
    square = x * x
    first, second, third = coefficients
    series = x * (((square * third + second) * square + first) * square + 1)
    return where(square < np.finfo(x.dtype).eps ** 0.25, series, elsewhere)


@_spells("sinh", "cosh")
def _sinh(call: Node, x: Tensor) -> Tensor:
    root = elementwise("exp", x * 0.5)
    rising, falling = root * 0.5 * root, x.like(0.5) / root / root
    if call.op == "cosh":
        return rising + falling
    return _odd_series(x, rising - falling, 1 / 6, 1 / 120, 1 / 5040)


@_spells("tanh")
def _tanh(_: Node, x: Tensor) -> Tensor:
    return _odd_series(x, elementwise("tanh", x), -1 / 3, 2 / 15, -17 / 315)


# Searching and sorting, on integers that are ordered as the floats are


def _bits(x: Tensor) -> Tensor:
    return emit(relay.reinterpret, x, x.dtype.replace("float", "int"))


def _largest(x: Tensor) -> int:
    return int(np.iinfo(x.dtype).max)


def _mirrored(bits: Tensor) -> Tensor:
    """From sign and magnitude to two's complement, and back. -0.0 comes just below 0.0."""
    signs = bits >> (np.iinfo(bits.dtype).bits - 1)
    return elementwise("bitwise_xor", bits, elementwise("bitwise_and", signs, _largest(bits)))


def _keys(x: Tensor, nan: Tensor | int, *, zeros_tie: bool) -> Tensor:
    """A NaN comes last where `nan` is 1, and first where it is -1."""
    bits = _bits(x)
    size = elementwise("bitwise_and", bits, _largest(bits))
    keys = where(bits < 0, -size, size) if zeros_tie else _mirrored(bits)
    return where(size > _infinity(x), bits.like(nan) * _largest(bits), keys)


def _infinity(x: Tensor) -> int:
    return int(np.array(np.inf, x.dtype).view(x.dtype.replace("float", "int")))


@_spells("max", "min", *(pool for pool in named(Family.POOL) if "max" in pool))
def _search(call: Node, x: Tensor) -> Tensor:
    found = _again(call, _keys(x, -1 if call.op == "min" else 1, zeros_tie=False))
    if "pool" in str(call.op):  # as in TVM, a window of padding alone is the lowest finite number
        found = where(found < ~_infinity(x), found.like(~_infinity(x) + 1), found)
    return emit(relay.reinterpret, _mirrored(found), x.dtype)


@_spells("argmax", "argmin", integers=True)
def _position(call: Node, x: Tensor) -> Tensor | None:
    """TVM's own gives -1 for a row of the lowest value, and logs its expression as it compiles.

    As in ONNX Runtime, a NaN wins in first place and loses in any other.
    """
    axes = reduced_axes(call.attrs, x.rank)
    if not axes:
        return None
    extents = [extent if axis in axes else 1 for axis, extent in enumerate(x.dims)]
    count, keep = math.prod(extents), bool(call.attrs["keepdims"])
    places = counting(count) if is_free(count) else Tensor.of(np.arange(count))
    places = places.astype("int32").reshape(*extents)
    if x.is_float:
        signs = where(places < 1, places.like(1), -1).astype(x.dtype.replace("float", "int"))
        keys = _keys(x if call.op == "argmax" else x * -1, signs, zeros_tie=True)
    else:
        keys = x.astype("int8") if x.dtype == "bool" else x
        keys = keys if call.op == "argmax" else elementwise("bitwise_not", keys)
    is_narrow = np.dtype(keys.dtype).itemsize <= 2 and not is_free(count) and count <= 2**15
    wide, top = ("int32", 2**15 - 1) if is_narrow else ("int64", 2**31 - 1)
    is_last = call.attrs["select_last_index"]
    merits = places if is_last else top - places
    if "64" in keys.dtype:
        is_best = keys.equals(emit(relay.max, keys, axes, keepdims=True))
        best = emit(relay.max, where(is_best, merits, 0), axes, keepdims=keep)
    else:  # in one pass, with the key above the merit
        both = keys.astype(wide) * (top + 1) + merits.astype(wide)
        best = elementwise("bitwise_and", emit(relay.max, both, axes, keepdims=keep), top)
    return best.astype("int32") if is_last else top - best.astype("int32")


@_spells("argsort")
def _argsort(call: Node, x: Tensor) -> Tensor:
    return _again(call, _sort_keys(x))


@_spells("topk")
def _top_k(call: Node, x: Tensor) -> Tensor | list[Tensor]:
    attrs, axis = call.attrs, x.axis(call.attrs["axis"])
    _, order = emit_all(relay.topk, _sort_keys(x), attrs["k"], axis, "both", attrs["is_ascend"])
    values, indices = emit(relay.gather, x, axis, order), order.astype(str(attrs["dtype"]))
    return {"values": values, "indices": indices}.get(attrs["ret_type"]) or [values, indices]


def _sort_keys(x: Tensor) -> Tensor:
    """A NaN is the largest value. Among floats it would break the order of all others."""
    keys = _keys(x, 1, zeros_tie=True)
    return keys.astype("int32") if keys.dtype == "int16" else keys  # TVM sorts no int16


@_spells("mean", floats=False, integers=True)
def _mean(call: Node, x: Tensor) -> Tensor | None:
    """The exact mean, towards zero. TVM sums in the type of the elements."""
    if "64" not in x.dtype:
        return _again(call, x.astype("int64")).astype(x.dtype)
    axes = reduced_axes(call.attrs, x.rank)
    if not axes:
        return None
    count = math.prod(x.dims[axis] for axis in axes)
    whole, rest = (
        emit(relay.sum, part, axes, keepdims=bool(call.attrs["keepdims"]))
        for part in (x / count, elementwise("mod", x, count))
    )
    whole, rest = whole + rest / count, elementwise("mod", rest, count)
    if x.dtype == "uint64":
        return whole
    signs = elementwise("sign", whole)
    return where(signs * rest < 0, whole - signs, whole)
