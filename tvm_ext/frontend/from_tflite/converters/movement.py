"""Operators that make constants, or move values without computing on them."""

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_tflite import scales
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import (
    QUANTIZED,
    SELECTING,
    converts,
    converts_plainly,
)
from tvm_ext.ir.builder import (
    Tensor,
    emit,
    where,
)
from tvm_ext.support.errors import Error

converts_plainly(
    SELECTING,
    {
        "BROADCAST_ARGS": lambda a, b: a.like(np.broadcast_shapes(a.ints(), b.ints())),
        "BROADCAST_TO": lambda x, shape: arrays.broadcast(x, shape.ints()),
        "DENSIFY": lambda x: x,  # sparse tensors are dense once they are read
        "EXPAND_DIMS": lambda x, axis: arrays.unsqueeze(x, axis.ints()),
        "FILL": lambda shape, value: arrays.broadcast(value.reshape(), shape.ints()),
        "GATHER_ND": lambda x, indices: arrays.gather_nd(x, indices),
        "RANK": lambda x: Tensor.of(x.rank, "int32"),
        "REVERSE_V2": lambda x, axes: x.flip(*axes.ints()),
        "TILE": lambda x, repeats: arrays.tile(x, repeats.ints()),
        "TRANSPOSE": lambda x, order: x.transpose(*order.ints()),
        "ZEROS_LIKE": lambda x: arrays.broadcast(x.like(0), x.shape),
    },
)


@converts(SELECTING, "RANGE")
def progression(op: Operator, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """Floats are counted in their own precision, and each is the one before plus the step."""
    if not start.is_float:
        return arrays.progression(start, limit, delta)
    count = max(int(np.ceil((limit.value - start.value) / delta.value).item()), 0)
    terms = np.where(arrays.arange(count) > 0, delta.value.ravel(), start.value.ravel())
    return Tensor.of(np.cumsum(terms))


@converts(SELECTING, "SHAPE")
def shape_of(op: Operator, x: Tensor) -> Tensor:
    return Tensor.of(x.shape, op.outputs[0].dtype)


@converts(SELECTING, "RESHAPE")
def reshape(op: Operator, x: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape and shape.rank == 1 and shape.dtype == "int32":
        return x.reshape(*shape.ints())
    stated = op.option("NewShape", ())
    return x.reshape(*(() if stated == (0,) else stated))


@converts(SELECTING, "SQUEEZE")
def squeeze(op: Operator, x: Tensor) -> Tensor:
    return arrays.squeeze(x, op.option("SqueezeDims", ()) or None)


@converts(SELECTING, "CONCATENATION")
def concatenation(op: Operator, *parts: Tensor) -> Tensor:
    return scales.fused(op, arrays.concatenate(parts, op.option("Axis")))


@converts(QUANTIZED, "CONCATENATION")
def quantized_concatenation(op: Operator, *parts: Tensor) -> Tensor | None:
    if not scales.is_8_bit(*op.inputs, *op.outputs) or op.option("FusedActivationFunction"):
        return None
    *sources, scale, zero = scales.operands(*map(op.operand, range(len(parts))), op.outputs[0])
    axis = parts[0].axis(op.option("Axis"))
    return emit(relay.qnn.concatenate, list(parts), sources[::2], sources[1::2], scale, zero, axis)


@converts(SELECTING, "PACK")
def pack(op: Operator, *parts: Tensor) -> Tensor:
    return arrays.stack(parts, op.option("Axis"))


@converts(SELECTING, "UNPACK")
def unpack(op: Operator, x: Tensor) -> list[Tensor]:
    return arrays.unstack(x, op.option("Axis"))


@converts(SELECTING, "SPLIT")
def split(op: Operator, axis: Tensor, x: Tensor) -> list[Tensor]:
    along, parts = x.axis(axis.value.item()), len(op.outputs)
    return arrays.split(x, [x.shape[along] // parts] * parts, along)


@converts(SELECTING, "SPLIT_V")
def split_unevenly(op: Operator, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    along = x.axis(axis.value.item())
    rest = x.shape[along] - sum(sizes.ints()) - 1
    return arrays.split(x, [rest if size == -1 else size for size in sizes.ints()], along)


@converts(SELECTING, "PAD", "PADV2", "MIRROR_PAD")
def pad(op: Operator, x: Tensor, pads: Tensor, value: Tensor | None = None) -> Tensor:
    pairs = pads.value.tolist()
    if op.name == "MIRROR_PAD":
        return arrays.pad(x, pairs, mode="symmetric" if op.option("Mode") else "reflect")
    return arrays.pad(x, pairs, value or _zero(op, x))


def _zero(op: Operator, x: Tensor) -> Tensor:
    result = op.outputs[0]
    return x.like(result.zero_point if result.quantization and not x.is_float else 0)


@converts(SELECTING, "SELECT", "SELECT_V2")
def select(op: Operator, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    by_row = op.name == "SELECT" and condition.rank == 1
    return where(condition.along(0, x) if by_row else condition, x, y)


@converts(SELECTING, "DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def move_blocks(op: Operator, x: Tensor) -> Tensor:
    (_, height, width, depth), block = x.shape, op.option("BlockSize")
    limits.check_shape([block, block])
    spreads = op.name == "DEPTH_TO_SPACE"
    if not block or (depth % block**2 if spreads else height % block or width % block):
        raise Error(f"blocks of {block} do not fit the shape {x.shape}")
    return emit(relay.nn.depth_to_space if spreads else relay.nn.space_to_depth, x, block, "NHWC")


@converts(SELECTING, "SPACE_TO_BATCH_ND")
def space_to_batch(op: Operator, x: Tensor, blocks: Tensor, pads: Tensor) -> Tensor:
    x = arrays.pad(x, [(0, 0), *pads.value.tolist(), (0, 0)], _zero(op, x))
    pairs = [(n // block, block) for n, block in zip(x.shape[1:-1], blocks.ints(), strict=True)]
    cut = x.reshape(x.shape[0], *(extent for pair in pairs for extent in pair), x.shape[-1])
    last = cut.rank - 1
    moved = cut.transpose(*range(2, last, 2), 0, *range(1, last, 2), last)
    return moved.reshape(-1, *(outer for outer, _ in pairs), x.shape[-1])


@converts(SELECTING, "BATCH_TO_SPACE_ND")
def batch_to_space(op: Operator, x: Tensor, blocks: Tensor, crops: Tensor) -> Tensor:
    count = blocks.size
    cut = x.reshape(*blocks.ints(), -1, *x.shape[1:])
    pairs = (axis for block in range(count) for axis in (count + 1 + block, block))
    image = [n * block for n, block in zip(x.shape[1:-1], blocks.ints(), strict=True)]
    whole = cut.transpose(count, *pairs, -1).reshape(-1, *image, x.shape[-1])
    return arrays.pad(whole, [(0, 0), *(-crops.value).tolist(), (0, 0)])
