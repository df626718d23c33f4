"""Reading the heavy operators, around which the others are fused."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tvm_ext.ir.graph import Kind, Node, TensorType
from tvm_ext.kernels.emit.code import ceil_div
from tvm_ext.kernels.emit.view import Broadcasting, Slicing, Transposing
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.window import Axis, Window
from tvm_ext.kernels.select.moves import Moves, relayout
from tvm_ext.kernels.select.operators import DTYPES, read_reduction

Weights = Callable[[], np.ndarray]  # late, so that one layer's copy is alive at a time


@dataclass(frozen=True, eq=False)
class Contracting:
    """A convolution or a matrix product. The instruction is chosen once its input is known."""

    node: Node
    batch: int
    contraction: Contraction
    moves: Moves  # from the first input to the contraction's input shape
    weights: Weights | None
    units: int | None = None  # for a matrix product
    right_moves: Moves = ()  # from the second input to (batch, depth, units), without weights


@dataclass(frozen=True, eq=False)
class Windowed:
    """A depthwise convolution or a pool."""

    node: Node
    operation: str
    window: Window
    weights: Weights | None = None
    counted: tuple[range, range] | None = None


Anchor = Contracting | Windowed


def read_anchor(node: Node, lanes: int) -> Anchor | None:
    reader = _READERS.get(node.op or "")
    tensors = [n.type for n in (node, *node.inputs)] if reader else []
    if not reader or not all(
        isinstance(t, TensorType) and t.elements and t.dtype in DTYPES for t in tensors
    ):
        return None
    floats = {n.tensor.dtype == "float32" for n in (node, *node.inputs)}
    if floats != {True} and (
        floats != {False} or node.tensor.dtype != "int32" or not _has_weights(node)
    ):
        return None
    return reader(node, lanes)


def _has_weights(node: Node) -> bool:
    return len(node.inputs) == 2 and node.inputs[1].kind is Kind.CONSTANT


def _window(node: Node, taps: tuple[int, ...]) -> Window:
    attrs, sizes, outputs = node.attrs, node.inputs[0].tensor.shape, node.tensor.shape
    padding, strides, dilation = (
        (tuple(attrs[key]) * 2)[:2] for key in ("padding", "strides", "dilation")
    )
    axes = (
        Axis(sizes[2 + i], outputs[2 + i], taps[i], strides[i], dilation[i], padding[i])
        for i in (0, 1)
    )
    return Window(*axes)


def _packed_weights(node: Node, lanes: int) -> np.ndarray | None:
    """OIHW{i}i{lanes}o weights of a convolution from NCHW{any}c to NCHW{lanes}c."""
    if not _has_weights(node) or len(node.inputs[1].tensor.shape) != 6:
        return None
    attrs, weights = node.attrs, node.inputs[1].value
    wanted = (
        f"NCHW{node.inputs[0].tensor.shape[-1]}c",
        f"OIHW{weights.shape[4]}i{lanes}o",
        f"NCHW{lanes}c",
    )
    layouts = (
        attrs["data_layout"],
        attrs["kernel_layout"],
        attrs["out_layout"] or attrs["data_layout"],
    )
    return weights if layouts == wanted else None


def _convolution(node: Node, lanes: int) -> Anchor | None:
    packed, groups = _packed_weights(node, lanes), node.attrs["groups"]
    if packed is None:
        return None
    shape = batch, chunks, rows, columns, block = node.inputs[0].tensor.shape
    vectors, channels = node.tensor.shape[1], packed.shape[1] * packed.shape[4]
    if (
        channels * groups != chunks * block
        or vectors % groups
        or chunks % groups
        or len(packed) != vectors
    ):
        return None
    inner = lanes if channels % lanes == 0 else channels if block == 1 and groups == 1 else block
    regrouped = (batch, chunks * block // inner, rows, columns, inner)
    moves = relayout(shape, "NCHWc", regrouped, "NCHWc") if inner != block else ()
    # Channels that only pad the last block have zero weights, and are skipped.
    used = np.flatnonzero(packed[:, -1].any(axis=(0, 1, 2, 4)))
    channels -= packed.shape[4] - 1 - int(used[-1]) if used.size else 0
    window = _window(node, packed.shape[2:4])
    axes = (window.rows, window.columns)
    if groups == 1 and all(axis.taps == 1 and not axis.is_padded for axis in axes):
        # A strided pointwise convolution is a plain one on a slice.
        sampled = [range(0, axis.span(axis.outputs), axis.stride) for axis in axes]
        if not window.is_pointwise:
            ranges = (range(batch), range(regrouped[1]), *sampled, range(inner))
            moves = (*(moves or ()), Slicing(regrouped, ranges))
        window = Window(Axis(1, 1), Axis(window.pixels, window.pixels))

    def weights() -> np.ndarray:
        return packed.transpose(0, 5, 1, 4, 2, 3).reshape(vectors * lanes, -1, *packed.shape[2:4])

    contraction = Contraction(window, lanes, regrouped[1], inner, channels, vectors, groups)
    return Contracting(node, batch, contraction, moves or (), weights)


def _depthwise(node: Node, lanes: int) -> Anchor | None:
    packed, shape = _packed_weights(node, lanes), node.inputs[0].tensor.shape
    if packed is None or shape[-1] != lanes or shape[1] != node.tensor.shape[1]:
        return None
    if (packed.shape[0], packed.shape[1], packed.shape[4]) != (shape[1], 1, 1):
        return None
    return Windowed(node, "depthwise", _window(node, packed.shape[2:4]), lambda: packed)


def _pool(node: Node, lanes: int) -> Anchor | None:
    attrs, layout = node.attrs, f"NCHW{lanes}c"
    if attrs["layout"] != layout or attrs["out_layout"] not in ("", layout) or read_reduction(node):
        return None
    window = _window(node, (tuple(attrs["pool_size"]) * 2)[:2])
    if node.op == "nn.max_pool2d":
        return Windowed(node, "max_pool", window)
    if set(attrs["dilation"]) != {1}:
        return None
    top, left, bottom, right = (
        (tuple(attrs["padding"]) * 4)[:4] if attrs["count_include_pad"] else (0,) * 4
    )
    counted = range(-top, window.rows.size + bottom), range(-left, window.columns.size + right)
    return Windowed(node, "avg_pool", window, counted=counted)


def factor_moves(node: Node, position: int, *, depth_last: bool) -> Moves:
    """From a factor of a matrix product to (batch, side, depth), or to (batch, depth, side)."""
    shape = node.inputs[position].tensor.shape
    if position:
        has_depth_last = node.attrs.get("transpose_b", True)
    else:
        has_depth_last = not node.attrs.get("transpose_a", False)
    batch = node.tensor.shape[0] if node.op == "nn.batch_matmul" else 1
    matrix = (math.prod(shape[:-1]), shape[-1]) if node.op != "nn.batch_matmul" else shape[1:]
    stacked = (batch, *matrix)
    spread = Broadcasting((math.prod(shape) // math.prod(matrix), *matrix), stacked)
    return (
        (spread,)
        if bool(has_depth_last) == depth_last
        else (spread, Transposing(stacked, (0, 2, 1)))
    )


def _matmul(node: Node, lanes: int) -> Anchor | None:
    left, right = (source.tensor for source in node.inputs)
    if node.op != "nn.batch_matmul" and (
        len(right.shape) != 2 or (node.attrs.get("transpose_a") and len(left.shape) != 2)
    ):
        return None
    batch, units = (
        node.tensor.shape[0] if node.op == "nn.batch_matmul" else 1,
        node.tensor.shape[-1],
    )
    rows, depth = node.tensor.elements // (batch * units), math.prod(right.shape[-2:]) // units
    inner = lanes if depth % lanes == 0 else depth
    by_chunk = Transposing((batch, rows, depth // inner, inner), (0, 2, 1, 3))
    moves = (*factor_moves(node, 0, depth_last=True), by_chunk)
    window = Window(Axis(1, 1), Axis(rows, rows))
    contraction = Contraction(window, lanes, depth // inner, inner, depth, ceil_div(units, lanes))
    if not _has_weights(node) or right.elements != depth * units:
        right_moves = factor_moves(node, 1, depth_last=False)
        is_float = node.tensor.dtype == "float32"
        return (
            Contracting(node, batch, contraction, moves, None, units, right_moves)
            if is_float
            else None
        )

    def weights() -> np.ndarray:
        matrix = node.inputs[1].value.reshape(right.shape[-2:])
        return (matrix if node.attrs.get("transpose_b", True) else matrix.T)[:, :, None, None]

    return Contracting(node, batch, contraction, moves, weights, units)


_READERS: dict[str, Callable[[Node, int], Anchor | None]] = {
    "nn.contrib_conv2d_NCHWc": _convolution,
    "nn.contrib_depthwise_conv2d_NCHWc": _depthwise,
    "nn.max_pool2d": _pool,
    "nn.avg_pool2d": _pool,
    "nn.dense": _matmul,
    "nn.matmul": _matmul,
    "nn.batch_matmul": _matmul,
}
