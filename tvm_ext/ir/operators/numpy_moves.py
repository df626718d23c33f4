"""NumPy versions of the Relay operators that move, pick or repeat elements.

An evaluator takes the attributes, the result's type and the arguments. None declines.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.layouts import read_repacking
from tvm_ext.ir.slices import strided_ranges

Attrs = dict[str, Any]
Array = np.ndarray


def repack(data: Array, source: str, target: str) -> Array | None:
    """`layout_transform`. An axis that its new block does not divide is padded with zeros."""
    if (layouts := read_repacking(source, target, data.shape)) is None:
        return None
    old, new = layouts
    shape = old.logical(data.shape)
    result = new.physical(shape)
    plain = data.transpose(old.by_axis()).reshape(shape)
    if new.padded_axes(shape):
        plain = np.pad(plain, [(0, a - b) for a, b in zip(new.logical(result), shape, strict=True)])
    parts = new.by_axis()
    return plain.reshape([result[at] for at in parts]).transpose(np.argsort(parts))


def permutation(attrs: Attrs, rank: int) -> tuple[int, ...]:
    """The axes of a `transpose`, none of them negative."""
    return tuple(axis % rank for axis in attrs["axes"] or reversed(range(rank)))


def strided_slice(attrs: Attrs, _: TensorType, data: Array) -> Array | None:
    if (taken := strided_ranges(attrs, data.shape)) is None:
        return None
    # A range that runs down to position 0 stops below it, where a slice would wrap around.
    return data[
        tuple(
            slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0)
            for r in taken
        )
    ]


def split(attrs: Attrs, parts: tuple[TensorType, ...], data: Array) -> tuple[Array, ...]:
    ends = np.cumsum([part.shape[attrs["axis"]] for part in parts])
    return tuple(np.split(data, ends[:-1], attrs["axis"]))


def pad(attrs: Attrs, _: TensorType, data: Array, value: Array) -> Array | None:
    widths, mode = attrs["pad_width"], attrs["pad_mode"]
    if mode != "constant":
        return mirror(data, widths, mode)
    if value.size != 1 or not widths:
        return None
    grown = [(max(before, 0), max(after, 0)) for before, after in widths]
    padded = np.pad(data, grown, constant_values=value.astype(data.dtype).reshape(()))
    cuts = [slice(max(-before, 0), after if after < 0 else None) for before, after in widths]
    return padded[tuple(cuts)]


def mirror(data: Array, widths: Sequence[Sequence[int]], mode: Any) -> Array | None:
    """NumPy reflects again and again; TVM does so once and then reads out of bounds."""
    for pair, size in zip(widths, data.shape, strict=True):
        limit = {"reflect": size - 1, "symmetric": size}.get(mode, max(pair))
        if min(pair) < 0 or max(pair) > limit or size == 0:
            return None
    return np.pad(data, widths, mode)


def take(attrs: Attrs, _: TensorType, data: Array, indices: Array) -> Array | None:
    axis, mode = attrs["axis"], attrs["mode"]
    if attrs["batch_dims"] or data.size == 0 or indices.dtype == np.uint64:
        return None
    if mode == "fast" and not _within(indices, data.size if axis is None else data.shape[axis]):
        return None
    if mode == "wrap":  # NumPy's own wrapping loops once per lap
        indices = indices.astype(np.int64) % (data.size if axis is None else data.shape[axis])
    return np.take(data, indices, axis, mode="clip")


def gather(attrs: Attrs, _: TensorType, data: Array, indices: Array) -> Array | None:
    axis = attrs["axis"] % data.ndim
    if not _within(indices, data.shape[axis]):
        return None
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return data[tuple(grid)]


def index(data: Array, indices: Sequence[Array]) -> Array | None:
    inside = all(_within(at, size) for at, size in zip(indices, data.shape, strict=False))
    return data[tuple(at.astype(np.int64) for at in indices)] if inside else None


def _within(indices: Array, size: int) -> bool:
    return indices.size == 0 or (int(indices.min()) >= 0 and int(indices.max()) < size)


def depth_to_space(attrs: Attrs, result: TensorType, data: Array) -> Array | None:
    if attrs["layout"] not in ("NCHW", "NHWC"):
        return None
    block, channels_last = attrs["block_size"], attrs["layout"] == "NHWC"
    data = data.transpose(0, 3, 1, 2) if channels_last else data
    batch, channels, height, width = data.shape
    depth = channels // block**2
    if attrs["mode"] == "DCR":
        tiles = data.reshape(batch, block, block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        tiles = data.reshape(batch, depth, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    image = tiles.reshape(batch, depth, height * block, width * block)
    return image.transpose(0, 2, 3, 1) if channels_last else image


def space_to_depth(attrs: Attrs, result: TensorType, data: Array) -> Array | None:
    block, channels_last = attrs["block_size"], attrs["layout"] == "NHWC"
    if not channels_last and attrs["layout"] != "NCHW":
        return None
    data = data.transpose(0, 3, 1, 2) if channels_last else data
    batch, channels, height, width = data.shape
    if height % block or width % block:
        return None
    tiles = data.reshape(batch, channels, height // block, block, width // block, block)
    image = tiles.transpose(0, 3, 5, 1, 2, 4).reshape(batch, -1, height // block, width // block)
    return image.transpose(0, 2, 3, 1) if channels_last else image


def reshape(_: Attrs, result: TensorType, data: Array, *like: Array) -> Array | None:
    return data.reshape(result.shape) if data.size == result.elements else None


def broadcast(_: Attrs, result: TensorType, data: Array, *like: Array) -> Array:
    return np.broadcast_to(data, result.shape)


def transpose(attrs: Attrs, _: TensorType, data: Array) -> Array:
    return data.transpose(permutation(attrs, data.ndim))


def layout_transform(attrs: Attrs, _: TensorType, data: Array) -> Array | None:
    return repack(data, attrs["src_layout"], attrs["dst_layout"])


def slice_like(_: Attrs, result: TensorType, data: Array, like: Array) -> Array:
    return data[tuple(map(slice, result.shape))]


def gather_nd(attrs: Attrs, _: TensorType, data: Array, indices: Array) -> Array | None:
    return None if attrs["batch_dims"] else index(data, list(indices))


def mirror_pad(attrs: Attrs, _: TensorType, data: Array) -> Array | None:
    return mirror(data, attrs["pad_width"], attrs["mode"].lower())
