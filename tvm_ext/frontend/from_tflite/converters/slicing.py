"""Slices. The data may say where one starts, as long as its length is fixed."""

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import SELECTING, converts
from tvm_ext.ir import assumptions
from tvm_ext.ir.builder import Tensor
from tvm_ext.support.errors import Error, Unsupported


def _entry(vector: Tensor, position: int) -> Tensor:
    return vector.sliced({0: slice(position, position + 1)})


def _run_from(x: Tensor, axis: int, start: Tensor, count: int) -> Tensor:
    """The start is moved so that the run fits."""
    if not 0 <= count <= x.shape[axis]:
        raise Unsupported("the shape of its result depends on the data, which is not supported")
    first = arrays.wrapped(start, x.shape[axis]).clip(0, x.shape[axis] - count)
    return arrays.take(x, first + arrays.arange(count), axis)


@converts(SELECTING, "SLICE")
def slice_(op: Operator, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    if begin.known is None:
        for axis, (extent, count) in enumerate(zip(x.shape, size.ints(), strict=True)):
            x = x if count == extent else _run_from(x, axis, _entry(begin, axis), count)
        return x
    slices = {}
    for axis, (extent, start, count) in enumerate(
        zip(x.shape, begin.ints(), size.ints(), strict=True)
    ):
        slices[axis] = slice(start, extent if count == -1 else start + count)
        stop = slices[axis].stop
        if any(map(assumptions.is_negative, (start, stop - start, extent - stop))):
            raise Error(f"{count} values from {start} on lie outside an axis of {extent}")
    return x.sliced(slices)


@converts(SELECTING, "STRIDED_SLICE")
def strided_slice(op: Operator, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    def has(mask: str, position: int) -> bool:
        return bool(op.option(f"{mask}Mask") >> position & 1)

    index: list = []
    steps, is_length = strides.ints(), op.option("Offset")
    for position, step in enumerate(steps):
        ellipsis, new, shrink, from_start, to_end = (
            has(mask, position) for mask in ("Ellipsis", "NewAxis", "ShrinkAxis", "Begin", "End")
        )
        if ellipsis or new:
            index.append(... if ellipsis else None)
            continue
        later = sum(not has("NewAxis", i) for i in range(position, len(steps)))
        axis = -later if ... in index else len(index) - index.count(None)
        stop = None if to_end or shrink else _entry(end, position).ints()[0]
        first = _entry(begin, position)
        if first.known is None and not from_start:
            count = 1 if shrink else stop if is_length and step > 0 and stop is not None else -1
            x, first = _run_from(x, axis, first, count), first.like(0)
        start = None if from_start else first.ints()[0]
        if is_length and stop is not None:  # from where the slice really starts
            stop += slice(start, None, step).indices(x.shape[axis])[0]
            if not -1 <= stop <= x.shape[axis]:  # LiteRT would read past the tensor
                raise Error(f"its end lies outside an axis of {x.shape[axis]}")
            stop = stop if stop >= 0 else None
        index.append((start or 0) if shrink else slice(start, stop, step))
    return _indexed(x, index)


def _indexed(x: Tensor, index: list) -> Tensor:
    """NumPy's `x[index]`, for numbers, slices, None and an ellipsis."""
    if ... not in index:
        index = [*index, ...]
    at, spare = index.index(...), x.rank - sum(part is not None for part in index) + 1
    if spare < 0:
        raise Error(f"it slices more axes than a tensor of shape {x.shape} has")
    index = [*index[:at], *[slice(None)] * spare, *index[at + 1 :]]
    kept = [part for part in index if part is not None]
    slices = [part if isinstance(part, slice) else slice(part, part + 1 or None) for part in kept]
    y, shape = x.sliced(dict(enumerate(slices))), []
    extents = iter(y.shape)
    for part in index:
        extent = 1 if part is None else next(extents)
        if isinstance(part, slice | None):
            shape.append(extent)
        elif not assumptions.equate(extent, 1):
            raise Error(f"the index {part} lies outside a tensor of shape {x.shape}")
    return y.reshape(*shape)
