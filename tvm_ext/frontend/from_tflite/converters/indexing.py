"""Operators that write to, or read from, places that other tensors name.

LiteRT fails on an index that is out of range. Here reads are clamped, and writes are dropped.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_tflite import scales
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import SELECTING, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, where
from tvm_ext.support.errors import Error, Unsupported

_SEGMENT_MODES = {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}


def scattered(x: Tensor, coordinates: Sequence[Tensor], updates: Tensor, mode: str) -> Tensor:
    """`x` with the updates applied in order, at these coordinates along its first axes."""
    if not updates.size or not x.size:
        return x
    if x.dtype == "bool":
        mode = {"add": "max", "mul": "min"}.get(mode, mode)
        return scattered(x.astype("uint8"), coordinates, updates.astype("uint8"), mode) > 0
    count, places = math.prod(x.shape[: len(coordinates)]), Tensor.of(0, "int64")
    is_inside = Tensor.of(True)
    for at, extent in zip(coordinates, x.shape, strict=False):
        places = places * extent + at.astype("int64")
        is_inside = elementwise("logical_and", is_inside, at.clip(0, extent - 1).equals(at))
    places = where(is_inside, places, count).reshape(1, -1)  # a spare row takes the rest
    rows = x.reshape(count, -1)
    rows = rows.resize((count + 1, rows.shape[1]))
    rows = emit(relay.scatter_nd, rows, places, updates.reshape(places.size, rows.shape[1]), mode)
    return rows.sliced({0: slice(count)}).reshape(*x.shape)


@converts(SELECTING, "SCATTER_ND")
def scatter(op: Operator, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    zeros = arrays.broadcast(updates.like(0), shape.ints())
    return scattered(zeros, arrays.unstack(indices, -1), updates, "add")


@converts(SELECTING, "SPARSE_TO_DENSE")
def sparse_to_dense(
    op: Operator, indices: Tensor, shape: Tensor, values: Tensor, default: Tensor
) -> Tensor:
    indices = indices.reshape(-1, shape.size)
    values = arrays.broadcast(values, indices.shape[:1])
    filled = arrays.broadcast(default.reshape(), shape.ints())
    return scattered(filled, arrays.unstack(indices, 1), values, "update")


@converts(SELECTING, "SEGMENT_SUM", *(f"UNSORTED_SEGMENT_{kind}" for kind in _SEGMENT_MODES))
def segments(op: Operator, x: Tensor, ids: Tensor, count: Tensor | None = None) -> Tensor:
    mode = _SEGMENT_MODES[op.name.rpartition("_")[2]]
    if not count and ids.array is None:
        raise Unsupported("the shape of its result depends on the data, which is not supported")
    length = count.value.item() if count else max(ids.ints(), default=-1) + 1
    info: Any = np.finfo(x.dtype) if x.is_float else np.iinfo(x.dtype)
    start = x.like({"add": 0, "mul": 1, "max": info.min, "min": info.max}[mode])
    return scattered(arrays.broadcast(start, (length, *x.shape[ids.rank :])), [ids], x, mode)


@converts(SELECTING, "DYNAMIC_UPDATE_SLICE")
def update_slice(op: Operator, x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """The start is moved so that the update fits."""
    if x.rank != update.rank or any(np.greater(update.shape, x.shape)):
        raise Error(f"an update of shape {update.shape} does not fit {x.shape}")
    if not update.size:
        return x
    is_written = Tensor.of(True)
    for axis, start in enumerate(arrays.unstack(starts, 0)):
        if room := x.shape[axis] - (length := update.shape[axis]):
            offsets = start.like(arrays.arange(x.shape[axis])) - start.clip(0, room)
            inside = offsets.clip(0, length - 1)
            update = update if length == 1 else arrays.take(update, inside, axis)
            is_written = elementwise(
                "logical_and", is_written, inside.equals(offsets).along(axis, x)
            )
    return where(is_written, update, x)


@converts(SELECTING, "GATHER")
def gather(op: Operator, x: Tensor, indices: Tensor) -> Tensor:
    axis, batches = x.axis(op.option("Axis")), op.option("BatchDims")
    if not batches:
        return arrays.take(x, indices, axis)
    batches += indices.rank * (batches < 0)
    if not 0 <= batches <= axis or x.shape[:batches] != indices.shape[:batches]:
        raise Error(f"the first {batches} axes of {x.shape} and {indices.shape} are no batches")
    return emit(relay.take, x, indices, axis=axis, batch_dims=batches)


@converts(SELECTING, "EMBEDDING_LOOKUP")
def embedding_lookup(op: Operator, indices: Tensor, table: Tensor) -> Tensor:
    """Only the rows that are read are dequantized."""
    slot, rows, dtype = op.operand(1), arrays.take(table, indices, 0), op.outputs[0].dtype
    if not slot.quantization or not dtype.startswith("float"):
        return rows
    scale = Tensor.of(slot.scale)
    if scale.rank and slot.quantization.axis:
        raise Unsupported("only scales along the rows are supported")
    scale = arrays.take(scale, indices, 0).along(0, rows) if scale.rank else scale
    return (scales.steps(rows, slot, "float32") * scale).astype(dtype)


@converts(SELECTING, "EMBEDDING_LOOKUP_SPARSE")
def embedding_bags(
    op: Operator, ids: Tensor, indices: Tensor, shape: Tensor, weights: Tensor, table: Tensor
) -> Tensor:
    bags, coordinates = shape.ints()[:-1], arrays.unstack(indices, 1)[:-1]

    def summed(terms: Tensor) -> Tensor:
        zeros = arrays.broadcast(terms.like(0), (*bags, *terms.shape[1:]))
        return scattered(zeros, coordinates, terms, "add")

    weights = weights.along(0, table)
    sums, combiner = summed(arrays.take(table, ids, 0) * weights), op.option("Combiner")
    if combiner == tflite.CombinerType.SUM:
        return sums
    is_mean = combiner == tflite.CombinerType.MEAN
    divisors = summed(weights) if is_mean else elementwise("sqrt", summed(weights * weights))
    return where(summed(arrays.broadcast(sums.like(1), weights.shape)) > 0, sums / divisors, 0)


@converts(SELECTING, "HASHTABLE_LOOKUP")
def keyed_lookup(op: Operator, wanted: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
    """The rows of the sorted keys, or zeros; and which were found."""
    places = emit(relay.searchsorted, keys, wanted)
    is_found = emit(relay.take, keys, places, axis=0).equals(wanted)
    rows = emit(relay.take, values, places, axis=0)
    return [where(is_found.along(0, rows), rows, 0), is_found.astype("uint8")]


@converts(SELECTING, "BUCKETIZE")
def bucketize(op: Operator, x: Tensor) -> Tensor:
    x, boundaries = x if x.dtype == "float64" else x.astype("float32"), op.option("Boundaries", ())
    if not boundaries:
        return arrays.broadcast(Tensor.of(0, "int32"), x.shape)
    are_above = arrays.unsqueeze(x, [-1]) < boundaries
    return len(boundaries) - emit(relay.sum, are_above.astype("int32"), x.rank)


@converts(SELECTING, "WHERE")
def non_zero(op: Operator, x: Tensor) -> Tensor:
    return arrays.argwhere(x)


@converts(SELECTING, "ONE_HOT")
def one_hot(op: Operator, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    return arrays.one_hot(
        indices, depth.value.item(), op.option("Axis"), on.reshape(), off.reshape()
    )


@converts(SELECTING, "MATRIX_DIAG")
def diagonal_matrix(op: Operator, x: Tensor) -> Tensor:
    return where(_is_diagonal(x.shape[-1], x.shape[-1]), arrays.unsqueeze(x, [-1]), 0)


@converts(SELECTING, "MATRIX_SET_DIAG")
def set_diagonal(op: Operator, x: Tensor, diagonal: Tensor) -> Tensor:
    column = arrays.unsqueeze(diagonal.resize(x.shape[:-1]), [-1])
    return where(_is_diagonal(*x.shape[-2:]), column, x)


def _is_diagonal(rows: int, columns: int) -> Tensor:
    return Tensor.of(arrays.arange(rows)[:, None]).equals(arrays.arange(columns))


@converts(SELECTING, "REVERSE_SEQUENCE")
def reverse_sequence(op: Operator, x: Tensor, lengths: Tensor) -> Tensor:
    time, batch = x.axis(op.option("SeqDim")), x.axis(op.option("BatchDim"))
    steps = lengths.like(arrays.arange(x.shape[time])).along(time, x)
    ends = lengths.clip(0, x.shape[time]).along(batch, x)
    sources = where(steps < ends, ends - 1 - steps, steps)
    return emit(relay.gather, x, time, arrays.broadcast(sources, x.shape))
