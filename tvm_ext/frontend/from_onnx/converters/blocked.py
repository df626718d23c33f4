"""ONNX Runtime's operators on weights of two to eight bits, with a scale for each block."""

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.converters.quantization import in_bytes, quantized_array
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, round_half_even, where
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.ir.quantized_arrays import QuantizedArray
from tvm_ext.support.errors import Error, Unsupported

_BITS = {2: 2, 4: 4, 8: 8}
_INT8_ACCURACY = 4  # the level at which a model allows its data to be rounded to int8
_TINY = 1e-36  # 127 over anything smaller would be infinite


def _constant(x: Tensor, name: str) -> np.ndarray:
    if x.array is None:
        raise Unsupported(f"its {name} are computed, which is not supported")
    return x.array


def _unpacked(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first values along the last axis, where each byte has its lowest bits first."""
    fields = np.empty((*packed.shape, 8 // bits), "uint8")
    for number in range(8 // bits):
        fields[..., number] = packed >> number * bits & (1 << bits) - 1
    return fields.reshape(*packed.shape[:-1], -1)[..., :count]


def _rows(x: Tensor, name: str, rows: int, columns: int) -> np.ndarray:
    if x.size != rows * columns:
        raise Error(f"its {name} of shape {x.shape} are not {rows} rows of {columns}")
    return _constant(x, name).reshape(rows, columns)


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(
    node: Node,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    node.require(weight_prepacked=0)
    depth, units, block, bits = (
        node["K"],
        node["N"],
        node["block_size"],
        node.choice("bits", _BITS, 4),
    )
    is_rounded = node.get("accuracy_level") == _INT8_ACCURACY
    if block < 16 or block.bit_count() != 1:
        raise Error(f"block_size={block} is no power of two from 16 on")
    if x.dims[-1:] != (depth,):
        raise Error(f"an input of shape {x.dims} does not have rows of K={depth}")
    if not packed.size:  # an optional projection that is left out
        return arrays.broadcast(bias or x.like(0), (*x.shape[:-1], units))
    blocks, rows = -(-depth // block), x.reshape(-1, depth)
    levels = _rows(packed, "weights", units, blocks * block * bits // 8)
    levels, scale = _unpacked(levels, bits, blocks * block), _rows(scales, "scales", units, blocks)
    zero = _zero_points(zeros, bits, units, blocks)
    if groups:  # which block each column belongs to
        order = _by_block(_constant(groups, "groups")[:depth], block)
        rows, levels = arrays.take(rows, order, 1), levels.copy()
        levels[:, :depth] = levels[:, order]
    rows = rows.resize((rows.shape[0], blocks * block)).reshape(-1, blocks, block)
    whole = np.clip(np.rint(zero), 0, (1 << bits) - 1)
    is_whole = np.array_equal(zero, whole)
    data = _rounded_to_bytes(rows) if is_rounded and is_whole and not groups else rows
    weight = QuantizedArray(levels, scale, whole.astype("int32"), 1, block).dequantized()
    y = arrays.dense(data.reshape(-1, blocks * block), weight, bias)
    if not is_whole:
        y += arrays.dense(emit(relay.sum, rows, 2), x.like((whole - zero) * scale))
    return y.reshape(*x.shape[:-1], units)


def _zero_points(zeros: Tensor | None, bits: int, units: int, blocks: int) -> np.ndarray:
    if zeros is None:
        return np.full((units, blocks), 1 << bits - 1)
    if zeros.is_float:
        return _rows(zeros, "zero points", units, blocks)
    return _unpacked(_rows(zeros, "zero points", units, -(-blocks * bits // 8)), bits, blocks)


def _by_block(groups: np.ndarray, block: int) -> np.ndarray:
    """The order of the columns that makes each group a block."""
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], np.arange(len(groups)) // block):
        raise Unsupported("groups of another size than block_size are not supported")
    return order


def _rounded_to_bytes(blocks: Tensor) -> Tensor:
    """Each block on a grid of its own, in the form that `read_scaled` knows."""
    size = elementwise("maximum", emit(relay.max, abs(blocks), 2, keepdims=True), _TINY)
    levels = round_half_even(blocks * (blocks.like(127) / size)).astype("int32").astype("int8")
    return levels.astype("float32") * (size / 127)


@converts("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    node: Node, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Tensor:
    bits, block = node.choice("bits", _BITS, 4), node.get("block_size", 128)
    gathered, axis = data.axis(node.get("gather_axis", 0)), data.axis(node.get("quantize_axis", 1))
    for operand in filter(None, (data, scales, zeros)):
        _constant(operand, "data, scales or zero points")
    if in_bytes(data).dtype not in BYTE_DTYPES or block < 1:
        raise Unsupported(f"data of type {data.dtype} in blocks of {block} are not supported")
    if data.dtype == "uint8":
        data = Tensor.of(_unpacked(data.value, bits, data.shape[-1] * 8 // bits))
        middle = Tensor.of(1 << bits - 1, "uint8")
        zeros = Tensor.of(_unpacked(zeros.value, bits, scales.shape[-1])) if zeros else middle
    table = quantized_array(data, scales, zeros, axis, block)
    extent = data.shape[gathered]
    inside = elementwise("logical_and", indices > -extent - 1, indices < extent)
    safe = where(inside, indices, 0)
    if indices.array is None:
        rows = arrays.take(table.dequantized(), safe, gathered)
    else:
        rows = arrays.take(Tensor.of(table.real()), safe, gathered)
    # An index that is out of range gives zeros.
    return rows * inside.astype("float32").reshape(
        *indices.shape, *[1] * (data.rank - 1 - gathered)
    )
