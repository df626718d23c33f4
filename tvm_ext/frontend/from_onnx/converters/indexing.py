"""Gathering and scattering. An index that is out of range at run time is clamped."""

import math

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    emit,
    where,
)
from tvm_ext.support.errors import Error

_COMBINATIONS = {"none": "update", "add": "add", "mul": "mul", "max": "max", "min": "min"}


def _check_within(indices: Tensor, x: Tensor, axis: int) -> None:
    if indices.rank != x.rank or any(
        indices.shape[other] > x.shape[other] for other in range(x.rank) if other != axis
    ):
        raise Error(f"indices of shape {indices.shape} do not fit a tensor of shape {x.shape}")


@converts("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = x.axis(node["axis"])
    _check_within(indices, x, axis)
    x = x.sliced({a: slice(n) for a, n in enumerate(indices.shape) if a != axis})
    return emit(relay.gather, x, axis, arrays.wrapped(indices, x.shape[axis]))


@converts("GatherND", "com.microsoft.GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return arrays.gather_nd(x, indices, node.get("batch_dims", 0))


def _scatter(node: Node, rows: Tensor, positions: Tensor, updates: Tensor) -> Tensor:
    if not updates.size:
        return rows
    updates, positions = updates.reshape(positions.size, *rows.shape[1:]), positions.reshape(1, -1)
    if node.get("reduction") != "mean":
        mode = node.choice("reduction", _COMBINATIONS, "none")
        if rows.dtype == "bool" and mode == "add":  # TVM's sum of one bit wraps
            mode = "max"
        return emit(relay.scatter_nd, rows, positions, updates, mode)
    ones = (arrays.broadcast(Tensor.of(1, "int64"), y.shape[:1]) for y in (rows, updates))
    counts = _added(positions, *ones).along(0, rows)
    if rows.is_float:
        sums = _added(positions, rows.astype("float64"), updates.astype("float64"))
        return (sums / counts.astype("float64")).astype(rows.dtype)
    # The quotients and the remainders are summed apart, so that neither sum overflows.
    wide = "uint64" if rows.dtype == "uint64" else "int64"
    counts, values = counts.astype(wide), (rows.astype(wide), updates.astype(wide))
    divisors = counts, arrays.take(counts, positions.reshape(-1), 0)
    whole, rest = (
        _added(positions, *(elementwise(op, *pair) for pair in zip(values, divisors, strict=True)))
        for op in ("divide", "mod")
    )
    return (whole + elementwise("floor_divide", rest, counts)).astype(rows.dtype)


def _added(positions: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    return emit(relay.scatter_nd, rows, positions, updates, "add")


@converts("Scatter", "ScatterElements")
def scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = x.axis(node["axis"])
    _check_within(indices, x, axis)
    positions = arrays.wrapped(indices, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
    for other in (a for a in range(x.rank) if a != axis):
        offsets = arrays.positions(indices.shape[other]) * math.prod(x.shape[other + 1 :])
        positions += offsets.astype(indices.dtype).along(other, x)
    return _scatter(node, x.reshape(-1), positions, updates).reshape(*x.shape)


@converts("ScatterND")
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    indexed = indices.shape[-1]
    rows = x.reshape(math.prod(x.shape[:indexed]), math.prod(x.shape[indexed:]))
    positions = arrays.flat_indices(indices, x.shape[:indexed])
    return _scatter(node, rows, positions, updates).reshape(*x.shape)


@converts("TensorScatter")
def tensor_scatter(
    node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None
) -> Tensor:
    axis = cache.axis(node["axis"])
    offsets = Tensor.of(arrays.arange(cache.shape[axis])).along(axis, cache)
    if starts:
        offsets -= starts.along(0, cache)
    if node.choice("mode", {"linear": False, "circular": True}):
        offsets = arrays.floor_mod(offsets, offsets.like(cache.shape[axis]))
    offsets = arrays.broadcast(offsets, cache.shape)
    fresh = emit(relay.gather, update, axis, arrays.wrapped(offsets, update.shape[axis]))
    written = elementwise("logical_and", offsets > -1, offsets < update.shape[axis])
    return where(written, fresh, cache)


@converts("OneHot")
def one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    count, indices = int(depth.value.item()), indices.astype("int64")
    indices = where(indices < 0, indices + count, indices)
    off, on = arrays.unstack(values, 0)
    return arrays.one_hot(indices, count, node["axis"], on, off)


@converts("NonZero")
def non_zero(node: Node, x: Tensor) -> Tensor:
    return arrays.argwhere(x).transpose(1, 0)


@converts("Compress")
def compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    if condition.array is None:
        kept = arrays.squeeze(emit(relay.argwhere, condition), [1])
    else:
        kept = Tensor.of(np.flatnonzero(condition.array))
    return arrays.take(x if "axis" in node.attrs else x.reshape(-1), kept, node.get("axis", 0))


@converts("ReverseSequence")
def reverse_sequence(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    time, batch = x.axis(node["time_axis"]), x.axis(node["batch_axis"])
    if time == batch or lengths.shape != (x.shape[batch],):
        raise Error(f"lengths of shape {lengths.shape} do not fit a tensor of shape {x.shape}")
    return emit(relay.reverse_sequence, x, lengths.clip(0, x.shape[time]), time, batch)
