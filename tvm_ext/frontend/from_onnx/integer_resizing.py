"""Interpolating integers with ONNX Runtime's bits. It has three ways, by layout and mode."""

import functools
import itertools
import operator
from collections.abc import Mapping

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.interpolation import unfused
from tvm_ext.ir.builder import Tensor, emit

_LINEAR_BITS = 10
_FILTER_BITS = 22


def linear(x: Tensor, sources: Mapping[int, np.ndarray]) -> Tensor:
    """Truncated. Bytes with their channels last are weighed in fixed point, others in float32."""
    has_channels_last = x.rank == 4 and 1 in sources
    is_fixed = has_channels_last and np.dtype(x.dtype).itemsize == 1
    image = (1, 2) if has_channels_last else range(2 * (x.rank > 3), x.rank)
    at = {axis: arrays.arange(x.shape[axis]).astype("float32") for axis in image} | dict(sources)
    sides = [_sides(x, axis, at[axis], is_fixed) for axis in sorted(at)]
    terms = []
    for corner in itertools.product(*sides):
        y, weight = x, np.ones((), "int32" if is_fixed else "float32")
        for axis, pixels, weights in reversed(corner):
            y, weight = arrays.take(y, pixels, axis), weight * weights
        term = y.astype(weight.dtype.name) * weight
        terms.append(term if is_fixed else unfused(term))
    total = functools.reduce(operator.add, terms)
    return (total / 2 ** (_LINEAR_BITS * len(at)) if is_fixed else total).astype(x.dtype)


def _sides(
    x: Tensor, axis: int, at: np.ndarray, is_fixed: bool
) -> list[tuple[int, np.ndarray, np.ndarray]]:
    last = x.shape[axis] - 1
    at = at.clip(0, last)
    below = np.floor(at)
    fractions = np.where(below == last, 0.5, np.stack([below + 1 - at, at - below]))
    if is_fixed:
        above = (fractions[1] * 2**_LINEAR_BITS).astype("int32")
        fractions = np.stack([2**_LINEAR_BITS - above, above])
    shaped = fractions.reshape(2, -1, *[1] * (x.rank - 1 - axis))
    return [(axis, np.minimum(below + side, last), shaped[side]) for side in (0, 1)]


def filtered(x: Tensor, axis: int, taps: np.ndarray, weights: np.ndarray) -> Tensor:
    """One axis of an antialiased resize of bytes, rounded as in Pillow."""
    scaled = weights.astype("float64") * 2**_FILTER_BITS
    scaled = np.trunc(scaled + np.sign(scaled) / 2).reshape(
        *weights.shape, *[1] * (x.rank - 1 - axis)
    )
    sums = emit(relay.sum, arrays.take(x, taps, axis).astype("int32") * scaled, axis + 1)
    return ((sums + 2 ** (_FILTER_BITS - 1)) >> _FILTER_BITS).saturated(x.dtype)
