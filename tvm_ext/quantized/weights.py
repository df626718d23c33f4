"""Layers with quantized weights: integer sums where the data allow, and small weights anyway."""

from dataclasses import dataclass

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, emit
from tvm_ext.ir.convolutions import read_convolution, read_matrix_product
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.operators import Family, family_of
from tvm_ext.ir.quantized_arrays import (
    QuantizedArray,
    Scaled,
    read_block_weight,
    read_quantized,
    read_scaled,
)
from tvm_ext.quantized.calls import with_attrs_of
from tvm_ext.quantized.grids import Grid, OnGrid, Walk
from tvm_ext.quantized.integers import centred
from tvm_ext.quantized.products import integer_dense, sums_fit


@dataclass(frozen=True)
class Layer:
    """A convolution or dense layer whose weight has one scale, or one for each output."""

    node: Node
    weight: QuantizedArray
    axis: int  # of the outputs in the result

    @staticmethod
    def read(node: Node, weight: QuantizedArray) -> "Layer | None":
        if node.op == "nn.dense":
            return Layer(node, weight, len(node.shape) - 1) if weight.has_scales_along(0) else None
        found = read_convolution(node)
        if (
            found is None
            or found.result.is_packed
            or not weight.has_scales_along(found.weight.axes[0])
        ):
            return None
        fits = weight.scale.size in (1, found.result.channels)
        return Layer(node, weight, found.result.channel_axis) if fits else None

    @property
    def scale(self) -> np.ndarray:
        """Shaped to broadcast over the result."""
        scale, trailing = self.weight.scale, len(self.node.shape) - 1 - self.axis
        return scale.reshape(-1, *[1] * trailing) if scale.ndim else scale

    @property
    def takes_bytes(self) -> bool:
        depth = self.weight.levels.size // self.node.shape[self.axis]
        return self.weight.levels.itemsize == 1 and sums_fit(depth)

    def on_grid(self, data: OnGrid) -> OnGrid:
        """conv(dequantize(x), dequantize(w)) -> dequantize(qnn.conv2d(x, w))"""
        weight, (scale, zero) = self.weight, data.grid.operands
        if self.node.op == "nn.conv2d_transpose":  # its qnn form has no zero point for each channel
            sums = self._sums(centred(data.levels, data.grid.zero, "int16"))
        else:
            zeros = weight.zero if np.ptp(weight.zero) else weight.zero.flat[0]
            operands = (Tensor.of(weight.levels), zero, Tensor.of(zeros), scale)
            build = relay.qnn.dense if self.node.op == "nn.dense" else relay.qnn.conv2d
            sums = emit(build, data.levels, *operands, Tensor.of(weight.scale), **self._attrs)
        grid = Grid(data.grid.scale * weight.scale, 0, "int32", self.axis)
        return OnGrid(sums, grid, self._reach)

    @property
    def _reach(self) -> np.ndarray | int:
        found = read_convolution(self.node)
        sizes = np.moveaxis(
            abs(self.weight.centred("int16")), found.weight.axes[0] if found else 0, 0
        )
        totals = 255 * sizes.reshape(len(sizes), -1).sum(axis=1, dtype="int64")
        return totals if len(totals) == self.node.shape[self.axis] else int(totals.max())

    def on_scaled(self, walk: Walk, data: Scaled) -> Tensor | None:
        """conv((x - z) * s, dequantize(w)) -> float(conv(x - z, int16(w))) * (s * scale)"""
        shape = self.node.inputs[0].shape
        if not _is_per_entry(data, shape):
            return None
        levels = walk.tensor(data.levels).reshape(*shape)
        scale, zero = (
            walk.tensor(node).reshape(-1, *[1] * (len(shape) - 1)) if node else None
            for node in (data.scale, data.zero)
        )
        assert scale
        if self.node.op == "nn.dense":
            sums = integer_dense(levels, zero, self.weight.centred("int16"))
        else:
            wide = levels.astype("int16")
            sums = self._sums(wide - zero.astype("int16") if zero else wide)
        real = sums.astype("float32")
        return real * (scale * self.scale) if scale.size == 1 else real * scale * self.scale

    def on_floats(self, data: Tensor) -> Tensor:
        """conv(x, dequantize(w)) -> conv(x, float(w)) * scale; kernels store those as bytes."""
        weight = Tensor.of(self.weight.centred("float32"))
        return with_attrs_of(self.node, str(self.node.op), data, weight) * self.scale

    @property
    def _attrs(self) -> dict[str, object]:
        attrs = {**self.node.attrs, "out_dtype": "int32"}
        if convolution := read_convolution(self.node):
            sizes = {
                "kernel_size": convolution.window.kernel,
                "channels": convolution.result.channels,
            }
            return attrs | sizes
        return attrs | {"units": self.node.shape[-1]}

    def _sums(self, data: Tensor) -> Tensor:
        build = getattr(relay.nn, str(self.node.op).removeprefix("nn."))
        return emit(build, data, Tensor.of(self.weight.centred("int16")), **self._attrs)


def _is_per_entry(data: Scaled, shape: tuple[int, ...]) -> bool:
    """Whether the grid is one for all, or one for each index of the first axis of `shape`."""
    for parameter in filter(None, (data.scale, data.zero)):
        own, whole = parameter.shape, data.levels.shape
        varying = max((axis + 1 for axis, extent in enumerate(own) if extent != 1), default=0)
        leads = len(own) == len(whole) and own[:varying] == whole[:varying]
        if varying and not (leads and parameter.tensor.elements == shape[0]):
            return False
    return True


def stays_packed(node: Node) -> bool:
    """Whether this dequantize makes only weights and tables that kernels read in blocks."""
    if node.op != "qnn.dequantize" or node.inputs[0].kind is not Kind.CONSTANT or not node.users:
        return False
    reads = [
        (user, matrix)
        for part in node.users
        for matrix in [part if family_of(part) is Family.RESHAPE else node]
        for user in (part.users if matrix is part else [part])
    ]
    return bool(reads) and all(read_block_weight(user) is matrix for user, matrix in reads)


def fuse_layer(walk: Walk, node: Node) -> Tensor | None:
    is_matrix = node.op != "nn.dense" or (read_matrix_product(node) and len(node.shape) == 2)
    if not is_matrix or (weight := read_quantized(node.inputs[1])) is None:
        return None
    source, layer = node.inputs[0], Layer.read(node, weight)
    if layer and layer.takes_bytes:
        if source in walk.bytes:
            walk.sums[node] = layer.on_grid(walk.bytes[source])
            return walk.sums[node].real()
        if (scaled := read_scaled(source)) and (result := layer.on_scaled(walk, scaled)):
            return result
    data = walk.tensor(source)
    if node.op == "nn.dense" and (blocks := weight.packed_blocks()):
        rows = data.resize((data.shape[0], blocks.levels.shape[1]))
        return with_attrs_of(node, "nn.dense", rows, blocks.dequantized())
    return layer.on_floats(data) if layer else None


def fuse_lookup(walk: Walk, node: Node) -> Tensor | None:
    """take(dequantize(table), i) -> dequantize(take(table, i)), unless the table stays packed."""
    table, indices = node.inputs
    weight, axis = read_quantized(table), node.attrs["axis"]
    if weight is None or axis is None or node.attrs["batch_dims"]:
        return None
    axis %= weight.levels.ndim

    def taken(array: Tensor) -> Tensor:
        return with_attrs_of(node, "take", array, walk.tensor(indices))

    if axis == 0 and (blocks := weight.packed_blocks()):
        return taken(blocks.dequantized()).resize(node.shape)
    if weight.block:
        return None

    def spread(parameter: np.ndarray) -> Tensor:
        if not np.ptp(parameter):
            return Tensor.of(parameter.flat[0], "float32")
        shape = [-1 if other == weight.axis else 1 for other in range(weight.levels.ndim)]
        vector = Tensor.of(parameter.reshape(shape), "float32")
        if weight.axis == axis:
            return taken(vector)
        return vector.reshape(*shape[:axis], *[1] * len(indices.shape), *shape[axis + 1 :])

    if any(user.op == "nn.dense" for user in table.users):  # one constant then serves both
        return taken(Tensor.of(weight.centred("float32"))) * spread(weight.scale)
    levels = taken(Tensor.of(weight.levels)).astype("float32")
    return (levels - spread(weight.zero) if weight.zero.any() else levels) * spread(weight.scale)
