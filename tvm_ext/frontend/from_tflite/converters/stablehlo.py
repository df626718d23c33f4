"""The StableHLO operators that LiteRT has kernels for, and the builtins that are cut from them."""

import math
from collections.abc import Sequence

import numpy as np
import tflite
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_tflite.converters.indexing import scattered
from tvm_ext.frontend.from_tflite.options import names_in
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import CONTROL, SELECTING, Walk, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit
from tvm_ext.support.errors import Error, Unsupported

# Each way to combine values: on two, along an axis, in a scatter, and on two booleans.
_COMBINATIONS = {
    "ADD": ("add", relay.sum, "add", "logical_or"),
    "MUL": ("multiply", relay.prod, "mul", "logical_and"),
    "MAXIMUM": ("maximum", relay.max, "max", "logical_or"),
    "MINIMUM": ("minimum", relay.min, "min", "logical_and"),
    "ALL": ("bitwise_and", relay.all, "min", "logical_and"),
    "ANY": ("bitwise_or", relay.any, "max", "logical_or"),
}
_ALIASES = {"MULTIPLY": "MUL", "AND": "ALL", "OR": "ANY"}


def _kind(operator: str, dtype: str) -> str:
    name = operator.removeprefix("STABLEHLO_").removeprefix("LOGICAL_")
    if (name := _ALIASES.get(name, name)) not in _COMBINATIONS:
        raise Unsupported(f"combining values by {operator or 'nothing'} is not supported")
    if dtype == "bool":
        return "ANY" if _COMBINATIONS[name][3] == "logical_or" else "ALL"
    return name


@converts(
    SELECTING, *(f"STABLEHLO_{op}" for op in ("ADD", "AND", "MAXIMUM", "MINIMUM", "MULTIPLY"))
)
def binary(op: Operator, a: Tensor, b: Tensor) -> Tensor:
    return _combined(op.name, a, b)


def _combined(operator: str, a: Tensor, b: Tensor) -> Tensor:
    return elementwise(_COMBINATIONS[_kind(operator, a.dtype)][3 * (a.dtype == "bool")], a, b)


@converts(SELECTING, "DILATE")
def dilate(op: Operator, x: Tensor, dilations: Tensor, value: Tensor) -> Tensor:
    return _dilated(x, dilations.ints(), value)


@converts(SELECTING, "STABLEHLO_PAD")
def pad(op: Operator, x: Tensor, value: Tensor) -> Tensor:
    spread = _dilated(x, [gap + 1 for gap in op.option("InteriorPadding", ())], value)
    edges = zip(op.option("EdgePaddingLow", ()), op.option("EdgePaddingHigh", ()), strict=True)
    return _padded(spread, list(edges), value)


def _padded(x: Tensor, edges: arrays.Pads, value: Tensor) -> Tensor:
    """A negative edge may also cut into the other side's padding."""
    x = arrays.pad(x, np.maximum(edges, 0).tolist(), value)
    return arrays.pad(x, np.minimum(edges, 0).tolist(), value)


def _dilated(x: Tensor, dilations: Sequence[int], value: Tensor) -> Tensor:
    for axis, (extent, step) in enumerate(zip(x.shape, dilations, strict=True)):
        if step < 1:
            raise Error("its dilations must be positive")
        if step > 1 and extent > 1:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            rows = x.reshape(math.prod(before), extent, 1, math.prod(after))
            rows = arrays.pad(rows, [(0, 0), (0, 0), (0, step - 1), (0, 0)], value)
            x = rows.reshape(*before, extent * step, *after).sliced({axis: slice(1 - step)})
    return x


@converts(SELECTING, "REDUCE_WINDOW")
def reduce_window(op: Operator, x: Tensor, start: Tensor, *window: Tensor) -> Tensor:
    operator = names_in(tflite.ReduceWindowFunction).get(op.option("ReduceFunction"), "")
    return _reduced(operator, x, start, *(field.ints() for field in window))


@converts(CONTROL, "STABLEHLO_REDUCE_WINDOW")
def reduce_padded_window(op: Operator, walk: Walk, x: Tensor, start: Tensor) -> list[Tensor]:
    spacing, *window = (
        op.option(name, ()) or (1,) * x.rank
        for name in ("BaseDilations", "WindowDimensions", "WindowStrides", "WindowDilations")
    )
    edges = np.reshape(op.option("Padding", ()) or (0, 0) * x.rank, (-1, 2)).tolist()
    x = _padded(_dilated(x, spacing, start), edges, start)
    operator = " and ".join(walk.operators(op.option("BodySubgraphIndex")))
    return [_reduced(operator, x, start, *window)]


def _reduced(operator: str, x: Tensor, start: Tensor, *window: Sequence[int]) -> Tensor:
    """One axis after the other."""
    reduction = _COMBINATIONS[_kind(operator, x.dtype)][1]
    for axis, (extent, taps, stride, dilation) in enumerate(zip(x.shape, *window, strict=True)):
        if min(taps, stride, dilation) < 1:
            raise Error("its window, strides and dilations must be positive")
        firsts = arrays.arange(max(extent - (taps - 1) * dilation, 0))[::stride]
        limits.check_shape([len(firsts), taps], elements=limits.MADE_ELEMENTS)
        if taps == 1 or not len(firsts):
            x = x.sliced({axis: slice(0, len(firsts) * stride, stride)})
        else:
            windows = arrays.take(x, firsts[:, None] + np.arange(taps) * dilation, axis)
            x = emit(reduction, windows, axis + 1)
    return _combined(operator, x, start.reshape())


@converts(SELECTING, "STABLEHLO_GATHER")
def gather(op: Operator, x: Tensor, indices: Tensor) -> Tensor:
    """Each start is moved so that its slice fits."""
    sizes, collapsed = op.option("SliceSizes", ()), op.option("CollapsedSliceDims", ())
    slices = _Slices(op, indices, "StartIndexMap", op.option("OffsetDims", ()))
    extents = {axis: size for axis, size in enumerate(sizes) if axis not in collapsed}
    places = indices.like(0)
    for axis, (extent, size) in enumerate(zip(x.shape, sizes, strict=True)):
        places = places * extent + slices.start(axis).clip(0, extent - size)
        places += slices.offsets(axis, extents)
    return arrays.take(x.reshape(-1), arrays.broadcast(places, slices.batch_shape), 0)


@converts(CONTROL, "STABLEHLO_SCATTER")
def scatter(op: Operator, walk: Walk, x: Tensor, indices: Tensor, updates: Tensor) -> list[Tensor]:
    window_axes, inserted = op.option("UpdateWindowDims", ()), op.option("InsertedWindowDims", ())
    slices = _Slices(op, indices, "ScatterDimsToOperandDims", window_axes)
    spanned = [axis for axis in range(x.rank) if axis not in inserted]
    extents = {axis: updates.shape[at] for axis, at in zip(spanned, window_axes, strict=True)}
    coordinates = [
        arrays.broadcast(slices.start(axis) + slices.offsets(axis, extents), updates.shape)
        for axis in range(x.rank)
    ]
    operator = " and ".join(walk.operators(op.option("UpdateComputationSubgraphIndex")))
    mode = _COMBINATIONS[_kind(operator, x.dtype)][2] if operator else "update"
    return [scattered(x, coordinates, updates, mode)]


class _Slices:
    """The coordinates of many slices, with the axes of the tensor that holds the slices."""

    def __init__(self, op: Operator, indices: Tensor, mapping: str, window: Sequence[int]) -> None:
        vector_axis = op.option("IndexVectorDim")
        starts = [indices] if vector_axis == indices.rank else arrays.unstack(indices, vector_axis)
        starts = [arrays.unsqueeze(start, window) for start in starts]
        self._starts = dict(zip(op.option(mapping, ()), starts, strict=True))
        self._window, self._like = list(window), starts[0]
        self.batch_shape = starts[0].shape

    def start(self, axis: int) -> Tensor:
        return self._starts.get(axis) or self._like.like(0)

    def offsets(self, axis: int, extents: dict[int, int]) -> Tensor:
        """`extents` has the axes that the slices span, in order."""
        if axis not in extents:
            return self._like.like(0)
        steps = self._like.like(arrays.arange(extents[axis]))
        return steps.along(self._window[list(extents).index(axis)], self._like)
