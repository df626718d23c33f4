"""NumPy-like operations on tensors, which both importers use. Each checks its operands."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.frontend import limits
from tvm_ext.ir import assumptions
from tvm_ext.ir.builder import (
    Tensor,
    counting,
    elementwise,
    emit,
    emit_all,
    empty,
    where,
)
from tvm_ext.ir.graph import DYNAMIC
from tvm_ext.ir.quantized_arrays import as_stored
from tvm_ext.ir.sizes import exact_quotient, is_free
from tvm_ext.support.errors import Error

Pads = Sequence[tuple[int, int]]


def arange(count: int) -> np.ndarray:
    limits.check_shape([count], elements=limits.MADE_ELEMENTS)
    return np.arange(count)


def positions(count: int) -> Tensor:
    """`arange` as an int64 tensor, for a count that may be free."""
    return counting(count) if is_free(count) else Tensor.of(arange(count), "int64")


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    limits.check_shape(shape)
    wanted = assumptions.broadcast_shapes(x.shape, shape)
    if math.prod(wanted) == x.size:
        return x.reshape(*wanted)
    if 0 in wanted:
        return empty(wanted, x.dtype)
    return x.broadcast_to(wanted)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = parts[0].axis(axis)
    filled = [part for part in parts if 0 not in part.dims] or list(parts)
    for part in filled[1:] if any(part.is_free for part in filled) else ():
        for other, pair in enumerate(zip(part.shape, filled[0].shape, strict=True)):
            if other != axis and not assumptions.equate(*pair):
                raise Error(f"tensors of shapes {filled[0].shape} and {part.shape} do not join")
    return filled[0] if len(filled) == 1 else emit(relay.concatenate, filled, axis)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate([unsqueeze(part, [axis]) for part in parts], axis)


def split(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    axis = x.axis(axis)
    if not assumptions.equate(sum(sizes), x.shape[axis]) or any(
        map(assumptions.is_negative, sizes)
    ):
        raise Error(f"an axis of {x.shape[axis]} cannot be split into {list(sizes)}")
    starts = [0, *itertools.accumulate(sizes)]
    if 0 in sizes or len(sizes) == 1 or x.known is not None or x.is_free:
        return [x.sliced({axis: slice(*starts[i : i + 2])}) for i in range(len(sizes))]
    return emit_all(relay.split, x, len(sizes) if len(set(sizes)) == 1 else starts[1:-1], axis)


def unstack(x: Tensor, axis: int) -> list[Tensor]:
    sizes = [1 for _ in limits.steps(x.shape[x.axis(axis)])]
    return [squeeze(part, [axis]) for part in split(x, sizes, axis)]


def squeeze(x: Tensor, axes: Sequence[int] | None) -> Tensor:
    if axes is None:
        for extent in filter(is_free, x.shape):  # at a length of 1 the rank would change
            assumptions.require(extent - 2)
        axes = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    dropped = sorted({x.axis(axis) for axis in axes})
    if x.is_dynamic:
        return emit(relay.squeeze, x, dropped)
    return x.reshape(*(extent for axis, extent in enumerate(x.shape) if axis not in dropped))


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    result = Tensor(None, [1] * (x.rank + len(axes)), x.dtype)
    for axis in sorted(result.axis(axis) for axis in axes):
        if x.is_dynamic:
            x = emit(relay.expand_dims, x, axis)
        else:
            x = x.reshape(*x.shape[:axis], 1, *x.shape[axis:])
    return x


def take(x: Tensor, indices: Tensor | np.ndarray, axis: int) -> Tensor:
    """Negative indices count from the end. Those out of range at run time are clamped."""
    axis = x.axis(axis)
    extent = x.dims[axis]
    if not isinstance(indices, Tensor):
        indices = Tensor.of(indices, "int32")
    if extent == DYNAMIC:
        return emit(relay.take, x, indices, axis=axis, mode="wrap")
    if indices.known is not None and indices.size == 1 and (x.is_free or indices.sizes is not None):
        (index,) = indices.ints()
        index += extent * assumptions.is_negative(index)
        for room in (index, extent - 1 - index):
            assumptions.require(room)
        part = x.sliced({axis: slice(index, index + 1)})
        return part.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if is_free(extent) and exact_quotient(indices.size, extent) is None:
        assumptions.require(extent - 1)  # there must be something to clamp to
    if indices.array is None or is_free(extent):
        indices = where(indices < 0, indices + extent, indices)
    elif ((indices.array < -extent) | (indices.array >= extent)).any():
        raise Error(f"an index lies outside an axis of {extent}")
    else:
        indices = Tensor.of(indices.array % max(extent, 1), "int32")
    return emit(relay.take, as_stored(x, indices), indices, axis=axis)


def wrapped(indices: Tensor, extent: Any) -> Tensor:
    """Indices that may count from the end, as such from the start, and clamped to the axis."""
    forward = where(indices < 0, indices + extent, indices)
    return elementwise("maximum", elementwise("minimum", forward, extent - 1), 0)


def flat_indices(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """Coordinates along the last axis, as positions in a flattened tensor of this shape."""
    if not shape:
        return broadcast(indices.like(0), indices.shape[:-1])
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return emit(relay.sum, wrapped(indices, np.array(shape)) * strides, indices.rank - 1)


def gather_nd(x: Tensor, indices: Tensor, batches: int = 0) -> Tensor:
    indexed = batches + indices.shape[-1]
    if not 0 <= batches <= indexed <= x.rank or indices.shape[:batches] != x.shape[:batches]:
        raise Error(f"indices of shape {indices.shape} do not fit a tensor of shape {x.shape}")
    rows = flat_indices(indices, x.shape[batches:indexed])
    if batches:
        starts = positions(math.prod(x.shape[:batches])) * math.prod(x.shape[batches:indexed])
        rows += starts.astype(rows.dtype).reshape(*x.shape[:batches], *[1] * (rows.rank - batches))
    return emit(relay.take, x.reshape(-1, *x.shape[indexed:]), rows, axis=0)


def argwhere(x: Tensor) -> Tensor:
    """A row of coordinates for each value that is not zero. Their number is known at run time."""
    x = x if x.rank else x.reshape(1)
    if x.array is not None:
        return Tensor.of(np.argwhere(x.array), "int64")
    return emit(relay.argwhere, x.astype("bool")).astype("int64")


def one_hot(indices: Tensor, depth: int, axis: int, on: Tensor, off: Tensor) -> Tensor:
    spread = unsqueeze(indices, [axis])
    return where(spread.equals(positions(depth).astype(indices.dtype).along(axis, spread)), on, off)


def pad(x: Tensor, pads: Pads, value: Any = 0, mode: str = "constant") -> Tensor:
    """NumPy's `pad`. Negative amounts crop."""
    if len(pads) != x.rank:
        raise Error(f"{len(pads)} pairs of pads do not fit a tensor with {x.rank} axes")
    shape = [extent + sum(pair) for extent, pair in zip(x.shape, pads, strict=True)]
    limits.check_shape(shape)
    if mode == "constant" and is_free(*itertools.chain(*pads)):
        return padded_by_joins(x, pads, value)
    crops = [slice(max(-before, 0), min(after, 0) or None) for before, after in pads]
    x = x.sliced(dict(enumerate(crops)))
    pads = [(max(before, 0), max(after, 0)) for before, after in pads]
    if mode == "constant":
        fill = x.like(value).reshape()
        if not x.size:
            return broadcast(fill, shape)
        return emit(relay.nn.pad, x, pads, fill) if np.any(pads) else x
    for axis, pair in enumerate(pads):
        if any(pair) and is_free(x.shape[axis]):
            x = _padded_from_ends(x, axis, *pair, mode)
        elif any(pair):
            limits.check_shape([sum(pair)], elements=limits.MADE_ELEMENTS)
            x = take(x, np.pad(arange(x.shape[axis]), pair, mode), axis)  # type: ignore[call-overload]
    return x


def padded_by_joins(x: Tensor, pads: Pads, value: Any) -> Tensor:
    """Unlike `nn.pad`, this takes amounts that depend on a length. None may be negative."""
    for axis, pair in enumerate(pads):
        for count in pair:
            assumptions.require(count)
        shapes = ((*x.shape[:axis], count, *x.shape[axis + 1 :]) for count in pair)
        first, last = (broadcast(x.like(value).reshape(), shape) for shape in shapes)
        x = concatenate([first, x, last], axis)
    return x


def _padded_from_ends(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """Along a free axis, which has to be long enough to serve each side in one piece."""
    limits.check_shape([before + after], elements=limits.MADE_ELEMENTS)
    reach = 1 if mode == "edge" else max(before, after) + (mode == "reflect")
    assumptions.require(x.shape[axis] - reach)
    ends = np.pad(np.r_[:reach, -reach:0], (before, after), mode)  # type: ignore[call-overload]
    first, last = (take(x, part, axis) for part in (ends[:before], ends[len(ends) - after :]))
    return concatenate([first, x, last], axis)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str = "") -> Tensor:
    """`x @ weight.T + bias`, over the last axis of `x`."""
    units, depth = weight.shape
    if not assumptions.equate(x.shape[-1], depth):
        raise Error(f"rows of {x.shape[-1]} values cannot be multiplied with rows of {depth}")
    rows = x.reshape(math.prod(x.shape[:-1]), depth)
    if depth:
        product = emit(relay.nn.dense, rows, as_stored(weight, rows), units, out_dtype)
    else:
        product = broadcast(Tensor.of(0, out_dtype or x.dtype), (rows.shape[0], units))
    return (product if bias is None else product + bias).reshape(*x.shape[:-1], units)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `matmul`. A right side without batches is never broadcast."""
    if b.rank == 1:
        return squeeze(dense(a, b.reshape(1, -1)), [-1])
    if b.rank == 2:
        return dense(a, b.transpose(1, 0))
    if a.rank == 1:
        return squeeze(matmul(a.reshape(1, -1), b), [-2])
    batch = assumptions.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = (*batch, a.shape[-2], b.shape[-1])
    if not a.shape[-1] + b.shape[-2]:
        return broadcast(a.like(0), result)
    if b.array is not None and math.prod(b.shape[:-2]) == 1:
        return matmul(a, b.reshape(*b.shape[-2:])).reshape(*result)
    if not assumptions.equate(a.shape[-1], b.shape[-2]):
        raise Error(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    left, right = (
        broadcast(side, (*batch, 1, 1)).reshape(math.prod(batch), *side.shape[-2:])
        for side in (a, b)
    )
    # x86 has a schedule only for a transposed right side.
    return emit(relay.nn.batch_matmul, left, right.transpose(0, 2, 1)).reshape(*result)


def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    if approximate:
        gate = elementwise("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        gate = elementwise("erf", x * math.sqrt(0.5))
    return x * (gate * 0.5 + 0.5)


def hard_swish(x: Tensor) -> Tensor:
    return x * (x * (1 / 6) + 0.5).clip(0, 1)


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """`nn.prelu` where the slope varies along one axis at most."""
    shape = (1,) * (x.rank - slope.rank) + slope.shape
    varying = [axis for axis, extent in enumerate(shape) if extent != 1]
    if x.is_float and len(shape) == x.rank:
        if not varying and slope.array is not None:
            return emit(relay.nn.leaky_relu, x, float(slope.array.item()))
        if len(varying) == 1 and x.dims[varying[0]] == slope.size:
            return emit(relay.nn.prelu, x, slope.reshape(-1), axis=varying[0])
    return where(x < 0, x * slope, x)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - emit(relay.max, x, axis, keepdims=True)
    return shifted - elementwise(
        "log", emit(relay.sum, elementwise("exp", shifted), axis, keepdims=True)
    )


def harmless_division(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Operands with the same quotient and remainder that cannot trap. A divisor of 0 becomes 1."""
    is_safe = b.array is not None and not np.isin(b.array, (0, -1)).any()
    if b.is_float or is_safe or (a.known is not None and b.sizes is not None):
        return a, b
    b = where(b.equals(0), b.like(1), b)
    if b.dtype.startswith("int"):  # -1 would trap on the lowest integer
        return where(b.equals(-1), -a, a), where(b.equals(-1), b.like(1), b)
    return a, b


def floor_mod(a: Tensor, b: Tensor) -> Tensor:
    remainder = elementwise("mod", a, b)
    signs_differ = where(b < 0, remainder > 0, remainder < 0)
    return where(signs_differ, remainder + b, remainder)


def cumulate(
    scan: Callable[..., relay.Expr], x: Tensor, axis: int, *, exclusive: bool, reverse: bool
) -> Tensor:
    flipped = [axis] if reverse else []
    return emit(scan, x.flip(*flipped), x.axis(axis), exclusive=exclusive).flip(*flipped)


def top_k(x: Tensor, count: int, axis: int, *, largest: bool) -> tuple[Tensor, Tensor]:
    """The values, and their int64 indices."""
    axis = x.axis(axis)
    if is_free(x.shape[axis]):
        assumptions.require(x.shape[axis] - count)
    if count < 1 or not (is_free(x.shape[axis]) or count <= x.shape[axis]):
        raise Error(f"it cannot take {count} of {x.shape[axis]} values")
    # TVM's runtime sorts no narrow and no unsigned integers.
    if x.dtype == "uint64":
        keys = elementwise("bitwise_xor", x.astype("int64"), -(2**63))
    else:
        keys = x if x.is_float else x.astype("int64")
    values, indices = emit_all(relay.topk, keys, count, axis, is_ascend=not largest, dtype="int64")
    return values if keys is x else emit(relay.gather, x, axis, indices), indices


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    shape = tuple(extent * count for extent, count in zip(x.shape, repeats, strict=True))
    limits.check_shape(shape)
    if 0 in shape:
        return empty(shape, x.dtype)
    if is_free(*shape):
        spaced = x.reshape(*(n for extent in x.shape for n in (1, extent)))
        return broadcast(spaced, [n for count in repeats for n in (count, 1)]).reshape(*shape)
    return x if shape == x.shape else emit(relay.tile, x, repeats)


def progression(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    if start.sizes is not None or limit.sizes is not None:
        (first,), (last,), step = start.ints(), limit.ints(), delta.value.item()
        count = assumptions.greatest(-((first - last) // step), 0)
        return (positions(count) * step + first).astype(start.dtype)
    first, last, step = (operand.value.item() for operand in (start, limit, delta))
    count = math.ceil((last - first) / step) if start.is_float else -((first - last) // step)
    return Tensor.of(first + arange(max(count, 0)) * step, start.dtype)
