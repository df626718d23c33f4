"""NumPy versions of the Relay operators that move, pick or repeat elements.

An evaluator takes the attributes, the result's type and the arguments. None declines.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm_ext.ir.graph import TensorType

Attrs = dict[str, Any]
Array = np.ndarray

RESHAPES = (
    "reshape",
    "contrib_reverse_reshape",
    "reshape_like",
    "squeeze",
    "expand_dims",
    "nn.batch_flatten",
)


def layout_axes(layout: str) -> dict[str, int] | None:
    """NC4c -> {"N": 0, "C": 0, "c": 4}. None if it is malformed or splits an axis twice."""
    if not re.fullmatch(r"([A-Z]|[1-9]\d*[a-z])+", layout):
        return None
    found = re.findall(r"(\d*)(\D)", layout)
    axes = {letter: int(block or 0) for block, letter in found}
    return axes if len(axes) == len(found) else None


def repack(data: Array, source: str, target: str) -> Array | None:
    """`layout_transform`. An axis that its new block does not divide is padded with zeros."""
    old, new = layout_axes(source), layout_axes(target)
    if old is None or new is None or data.ndim != len(old):
        return None
    primal = [letter for letter in old if letter.isupper()]
    extent = dict(zip(old, data.shape, strict=True))
    if set(primal) != set(filter(str.isupper, new)):
        return None
    if any(block and block != extent[letter] for letter, block in old.items()):
        return None

    def outer_then_inner(axes: dict[str, int]) -> list[str]:
        return [part for letter in primal for part in (letter, letter.lower()) if part in axes]

    sizes = [extent[letter] * extent.get(letter.lower(), 1) for letter in primal]
    plain = data.transpose([list(old).index(part) for part in outer_then_inner(old)]).reshape(sizes)
    blocks = [new.get(letter.lower(), 1) for letter in primal]
    missing = [-size % block for size, block in zip(sizes, blocks, strict=True)]
    if any(missing):
        plain = np.pad(plain, [(0, count) for count in missing])
    outer = {x: size // block for x, size, block in zip(primal, plain.shape, blocks, strict=True)}
    parts = outer_then_inner(new)
    split = plain.reshape([outer.get(part, new[part]) for part in parts])
    return split.transpose([parts.index(part) for part in new])


def permutation(attrs: Attrs, rank: int) -> tuple[int, ...]:
    """The axes of a `transpose`, none of them negative."""
    return tuple(axis % rank for axis in attrs["axes"] or reversed(range(rank)))


def slices(attrs: Attrs, shape: Sequence[int]) -> tuple[slice, ...] | None:
    """What a `strided_slice` takes from each axis."""
    begins, ends, strides = attrs["begin"], attrs["end"], attrs["strides"] or ()
    if None in (*begins, *ends, *strides):
        return None
    by_size = attrs["slice_mode"] == "size"
    taken = [slice(None)] * len(shape)
    for number, axis in enumerate(attrs["axes"] or range(len(shape))):
        step = 1 if by_size or number >= len(strides) else strides[number]
        begin = begins[number] if number < len(begins) else None
        end = ends[number] if number < len(ends) else None
        if step == 0 or (step < 0 and end is None):
            return None
        if by_size and end is not None:
            end = None if end < 0 else (begin or 0) + end
        taken[axis] = slice(begin, end, step)
    return tuple(taken)


def _strided_slice(attrs: Attrs, _: TensorType, data: Array) -> Array | None:
    taken = slices(attrs, data.shape)
    return None if taken is None else data[taken]


def _split(attrs: Attrs, parts: tuple[TensorType, ...], data: Array) -> tuple[Array, ...]:
    ends = np.cumsum([part.shape[attrs["axis"]] for part in parts])
    return tuple(np.split(data, ends[:-1], attrs["axis"]))


def _pad(attrs: Attrs, _: TensorType, data: Array, value: Array) -> Array | None:
    widths, mode = attrs["pad_width"], attrs["pad_mode"]
    if mode != "constant":
        return _mirror(data, widths, mode)
    if value.size != 1 or not widths:
        return None
    grown = [(max(before, 0), max(after, 0)) for before, after in widths]
    padded = np.pad(data, grown, constant_values=value.astype(data.dtype).reshape(()))
    cuts = [slice(max(-before, 0), after if after < 0 else None) for before, after in widths]
    return padded[tuple(cuts)]


def _mirror(data: Array, widths: Sequence[Sequence[int]], mode: Any) -> Array | None:
    """NumPy reflects again and again; TVM does so once and then reads out of bounds."""
    for pair, size in zip(widths, data.shape, strict=True):
        limit = {"reflect": size - 1, "symmetric": size}.get(mode, max(pair))
        if min(pair) < 0 or max(pair) > limit or size == 0:
            return None
    return np.pad(data, widths, mode)


def _take(attrs: Attrs, _: TensorType, data: Array, indices: Array) -> Array | None:
    axis, mode = attrs["axis"], attrs["mode"]
    if attrs["batch_dims"] or data.size == 0 or indices.dtype == np.uint64:
        return None
    if mode == "fast" and not _within(indices, data.size if axis is None else data.shape[axis]):
        return None
    if mode == "wrap":  # NumPy's own wrapping loops once per lap
        indices = indices.astype(np.int64) % (data.size if axis is None else data.shape[axis])
    return np.take(data, indices, axis, mode="clip")


def _gather(attrs: Attrs, _: TensorType, data: Array, indices: Array) -> Array | None:
    axis = attrs["axis"] % data.ndim
    if not _within(indices, data.shape[axis]):
        return None
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return data[tuple(grid)]


def _index(data: Array, indices: Sequence[Array]) -> Array | None:
    inside = all(_within(index, size) for index, size in zip(indices, data.shape, strict=False))
    return data[tuple(index.astype(np.int64) for index in indices)] if inside else None


def _within(indices: Array, size: int) -> bool:
    return indices.size == 0 or (int(indices.min()) >= 0 and int(indices.max()) < size)


def _depth_to_space(attrs: Attrs, result: TensorType, data: Array) -> Array | None:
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


def _space_to_depth(attrs: Attrs, result: TensorType, data: Array) -> Array | None:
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


def _reshape(_: Attrs, result: TensorType, data: Array, *like: Array) -> Array | None:
    return data.reshape(result.shape) if data.size == result.elements else None


def _broadcast(_: Attrs, result: TensorType, data: Array, *like: Array) -> Array:
    return np.broadcast_to(data, result.shape)


EVALUATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "adv_index": lambda a, t, fields: _index(fields[0], fields[1:]),
    "broadcast_to": _broadcast,
    "broadcast_to_like": _broadcast,
    "concatenate": lambda a, t, fields: np.concatenate(fields, a["axis"]),
    "copy": lambda a, t, x: x,
    "gather": _gather,
    "gather_nd": lambda a, t, x, indices: None if a["batch_dims"] else _index(x, list(indices)),
    "layout_transform": lambda a, t, x: repack(x, a["src_layout"], a["dst_layout"]),
    "nn.depth_to_space": _depth_to_space,
    "nn.mirror_pad": lambda a, t, x: _mirror(x, a["pad_width"], a["mode"].lower()),
    "nn.pad": _pad,
    "nn.space_to_depth": _space_to_depth,
    "repeat": lambda a, t, x: np.repeat(x, a["repeats"], a["axis"]),
    "reverse": lambda a, t, x: np.flip(x, a["axis"]),
    "slice_like": lambda a, t, x, like: x[tuple(slice(size) for size in t.shape)],
    "split": _split,
    "stack": lambda a, t, fields: np.stack(fields, a["axis"]),
    "strided_slice": _strided_slice,
    "take": _take,
    "tile": lambda a, t, x: np.tile(x, a["reps"]),
    "transpose": lambda a, t, x: x.transpose(permutation(a, x.ndim)),
}
