"""Reading images at coordinates that the data set. No coordinate, not even NaN, reads outside."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.ir.builder import Tensor, elementwise, emit, where

_FAR = 2**30
_Numbers = TypeVar("_Numbers", Tensor, np.ndarray)


@dataclass(frozen=True)
class Taps:
    """Along one axis, the pixels that each point reads, as (tap, *points). Outside lies zero."""

    pixels: Tensor
    weights: Tensor


def unfused(x: Tensor) -> Tensor:
    """Rounded here, where the last bit counts. Passes and LLVM would merge a sum and a product."""
    return x.clip(-2 * _FAR, 2 * _FAR)


def as_index(whole: Tensor) -> Tensor:
    return where(abs(whole) < _FAR, whole, -_FAR).astype("int32")


def cubic_pieces(distance: _Numbers, a: float) -> list[_Numbers]:
    """Keys' kernel for distances up to 1, and for those from 1 to 2."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return [near, (((distance - 5) * distance + 8) * distance - 4) * a]


def taps_around(at: Tensor, radius: int) -> Taps:
    """Linear taps at a radius of 1, and cubic ones at 2."""
    below = elementwise("floor", at)
    steps = np.arange(1 - radius, radius + 1).reshape(-1, *[1] * at.rank)
    distance = abs(at - below - steps)
    weights = 1 - distance if radius == 1 else where(distance < 1, *cubic_pieces(distance, -0.75))
    return Taps(as_index(below) + steps, weights)


def weighted_taps(x: Tensor, images: Tensor, axes: Sequence[Taps]) -> Tensor:
    """Of `x` as (image, channel, *axes), as (channel, a tap for each axis, *points)."""
    positions, inside, weights = images, [], []
    for number, (taps, size) in enumerate(zip(axes, x.shape[2:], strict=True)):
        others = [other for other in range(len(axes)) if other != number]
        pixels = arrays.unsqueeze(taps.pixels, others)
        inside += [pixels > -1, pixels < size]
        positions = positions * size + pixels.clip(0, size - 1)
        weights.append(arrays.unsqueeze(taps.weights, others))
    count = x.shape[0] * math.prod(x.shape[2:])
    is_inside = functools.reduce(functools.partial(elementwise, "logical_and"), inside)
    table = x.moveaxis(0, 1).reshape(x.shape[1], count).resize((x.shape[1], count + 1))
    values = emit(relay.take, table, where(is_inside, positions, count), axis=1)
    return values * functools.reduce(operator.mul, weights)


def interpolated(x: Tensor, axes: Sequence[Taps]) -> Tensor:
    """The points' first axis counts the images. The result is (image, channel, *other axes)."""
    images = Tensor.of(arrays.arange(x.shape[0]), "int32")
    terms = weighted_taps(x, images.reshape(-1, *[1] * (axes[0].pixels.rank - 2)), axes)
    return emit(relay.sum, terms, list(range(1, len(axes) + 1))).moveaxis(0, 1)
