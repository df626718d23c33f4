"""Operators that make constants, or move values without computing on them."""

import itertools
import math

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_onnx.node import RUNTIME_ONLY, Node, converts, converts_plainly
from tvm_ext.frontend.from_onnx.storage import dtype_name
from tvm_ext.ir import assumptions
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    emit,
    where,
)
from tvm_ext.ir.graph import DYNAMIC
from tvm_ext.support.errors import Error, Unsupported

converts_plainly(
    {
        "Identity": lambda value: value,
        "Size": lambda x: Tensor.of(x.size, "int64"),
    },
    exact_types=True,
)


_CONSTANT_DTYPES = {
    **dict.fromkeys(("value", "sparse_value")),
    **dict.fromkeys(("value_float", "value_floats"), "float32"),
    **dict.fromkeys(("value_int", "value_ints"), "int64"),
    **dict.fromkeys(("value_string", "value_strings"), "object"),
}


@converts("Constant")
def constant(node: Node) -> Tensor:
    (name,) = (name for name in _CONSTANT_DTYPES if node.get(name) is not None)
    value = node[name]
    return value if isinstance(value, Tensor) else Tensor.of(value, _CONSTANT_DTYPES[name])


@converts("Range", "com.microsoft.Range", exact_types=True)
def range_(node: Node, start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    delta = delta or start.like(1)
    if limit.length and not (start.value % 1 or delta.value % 1):
        whole = arrays.progression(start.astype("int64"), limit.length, delta.astype("int64"))
        return whole.astype(start.dtype)
    if not start.is_float or start.array is None or limit.array is None:
        return arrays.progression(start, limit, delta)
    first, last, step = (operand.value.item() for operand in (start, limit, delta))
    steps = np.where(arrays.arange(max(math.ceil((last - first) / step), 0)), step, first)
    # ONNX Runtime, like the standard's definition, adds step by step, and rounds each sum.
    sums = np.cumsum(steps, dtype=np.promote_types(start.dtype, "float32"))
    return Tensor.of(sums, start.dtype)


@converts("ConstantOfShape")
def constant_of_shape(node: Node, shape: Tensor) -> Tensor:
    return arrays.broadcast(node.get("value", Tensor.of(0, "float32")).reshape(), shape.ints())


@converts("EyeLike", exact_types=True)
def eye_like(node: Node, x: Tensor) -> Tensor:
    rows, columns = map(arrays.positions, x.shape)
    dtype = dtype_name(node["dtype"]) if "dtype" in node.attrs else x.dtype
    return (arrays.unsqueeze(rows, [1]) + node["k"]).equals(columns).astype(dtype)


@converts("Shape", exact_types=True)
def shape_of(node: Node, x: Tensor) -> Tensor:
    kept = slice(node.get("start"), node.get("end"))
    if DYNAMIC in x.dims[kept]:
        return emit(relay.shape_of, x, "int64").sliced({0: kept})
    return Tensor.of(x.dims[kept], "int64")


@converts("Dropout", exact_types=True)
def dropout(
    node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    is_training = training.value.item() if training else not node.get("is_test", 1)
    share = ratio or Tensor.of(node.get("ratio", 0.5))
    if is_training and share.value.item():
        raise Unsupported("it is in training mode")
    kept = Tensor.of(1, "bool" if node.version >= 10 else x.dtype)
    return x, arrays.broadcast(kept, x.shape) if node.wants(1) else kept


@converts("Reshape")
def reshape(node: Node, x: Tensor, shape: Tensor | None = None) -> Tensor:
    wanted = node.ints("shape", shape) or []
    if x.is_dynamic and not node.get("allowzero") and min(wanted, default=0) >= -1:
        return emit(relay.reshape, x, wanted)
    if not node.get("allowzero"):
        wanted = [extent or x.shape[axis] for axis, extent in enumerate(wanted)]
    return x.reshape(*wanted)


@converts("Flatten")
def flatten(node: Node, x: Tensor) -> Tensor:
    axis = x.rank if node["axis"] == x.rank else x.axis(node["axis"])
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@converts("Squeeze")
def squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return arrays.squeeze(x, node.ints("axes", axes) or None)


@converts("Unsqueeze", "com.microsoft.ExpandDims")
def unsqueeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return arrays.unsqueeze(x, node.ints("axes", axes) or [])


@converts("Transpose")
def transpose(node: Node, x: Tensor) -> Tensor:
    return x.transpose(*node.get("perm", reversed(range(x.rank))))


@converts("Concat")
def concat(node: Node, *parts: Tensor) -> Tensor:
    return arrays.concatenate(parts, node.get("axis", 1))


@converts("Split")
def split(node: Node, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = x.axis(node.get("axis", 0))
    extent, parts = x.shape[axis], node.get("num_outputs", len(node.outputs))
    even = -(-extent // parts)
    ends = [assumptions.least(even * part, extent) for part in limits.steps(parts)]
    default = [end - start for start, end in itertools.pairwise([*ends, extent])]
    return tuple(arrays.split(x, node.ints("split", sizes) or default, axis))


@converts("Slice", f"{RUNTIME_ONLY}.DynamicSlice")
def slice_(node: Node, x: Tensor, *operands: Tensor | None) -> Tensor:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = map(node.ints, names, (*operands, None, None, None, None))
    assert starts is not None and ends is not None
    slices = {}
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        # Going backwards, ONNX clamps an early start to the first element; Python finds nothing.
        if step < 0 and assumptions.is_negative(start):
            start = assumptions.greatest(start + x.shape[axis], 0)
        # For ONNX Runtime the largest integers mean "to the end", in either direction.
        slices[x.axis(axis)] = slice(start, None if end in (2**31 - 1, 2**63 - 1) else end, step)
    return x.sliced(slices)


@converts(f"{RUNTIME_ONLY}.Crop")
def crop(node: Node, x: Tensor) -> Tensor:
    left, top, right, bottom = node["border"]
    height, width = node.get("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return x.sliced({2: slice(top, top + height), 3: slice(left, left + width)})


@converts("Expand")
def expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return arrays.broadcast(x, shape.ints())


@converts("Tile")
def tile(node: Node, x: Tensor, repeats: Tensor, axis: Tensor | None = None) -> Tensor:
    if axis is None:
        return arrays.tile(x, repeats.ints())
    counts = {x.axis(axis.ints()[0]): repeats.ints()[0]}  # version 1 repeats along one axis
    return arrays.tile(x, [counts.get(number, 1) for number in range(x.rank)])


@converts("Pad", "com.microsoft.Pad")
def pad(
    node: Node,
    x: Tensor,
    pads: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    amounts = node.ints("pads", pads) or node.get("paddings", [])
    padded = [x.axis(axis) for axis in axes.ints()] if axes else range(x.rank)
    before, after = amounts[: len(padded)], amounts[len(padded) :]
    pairs = dict(zip(padded, zip(before, after, strict=True), strict=True))
    modes = {mode: mode for mode in ("constant", "reflect", "edge", "wrap")}
    mode = node.choice("mode", modes, "constant")
    fill = value if value and value.size else node.get("value", 0)
    return arrays.pad(x, [pairs.get(axis, (0, 0)) for axis in range(x.rank)], fill, mode)


@converts("Gather")
def gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    if node.taken and indices.array is not None:  # the branch may guard just this lookup
        indices = arrays.wrapped(indices, x.shape[x.axis(node["axis"])])
    return arrays.take(x, indices, node["axis"])


@converts("DepthToSpace")
def depth_to_space(node: Node, x: Tensor) -> Tensor:
    block = node["blocksize"]
    if block < 1 or x.shape[1] % block**2:
        raise Error(f"blocks of {block} do not fit the shape {x.shape}")
    mode = node.choice("mode", {"DCR": "DCR", "CRD": "CRD"}, "DCR")
    return emit(relay.nn.depth_to_space, x, block, mode=mode)


@converts("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor) -> Tensor:
    (batch, channels, height, width), block = x.shape, node["blocksize"]
    order = node.choice("mode", {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, "DCR")
    blocks = x.reshape(batch, channels, height // block, block, width // block, block)
    return blocks.transpose(*order).reshape(batch, -1, height // block, width // block)


@converts("Trilu", "com.microsoft.Trilu")
def trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    rows, columns = map(arrays.positions, x.shape[-2:])
    diagonal = rows.reshape(x.shape[-2], 1) + (k.reshape() if k else 0)
    keep = "greater_equal" if node.get("upper", 1) else "less_equal"
    return where(elementwise(keep, columns, diagonal), x, 0)
