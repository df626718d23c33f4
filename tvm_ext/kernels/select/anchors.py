"""Anchors: the convolutions, matrix products and pools, around which other operators are fused."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tvm_ext.ir.convolutions import (
    Convolution,
    MatrixProduct,
    Pool,
    read_convolution,
    read_matrix_product,
    read_pool,
)
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.index_map import Broadcasting, Moves, Run, Slicing, Transposing
from tvm_ext.ir.late_weights import late_weight
from tvm_ext.ir.layouts import Layout, Piece
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.ir.resizes import Resize, read_resize
from tvm_ext.ir.sizes import is_free
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.kernels.emit.indices import ceil_div
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.window import unit_window
from tvm_ext.kernels.select.formulas import Declined
from tvm_ext.kernels.select.fusible import DTYPES, fusible_reduction

_PACKED = Layout((*map(Piece, range(4)), Piece(1, block=1)))  # NCHWc, for any block
Weights = Callable[[], np.ndarray]  # late, so that one layer's copy is alive at a time


@dataclass(frozen=True, eq=False)
class Group:
    """An anchor, and the elementwise operators after it that run on its sums."""

    node: Node
    weights: Weights | None
    epilogue: tuple[Node, ...] = field(default=(), kw_only=True)

    @property
    def exit(self) -> Node:
        """The only member with users outside."""
        return self.epilogue[-1] if self.epilogue else self.node


@dataclass(frozen=True, eq=False)
class Contracting(Group):
    """A convolution or a matrix product. Its product is float until its input is known."""

    contraction: Contraction
    moves: Moves  # from the first input to the contraction's input shape
    matrices: MatrixProduct | None = None  # None for a convolution

    @property
    def units(self) -> int:
        """The result's channels, less those that only pad its last block."""
        return self.matrices.units if self.matrices else int(self.node.attrs["channels"])

    @property
    def is_plain_product(self) -> bool:
        is_flat = self.contraction.window.is_pointwise and self.contraction.groups == 1
        return is_flat and bool(self.weights or self.matrices)


@dataclass(frozen=True, eq=False)
class Windowed(Group):
    """A depthwise convolution or a pool."""

    operation: str
    window: Window
    counted: tuple[range, range] | None = None


@dataclass(frozen=True, eq=False)
class Thin(Group):
    """A convolution whose result has narrower blocks than a vector."""

    contraction: Contraction


@dataclass(frozen=True, eq=False)
class Resampled(Group):
    resize: Resize


def read_anchor(node: Node, cpu: Cpu) -> Group | None:
    """None for another kind of operator. Raises `Declined` for one that no kernel takes."""
    if convolution := read_convolution(node):
        return _convolution(node, convolution, cpu)
    if (pool := read_pool(node)) and not fusible_reduction(node):
        return _pool(node, pool, cpu.lanes)
    if matrices := read_matrix_product(node):
        return _matmul(node, matrices, cpu)
    if resize := read_resize(node):
        if node.tensor.dtype not in ("float32", *(() if resize.is_linear else BYTE_DTYPES)):
            raise Declined(f"{node.op} on {node.tensor.dtype} has no kernel of ours")
        if not (resize.rows.is_certain and resize.columns.is_certain):
            raise Declined("the pixels that it picks depend on how TVM's code rounds")
        return Resampled(node, None, resize)
    return None


def _require_our_types(node: Node) -> None:
    """All float32, or integers that are summed into int32 with constant weights."""
    tensors = [part.tensor for part in (*node.inputs, node)]
    if not all(tensor.elements for tensor in tensors):
        raise Declined("it has an empty tensor")
    if foreign := [tensor.dtype for tensor in tensors if tensor.dtype not in DTYPES]:
        raise Declined(f"{foreign[0]} has no kernel of ours")
    floats = {tensor.dtype == "float32" for tensor in tensors}
    if len(floats) > 1:
        raise Declined("it mixes floats and integers")
    if floats == {False} and (node.tensor.dtype != "int32" or len(node.inputs) != 2):
        raise Declined(f"{node.op} into {node.tensor.dtype} has no kernel of ours")
    if floats == {False} and not _has_weights(node):
        raise Declined("its integer weights are computed")


def _has_weights(node: Node) -> bool:
    return len(node.inputs) == 2 and node.inputs[1].kind is Kind.CONSTANT


def _convolution(node: Node, convolution: Convolution, cpu: Cpu) -> Group:
    _require_our_types(node)
    if convolution.is_transposed or len(convolution.window) != 2:
        raise Declined(f"{node.op} has no kernel of ours")
    if is_free(*node.inputs[1].shape):
        raise Declined("its weights have a free dimension")
    packed = _packed_weights(node, convolution, cpu.lanes)
    if node.op != "nn.contrib_depthwise_conv2d_NCHWc":
        return _contracting(node, convolution, cpu, packed)
    (_, chunks, *_, block), vectors = node.inputs[0].shape, node.shape[1]
    found = block, chunks, node.inputs[1].shape[0], convolution.weight.channels
    if found != (cpu.lanes, vectors, vectors, 1):
        raise Declined("it is depthwise, and its input and result have different blocks")
    weights = None if packed is None else lambda: packed
    return Windowed(node, weights, "depthwise", convolution.window)


def _packed_weights(node: Node, convolution: Convolution, lanes: int) -> np.ndarray | None:
    """None if they are computed. Raises `Declined` unless all three layouts are ours."""
    block, layout = node.inputs[0].shape[-1], convolution.weight.layout
    if (packed := late_weight(node)) is not None:
        layout = f"OIHW{packed.shape[-2]}i{packed.shape[-1]}o"
    elif _has_weights(node):
        packed = node.inputs[1].value
    is_plain = convolution.groups == 1 and node.tensor.dtype == "float32" and block == lanes
    written = min(node.shape[-1], lanes) if is_plain and packed is not None else lanes
    read = (node.inputs[1] if packed is None else packed).shape[-2]
    wanted = f"NCHW{block}c", f"OIHW{read}i{written}o", f"NCHW{written}c"
    if (convolution.data.layout, layout, convolution.result.layout) != wanted:
        raise Declined(f"its channels are not packed in blocks of {lanes}")
    return packed


def _contracting(
    node: Node, convolution: Convolution, cpu: Cpu, packed: np.ndarray | None
) -> Group:
    lanes, groups, window = cpu.lanes, convolution.groups, convolution.window
    batch, chunks, rows, columns, block = shape = node.inputs[0].shape
    (_, vectors, *_, written), channels = node.shape, convolution.weight.channels
    if not convolution.is_regular or vectors % groups or chunks % groups:
        raise Declined("its groups are not whole blocks of channels")
    inner = lanes if channels % lanes == 0 else channels if block == 1 and groups == 1 else block
    chunks = chunks * block // inner
    regrouped = (batch, chunks, rows, columns, inner)
    moves = _PACKED.moves_to(_PACKED, shape, regrouped) if inner != block else ()
    c = Contraction(
        cpu.float_product(), batch, window, written, chunks, inner, channels, vectors, groups
    )
    if packed is None:
        return Contracting(node, None, c, moves)
    # Channels that only pad the last block have zero weights, and are skipped.
    used = np.flatnonzero(packed[:, -1].any(axis=(0, 1, 2, 4)))
    c = replace(c, channels=channels - (packed.shape[4] - 1 - int(used[-1]))) if used.size else c

    def weights() -> np.ndarray:
        return packed.transpose(0, 5, 1, 4, 2, 3).reshape(vectors * written, -1, *packed.shape[2:4])

    if written < lanes:
        return Thin(node, weights, c)
    if groups == 1 and all(axis.taps == 1 and not axis.is_padded for axis in window):
        if not window.is_pointwise:  # a strided pointwise convolution is a plain one on a slice
            sampled = [range(0, axis.span(axis.outputs), axis.stride) for axis in window]
            ranges: tuple[range | Run, ...] = (Run(0, batch), range(chunks), *sampled, range(inner))
            moves = (*moves, Slicing(regrouped, ranges))
        window = unit_window(1, window.pixels)
    return Contracting(node, weights, replace(c, window=window, strip=cpu.strip), moves)


def _pool(node: Node, pool: Pool, lanes: int) -> Group:
    if pool.is_average or node.tensor.dtype not in BYTE_DTYPES:
        _require_our_types(node)
    if len(pool.window) != 2:
        raise Declined(f"{node.op} has no kernel of ours")
    if {pool.data.layout, pool.result.layout} != {f"NCHW{lanes}c"}:
        raise Declined(f"its channels are not packed in blocks of {lanes}")
    if not pool.is_average:
        if not all(map(_always_sees_data, pool.window)):
            raise Declined("some of its windows hold only padding")
        return Windowed(node, None, "max_pool", pool.window)
    if any(axis.dilation != 1 for axis in pool.window):
        raise Declined("it averages a dilated window")
    rows, columns = (
        range(-axis.before, axis.size + axis.after) if pool.counts_padding else range(axis.size)
        for axis in pool.window
    )
    return Windowed(node, None, "avg_pool", pool.window, (rows, columns))


def _always_sees_data(axis: Axis) -> bool:
    sources = axis.source(np.arange(axis.outputs)[:, None], np.arange(axis.taps))
    return bool(((sources >= 0) & (sources < axis.size)).any(axis=1).all())


def factor_moves(node: Node, matrices: MatrixProduct, position: int, *, depth_last: bool) -> Moves:
    """From a factor of a matrix product to (batch, side, depth), or to (batch, depth, side)."""
    side, depth = (matrices.rows, matrices.units)[position], matrices.depth
    has_depth_last = matrices.transposed[position] == bool(position)
    matrix = (side, depth) if has_depth_last else (depth, side)
    stacked = (matrices.batch, *matrix)
    spread = Broadcasting(
        (node.inputs[position].tensor.elements // (side * depth), *matrix), stacked
    )
    return (spread,) if has_depth_last == depth_last else (spread, Transposing(stacked, (0, 2, 1)))


def _matmul(node: Node, matrices: MatrixProduct, cpu: Cpu) -> Group:
    _require_our_types(node)
    lanes, depth, units = cpu.lanes, matrices.depth, matrices.units
    left, right = (source.tensor for source in node.inputs)
    is_stacked = len(right.shape) != 2 or (matrices.transposed[0] and len(left.shape) != 2)
    if is_stacked and node.op != "nn.batch_matmul":
        raise Declined(f"{node.op} on stacks of matrices has no kernel of ours")
    inner = lanes if depth % lanes == 0 else depth
    by_chunk = Transposing((matrices.batch, matrices.rows, depth // inner, inner), (0, 2, 1, 3))
    moves = (*factor_moves(node, matrices, 0, depth_last=True), by_chunk)
    sizes = (lanes, depth // inner, inner, depth, ceil_div(units, lanes))
    c = Contraction(cpu.float_product(), matrices.batch, unit_window(1, matrices.rows), *sizes)

    def weights() -> np.ndarray:
        matrix = node.inputs[1].value.reshape(right.shape[-2:])
        return (matrix if matrices.transposed[1] else matrix.T)[:, :, None, None]

    if _has_weights(node) and right.elements == depth * units:
        return Contracting(node, weights, replace(c, strip=cpu.strip), moves, matrices)
    if node.tensor.dtype != "float32":
        raise Declined("its integer weights differ across the batch")
    return Contracting(node, None, c, moves, matrices)
