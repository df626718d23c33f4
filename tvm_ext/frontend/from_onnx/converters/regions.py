"""Pooling regions of interest.

TVM's operators place the bins by other rules, so they get each bin as a region of its own.
"""

import functools
import itertools
import operator
from dataclasses import dataclass

from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_onnx.interpolation import Taps, taps_around, unfused, weighted_taps
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, where

_Span = tuple[Tensor, Tensor]  # the two ends, each as (region, bin)


def _columns(node: Node, regions: Tensor) -> list[Tensor]:
    """Each as (region, 1). An untaken branch gets empty regions, whose loops end."""
    regions = where(node.taken, regions, 0) if node.taken else regions
    return [arrays.take(regions, Tensor.of([n], "int32"), 1) for n in range(regions.dims[1])]


def _bins_as_regions(images: Tensor, rows: _Span, columns: _Span) -> Tensor:
    top, bottom = (arrays.unsqueeze(end, [2]) for end in rows)
    left, right = (arrays.unsqueeze(end, [1]) for end in columns)
    fields = arrays.unsqueeze(images.astype(top.dtype), [2]), left, top, right, bottom
    number = Tensor.of(arrays.arange(5), "int32")
    table = top.like(0)
    for position, field in enumerate(fields):
        table = where(number.equals(position), arrays.unsqueeze(field, [3]), table)
    return table.reshape(-1, 5)


@converts("MaxRoiPool")
def max_roi_pool(node: Node, x: Tensor, regions: Tensor) -> Tensor:
    images, *corners = _columns(node, regions)
    left, top, right, bottom = (elementwise("round", c * node["spatial_scale"]) for c in corners)
    height, width = node["pooled_shape"]

    def spans(first: Tensor, last: Tensor, bins: int) -> _Span:
        step, at = elementwise("maximum", last - first + 1, 1) / bins, arrays.arange(bins)
        starts, ends = elementwise("floor", step * at), elementwise("ceil", step * (at + 1))
        return first + starts, first + ends - 1

    images = where(images > 0, elementwise("minimum", images, x.shape[0] - 1), 0)
    bins = _bins_as_regions(images, spans(top, bottom, height), spans(left, right, width))
    pooled = emit(relay.vision.roi_pool, x, bins, (1, 1), 1.0)
    return pooled.reshape(-1, height, width, x.shape[1]).moveaxis(3, 1)


@dataclass(frozen=True)
class _Bins:
    """Along one axis, as (region, bin) or (region, 1)."""

    starts: Tensor
    length: Tensor
    samples: Tensor  # in each

    def at(self, sample: Tensor) -> Tensor:
        return self.starts + (sample + 0.5) * self.length / self.samples


@converts("RoiAlign")
def roi_align(node: Node, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
    modes = {"half_pixel": True, "output_half_pixel": False}
    centred = node.choice("coordinate_transformation_mode", modes, "output_half_pixel")
    ratio, shape = max(node["sampling_ratio"], 0), (node["output_height"], node["output_width"])
    left, top, right, bottom = (
        unfused(corner * node["spatial_scale"]) - centred / 2 for corner in _columns(node, regions)
    )

    def bins(first: Tensor, last: Tensor, count: int) -> _Bins:
        length = (last - first if centred else elementwise("maximum", last - first, 1)) / count
        samples = x.like([[ratio]]) if ratio else elementwise("ceil", length)
        return _Bins(first + length * arrays.arange(count), length, samples)

    axes = bins(top, bottom, shape[0]), bins(left, right, shape[1])
    images = arrays.unsqueeze(arrays.wrapped(images, x.shape[0]), [1]).astype("int32")
    y = node.choice("mode", {"avg": _averaged, "max": _largest})(x, images, *axes, ratio)
    if ratio:
        return y
    is_filled = [arrays.unsqueeze(axis.samples > 0, [2, 3]) for axis in axes]
    return where(elementwise("logical_and", *is_filled), y, 0)


def _averaged(x: Tensor, images: Tensor, rows: _Bins, columns: _Bins, ratio: int) -> Tensor:
    # In the other layout, x86's schedule overruns a table on a region larger than the image.
    pixels, parts = x.moveaxis(1, 3), []
    for spans in itertools.product(*(_spans(axis, ratio) for axis in (rows, columns))):
        bins = _bins_as_regions(images, *spans)
        parts.append(
            emit(relay.vision.roi_align, pixels, bins, (1, 1), 1.0, min(ratio, 1) or -1, "NHWC")
        )
    mean = functools.reduce(operator.add, parts) * (1 / len(parts))
    return mean.reshape(-1, rows.starts.dims[1], columns.starts.dims[1], x.shape[1]).moveaxis(3, 1)


def _spans(axis: _Bins, ratio: int) -> list[_Span]:
    """TVM widens a region to one pixel, so a lone sample is the centre of such a region."""
    if ratio:
        centres = [axis.at(axis.length.like(sample)) for sample in limits.steps(ratio)]
        return [(centre - 0.5, centre + 0.5) for centre in centres]
    # TVM counts the samples by rounding the ends' difference up, which their own rounding may tip.
    length = elementwise("maximum", axis.length, 1)
    first = unfused(axis.starts + (axis.length - length) * 0.5)
    last = unfused(first + length)
    excess = elementwise("ceil", last - first) - axis.samples
    return [(first, last - excess * elementwise("maximum", -first, last) * 2**-22)]


def _largest(x: Tensor, images: Tensor, rows: _Bins, columns: _Bins, ratio: int) -> Tensor:
    """The standard takes the largest of the samples' weighted taps, not of the samples."""
    axes = []
    for number, (axis, size) in enumerate(zip((rows, columns), x.shape[2:], strict=True)):
        taps = _clamped_taps(axis.at(_sample_numbers(axis, size, ratio)), size)
        new_axes = [2 - number, 5 - number]  # to (tap, row's sample, column's, region, row, column)
        axes.append(Taps(*(arrays.unsqueeze(t, new_axes) for t in (taps.pixels, taps.weights))))
    terms = weighted_taps(x, arrays.unsqueeze(images, [2]), axes)
    return emit(relay.max, terms, [1, 2, 3, 4]).moveaxis(0, 1)


def _sample_numbers(axis: _Bins, size: int, ratio: int) -> Tensor:
    """As (sample, region, bin). If the data count them: all that may fall near the image."""
    numbers = axis.length.like(arrays.arange(ratio or size + 6).reshape(-1, 1, 1))
    if ratio:
        return numbers
    before = elementwise("floor", (-1 - axis.starts) * axis.samples / axis.length) - 1
    return elementwise("minimum", numbers + elementwise("maximum", before, 0), axis.samples - 1)


def _clamped_taps(at: Tensor, size: int) -> Taps:
    """Up to a pixel past the edge reads the edge, and further out zero."""
    taps = taps_around(at.clip(0, size - 1), 1)
    is_outside = elementwise("logical_or", at < -1, at > size)
    return Taps(
        where(is_outside, taps.pixels.like(-1), taps.pixels.clip(0, size - 1)), taps.weights
    )
