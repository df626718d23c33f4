"""Reading convolutions, pools and matrix products. Each reader gives None for any other call."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm_ext.ir.graph import Expression, TensorType
from tvm_ext.ir.index_map import Shape
from tvm_ext.ir.layouts import Layout
from tvm_ext.ir.windows import Window, sides_of

_CONVOLUTION = re.compile(r"q?nn\.(?:contrib_(?:depthwise_)?)?conv([123])d(?:_NCHWc|_transpose)?")
_POOL = re.compile(r"q?nn\.(?:global_|adaptive_)?(?:max|avg)_pool([123])d")
_PRODUCT = re.compile(r"q?nn\.(?:dense|matmul|batch_matmul)")


@dataclass(frozen=True)
class Image:
    """A tensor with two leading axes and spatial ones: N, C, H, W or, for a weight, O, I, H, W."""

    layout: str  # as Relay spells it
    axes: tuple[int, ...]  # where they lie, in that order; of a split axis, its outer part
    extents: Shape  # in that order too, with the blocks of split axes

    @property
    def channel_axis(self) -> int:
        return self.axes[1]

    @property
    def channels(self) -> int:
        return self.extents[1]

    @property
    def is_packed(self) -> bool:
        return not self.layout.isalpha()


@dataclass(frozen=True)
class Convolution:
    data: Image
    weight: Image
    result: Image
    groups: int
    # If transposed, the window of the convolution that it is the transpose of: over `result`.
    window: Window
    is_transposed: bool

    @property
    def is_regular(self) -> bool:
        """Whether the weight is (outputs, inputs of a group), or the converse if transposed.

        Without `channels`, TVM gives a grouped transposed convolution a type that is not.
        """
        outputs, inputs = self.weight.extents[:2]
        wanted = self.result.channels, self.data.channels
        if self.is_transposed:
            return (outputs * self.groups, inputs) == wanted
        return (outputs, inputs * self.groups) == wanted and outputs % self.groups == 0

    @property
    def has_multiplier(self) -> bool:
        """Whether it is depthwise, with the weight written as (channels, multiplier)."""
        channels, multiplier = self.weight.extents[:2]
        fits = self.groups == self.data.channels == channels and not self.is_transposed
        return fits and channels * multiplier == self.result.channels

    @property
    def multiply_adds(self) -> int:
        return self.data.extents[0] * self.window.pixels * math.prod(self.weight.extents)


@dataclass(frozen=True)
class Pool:
    """Global pools, and adaptive ones to a single pixel, have a window as large as the image."""

    data: Image
    result: Image
    window: Window
    is_average: bool
    counts_padding: bool  # the stated padding only, not what `ceil_mode` adds

    @property
    def is_global(self) -> bool:
        whole = all(a.taps == a.size and a.outputs == a.dilation == 1 for a in self.window)
        return whole and not any(self.window.padding)


@dataclass(frozen=True)
class MatrixProduct:
    """(batch, rows, depth) times (batch, depth, units). An operand may serve the whole batch.

    Where the right operand is one matrix, all leading axes of the left one count as rows.
    """

    batch: int
    rows: int
    depth: int
    units: int
    transposed: tuple[bool, bool]  # whether each operand is stored with its last two axes swapped

    @property
    def multiply_adds(self) -> int:
        return self.batch * self.rows * self.depth * self.units


def read_convolution(call: Expression) -> Convolution | None:
    """A plain, packed, quantized or transposed convolution of fixed shape."""
    found = _CONVOLUTION.fullmatch(call.op or "")
    if not found:
        return None
    attrs, spatial = call.attrs, "DHW"[-int(found[1]) :]
    data = _image(call.inputs[0], attrs["data_layout"], "NC", spatial)
    weight = _image(call.inputs[1], attrs["kernel_layout"], "OI", spatial)
    result = _image(call, attrs["out_layout"] or attrs["data_layout"], "NC", spatial)
    if data is None or weight is None or result is None:
        return None
    is_transposed = found[0].endswith("transpose")
    ends = (result, data) if is_transposed else (data, result)
    window = _window(attrs, weight.extents[2:], *ends)
    return Convolution(data, weight, result, attrs["groups"], window, is_transposed)


def read_pool(call: Expression) -> Pool | None:
    """A pool of fixed shape whose windows are all alike."""
    found = _POOL.fullmatch(call.op or "")
    if not found:
        return None
    attrs, spatial = call.attrs, "DHW"[-int(found[1]) :]
    data = _image(call.inputs[0], attrs["layout"], "NC", spatial)
    result = _image(call, attrs["out_layout"] or attrs["layout"], "NC", spatial)
    if data is None or result is None:
        return None
    if "pool_size" in attrs:
        window = _window(attrs, attrs["pool_size"], data, result)
    elif set(result.extents[2:]) == {1}:
        window = Window.over(data.extents[2:], data.extents[2:])
    else:
        return None
    return Pool(data, result, window, "avg" in found[0], bool(attrs.get("count_include_pad")))


def read_matrix_product(call: Expression) -> MatrixProduct | None:
    """A `dense`, `matmul` or `batch_matmul` of fixed shape, or a quantized one."""
    if not _PRODUCT.fullmatch(call.op or ""):
        return None
    left, right, result = (_shape(part) for part in (*call.inputs[:2], call))
    transposed = bool(call.attrs.get("transpose_a")), bool(call.attrs.get("transpose_b", True))
    if not (left and right and result) or len(right) < 2 or len(left) <= transposed[0]:
        return None
    batch, rows = (1, math.prod(result[:-1])) if len(right) == 2 else result[:2]
    return MatrixProduct(batch, rows, left[-1 - transposed[0]], result[-1], transposed)


def padding_after(pad: Expression, attrs: dict[str, Any]) -> tuple[int, ...] | None:
    """The `padding` with which a convolution with these attributes does this `nn.pad` as well.

    None unless it pads the image alone, with a constant. The caller checks that constant.
    """
    layout = attrs["data_layout"]
    if pad.op != "nn.pad" or pad.attrs["pad_mode"] != "constant" or not layout.isalpha():
        return None
    widths = dict(zip(layout, pad.attrs["pad_width"], strict=True))
    extra = [widths[axis] for axis in "DHW" if axis in widths]
    if any(widths["N"] + widths["C"]) or min(map(min, extra)) < 0:
        return None
    pairs = list(zip(sides_of(attrs["padding"], len(extra)), extra, strict=True))
    return tuple(own[side] + added[side] for side in (0, 1) for own, added in pairs)


def _shape(call: Expression) -> Shape | None:
    return call.type.shape if isinstance(call.type, TensorType) else None


def _image(call: Expression, layout: str, leading: str, spatial: str) -> Image | None:
    shape, parsed = _shape(call), Layout.parse(layout, leading + spatial)
    if shape is None or parsed is None or len(parsed.pieces) != len(shape):
        return None
    if any(piece.block and piece.axis >= len(leading) for piece in parsed.pieces):
        return None
    return Image(layout, tuple(map(parsed.outer, range(parsed.rank))), parsed.logical(shape))


def _window(attrs: dict[str, Any], taps: Sequence[int], source: Image, target: Image) -> Window:
    steps = (attrs[key] for key in ("strides", "dilation", "padding"))
    axes = zip(Window.over(source.extents[2:], taps, *steps), target.extents[2:], strict=True)
    return Window(replace(axis, outputs=outputs) for axis, outputs in axes)
