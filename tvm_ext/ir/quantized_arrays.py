"""Integers that stand for real numbers, and how a graph spells them.

A quantized weight is `qnn.dequantize` of a constant, which no pass folds. One with a scale for each
block is a matrix with a row for each block, and is then reshaped.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, emit
from tvm_ext.ir.graph import Kind, Node, TensorType
from tvm_ext.ir.index_map import Shape
from tvm_ext.ir.operators import Family, family_of
from tvm_ext.ir.quantization import BYTE_DTYPES

LEVEL_DTYPES = (*BYTE_DTYPES, "int16", "uint16")
_BLOCK_MULTIPLE = 8  # levels of four bits in a word


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    """`(levels - zero) * scale`. The scale and the zero point have one shape."""

    levels: np.ndarray
    scale: np.ndarray  # a scalar, a vector along `axis`, or like `levels` with an entry a block
    zero: np.ndarray
    axis: int = 0
    block: int = 0  # levels along `axis` that share a scale; the last block may be short

    @staticmethod
    def of(
        levels: np.ndarray, scale: np.ndarray, zero: np.ndarray, axis: int, block: int = 0
    ) -> QuantizedArray:
        scale, zero = np.broadcast_arrays(np.asarray(scale, "float32"), np.asarray(zero, "int32"))
        if scale.size == 1:
            return QuantizedArray(levels, scale.reshape(()), zero.reshape(()))
        if block >= levels.shape[axis] and scale.size in scale.shape:  # one for each channel
            axis, block = scale.shape.index(scale.size), 0
            scale, zero = scale.ravel(), zero.ravel()
        return QuantizedArray(levels, scale, zero, axis % levels.ndim, block)

    def spread(self, parameter: np.ndarray) -> np.ndarray:
        """The scale or the zero point, shaped to broadcast over the levels."""
        if self.block:
            return parameter.take(np.arange(self.levels.shape[self.axis]) // self.block, self.axis)
        trailing = [1] * (self.levels.ndim - 1 - self.axis)
        return parameter.reshape(-1, *trailing) if parameter.ndim else parameter

    def centred(self, dtype: str) -> np.ndarray:
        return self.levels.astype(dtype) - self.spread(self.zero).astype(dtype)

    def real(self) -> np.ndarray:
        return self.centred("float32") * self.spread(self.scale)

    def has_scales_along(self, axis: int) -> bool:
        """Whether it has one scale, or one for each index of this axis."""
        return not self.block and (not self.scale.ndim or self.axis == axis)

    def transposed(self, order: list[int]) -> QuantizedArray:
        scale, zero = (p.transpose(order) if self.block else p for p in (self.scale, self.zero))
        levels, axis = self.levels.transpose(order), order.index(self.axis)
        return QuantizedArray(levels, scale, zero, axis, self.block)

    def reshaped(self, shape: Shape) -> QuantizedArray | None:
        """None if the axis of the scales is cut up or merged."""
        levels, old = self.levels.reshape(shape), self.levels.shape
        if not self.scale.ndim:
            return replace(self, levels=levels)
        place = math.prod(old[: self.axis]), old[self.axis]
        for axis, extent in enumerate(shape):
            if (math.prod(shape[:axis]), extent) == place:
                blocks = (*shape[:axis], -1, *shape[axis + 1 :]) if self.block else (-1,)
                scale, zero = self.scale.reshape(blocks), self.zero.reshape(blocks)
                return QuantizedArray(levels, scale, zero, axis, self.block)
        return None

    def sliced(self, index: tuple[slice, ...]) -> QuantizedArray | None:
        extent = self.levels.shape[self.axis]
        if self.block and index[self.axis].indices(extent) != (0, extent, 1):
            return None
        part = index if self.block else index[self.axis] if self.scale.ndim else ...
        return self.of(self.levels[index], self.scale[part], self.zero[part], self.axis, self.block)

    def in_row_blocks(self) -> QuantizedArray | None:
        """A matrix with whole blocks along its rows: the last is padded with zeros."""
        rows, columns = self.levels.shape
        if self.has_scales_along(0):
            scale, zero = (np.broadcast_to(p, rows)[:, None] for p in (self.scale, self.zero))
            return QuantizedArray(self.levels, scale, zero, 1, columns)
        if not self.block or self.axis != 1:
            return None
        zeros = self.zero[:, -1:].astype(self.levels.dtype).repeat(-columns % self.block, 1)
        return replace(self, levels=np.hstack([self.levels, zeros])) if zeros.size else self

    def packed_blocks(self) -> QuantizedArray | None:
        """A matrix that has blocks or at most four bits, in the form that kernels keep packed."""
        if self.levels.ndim != 2 or self.levels.itemsize != 1:
            return None
        low = min(int(self.levels.min()), int(self.zero.min()))
        span = max(int(self.levels.max()), int(self.zero.max())) - low
        blocks = self.in_row_blocks() if span < (256 if self.block else 16) else None
        return blocks if blocks and blocks.block % _BLOCK_MULTIPLE == 0 else None

    def dequantized(self) -> Tensor:
        """The Relay that computes the real numbers."""
        if not self.block:
            parts = (Tensor.of(part) for part in (self.levels, self.scale, self.zero))
            return emit(relay.qnn.dequantize, *parts, axis=self.axis)
        order = [*(axis for axis in range(self.levels.ndim) if axis != self.axis), self.axis]
        moved = self.transposed(order)
        *outer, columns = moved.levels.shape
        matrix = moved.reshaped((math.prod(outer), columns))
        padded = matrix and replace(matrix, axis=1).in_row_blocks()
        assert padded
        levels = padded.levels.reshape(-1, self.block)
        blocks = QuantizedArray(levels, padded.scale.ravel(), padded.zero.ravel()).dequantized()
        whole = blocks.reshape(*outer, -1).sliced({len(outer): slice(columns)})
        return whole.moveaxis(-1, self.axis)


class QuantizedConstant(Tensor):
    """Real numbers that fold like any constant, and remember their integers for `as_stored`."""

    def __init__(self, quantized: QuantizedArray, real: np.ndarray | None = None) -> None:
        real = quantized.real() if real is None else real
        super().__init__(None, real.shape, real.dtype.name)
        self.array, self.quantized = real, quantized

    @functools.cached_property
    def stored(self) -> Tensor:
        return self.quantized.dequantized().astype(self.dtype)

    def astype(self, dtype: str) -> Tensor:
        """Like any float16 that is read as float32, a weight loses its rounding on the way."""
        plain = super().astype(dtype)
        return self._like(plain, self.quantized if dtype in ("float16", "float32") else None)

    def reshape(self, *shape: int) -> Tensor:
        plain = super().reshape(*shape)
        return self._like(plain, self.quantized.reshaped(plain.shape))

    def transpose(self, *axes: int) -> Tensor:
        plain = super().transpose(*axes)
        return self._like(plain, self.quantized.transposed([*map(self.axis, axes)]))

    def sliced(self, slices: dict[int, slice]) -> Tensor:
        index = tuple(slices.get(axis, slice(None)) for axis in range(self.rank))
        return self._like(super().sliced(slices), self.quantized.sliced(index))

    def _like(self, plain: Tensor, quantized: QuantizedArray | None) -> Tensor:
        if quantized is None or not plain.size or not plain.rank:
            return Tensor.of(plain.value)
        return QuantizedConstant(quantized, plain.value)


def as_stored(weight: Tensor, data: Tensor) -> Tensor:
    """A layer's weight with its integers in the graph, unless its `data` are constant too."""
    return weight.stored if isinstance(weight, QuantizedConstant) and data.known is None else weight


def read_quantized(node: Node) -> QuantizedArray | None:
    """What `dequantized` spelled, but for blocks that do not lie along the rows of a matrix."""
    call = node
    if call.op == "strided_slice" and _is_matrix(call) and _drops_last_columns(call):
        call = call.inputs[0]
    padded = call
    if family_of(call) is Family.RESHAPE:
        call = call.inputs[0]
    if call.op != "qnn.dequantize" or any(x.kind is not Kind.CONSTANT for x in call.inputs):
        return None
    levels, scale, zero = (x.value for x in call.inputs)
    if levels.dtype.name not in LEVEL_DTYPES or node.tensor.dtype != "float32" or not levels.size:
        return None
    whole = QuantizedArray.of(levels, scale, zero, call.attrs["axis"])
    if call is node:
        return whole
    if not (_is_matrix(node) and _is_matrix(call) and whole.has_scales_along(0)):
        return None
    (rows, columns), block = padded.shape, levels.shape[1]
    if columns % block or columns - node.shape[1] >= block:
        return None
    scale, zero = (np.broadcast_to(p, len(levels)).reshape(rows, -1) for p in (scale, zero))
    return QuantizedArray(levels.reshape(rows, columns)[:, : node.shape[1]], scale, zero, 1, block)


def read_block_weight(call: Node) -> Node | None:
    """The matrix of a dense layer, or the table of a lookup of rows, if it is in packed blocks."""
    if call.op == "nn.dense" and _is_matrix(call):
        matrix = call.inputs[1]
    elif call.op == "take" and call.attrs["axis"] == 0 and not call.attrs["batch_dims"]:
        matrix = call.inputs[0]
    else:
        return None
    weight = read_quantized(matrix)
    blocks = weight and weight.packed_blocks()
    return matrix if blocks and blocks.levels.shape == matrix.shape else None


def _is_matrix(node: Node) -> bool:
    return isinstance(node.type, TensorType) and len(node.shape) == 2


def _drops_last_columns(call: Node) -> bool:
    starts_in_step = not any(call.attrs["begin"]) and set(call.attrs["strides"] or [1]) == {1}
    return starts_in_step and call.shape[0] == call.inputs[0].shape[0]


@dataclass(frozen=True)
class Scaled:
    """`(float(levels) - float(zero)) * scale` for 8-bit data, whose grid is found at run time."""

    levels: Node
    scale: Node
    zero: Node | None


def read_scaled(node: Node) -> Scaled | None:
    """It may be reshaped afterwards."""
    while family_of(node) is Family.RESHAPE:
        node = node.inputs[0]
    if node.op != "multiply" or not node.is_static:
        return None
    (real, scale), zero = node.inputs, None
    if real.op == "subtract":
        real, zero = real.inputs[0], _bytes_in(real.inputs[1])
        if zero is None or zero.tensor.elements not in (1, scale.tensor.elements):
            return None
    levels = _bytes_in(real)
    return Scaled(levels, scale, zero) if levels and levels.shape == node.shape else None


def _bytes_in(node: Node) -> Node | None:
    is_widening = node.op == "cast" and node.tensor.dtype == "float32"
    return node.inputs[0] if is_widening and node.inputs[0].tensor.dtype in BYTE_DTYPES else None
