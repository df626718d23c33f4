"""Convolutions and pools along free axes, spelled with slices, sums and matrix products.

The kernels for windows lay their loops out around the edges of an image, so they need its size.
These forms work with the channels last, where neighbouring layers' transposes cancel.
"""

import functools
import itertools
import math
from collections.abc import Iterator

from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.ir import assumptions
from tvm_ext.ir.builder import Tensor, elementwise, emit
from tvm_ext.ir.index_map import Run
from tvm_ext.ir.sizes import FreeExtent, is_free
from tvm_ext.ir.windows import Window
from tvm_ext.support.errors import Error

_MOST_SLICES = 32  # of a convolution's input; more taps are gathered by their positions


def is_unfolded(window: Window) -> bool:
    """Whether the window needs these forms. Raises for the size of an image in a library."""
    free = [axis.size for axis in window if is_free(axis.size)]
    if not free:
        return False
    if free[1:] and assumptions.current().bounds is not None:
        raise FreeExtent(*free)  # listed shapes are several times faster
    if any(not is_free(padding) and padding < 0 for padding in window.padding):
        raise Error("its pads must not be negative")
    for axis in window:
        assumptions.require(axis.outputs)
    return True


def convolve(x: Tensor, weight: Tensor, window: Window, groups: int, out_dtype: str) -> Tensor:
    """The channels of `x` and of the result are last; the weight is (outputs, inputs, *taps)."""
    units, channels = weight.shape[:2]
    x, weight = _padded(x, window, 0), weight.moveaxis(1, -1)
    if channels == 1 and groups > 1:
        factors = arrays.unstack(weight.reshape(groups, -1, window.taps), 2)
        pairs = zip(_taps(x, window), factors, strict=True)
        wide = out_dtype or x.dtype
        terms = [arrays.unsqueeze(t.astype(wide), [-1]) * w.astype(wide) for t, w in pairs]
        return sum(terms[1:], terms[0]).reshape(*terms[0].shape[:-2], units)
    pairs = zip(
        arrays.split(x, [channels] * groups, -1),
        arrays.unstack(weight.reshape(groups, units // groups, -1), 0),
        strict=True,
    )
    parts = [arrays.dense(_patches(part, window), w, out_dtype=out_dtype) for part, w in pairs]
    return arrays.concatenate(parts, -1)


def pool(kind: str, x: Tensor, window: Window, *, count_include_pad: bool = False) -> Tensor:
    """The "max" or "avg" of each window. The channels are last."""

    def combined(op: str, values: Tensor, fill: float) -> Tensor:
        taps = _taps(_padded(values, window, fill), window)
        return functools.reduce(functools.partial(elementwise, op), taps)

    if not x.is_float:
        raise FreeExtent(*(axis.size for axis in window))
    for axis in window:  # runtimes differ on what is left of a first window that does not fit
        assumptions.require(axis.outputs - 1)
    if kind == "max":
        return combined("maximum", x, -math.inf)
    if count_include_pad or not any(padding != 0 for padding in window.padding):
        return combined("add", x, 0) / window.taps
    ones = arrays.broadcast(x.like(1), (1, *x.shape[1:-1], 1))
    return combined("add", x, 0) / combined("add", ones, 0)


def _padded(x: Tensor, window: Window, fill: float) -> Tensor:
    return arrays.padded_by_joins(x, [(0, 0), *((a.before, a.after) for a in window)], fill)


def _taps(padded: Tensor, window: Window) -> Iterator[Tensor]:
    """What each tap reads, over all the outputs."""
    batch, channels = Run(0, padded.shape[0]), Run(0, padded.shape[-1])
    limits.steps(window.taps)
    for taps in itertools.product(*map(range, window.kernel)):
        pairs = zip(window, taps, strict=True)
        runs = [Run(tap * axis.dilation, axis.outputs, axis.stride) for axis, tap in pairs]
        yield padded.along_runs([batch, *runs, channels])


def _patches(padded: Tensor, window: Window) -> Tensor:
    """For each output, the channels under all its taps."""
    if window.taps <= _MOST_SLICES:
        return arrays.concatenate(list(_taps(padded, window)), -1)
    x, rank = padded, len(window)
    for number, axis in reversed(list(enumerate(window, 1))):
        starts = arrays.positions(axis.outputs).reshape(-1, 1) * axis.stride
        x = emit(relay.take, x, starts + arrays.arange(axis.taps) * axis.dilation, axis=number)
    x = x.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1)
    return x.reshape(*x.shape[: rank + 1], window.taps * padded.shape[-1])
