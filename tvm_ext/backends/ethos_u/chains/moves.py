"""Operators that only move values."""

import numpy as np

from tvm_ext.backends.backend import RESHAPES, Chain, Unsupported, require
from tvm_ext.backends.ethos_u.chains.layer import (
    FULL_RANGE,
    Layer,
    Operand,
    Order,
    Reader,
    constant_of,
    offset_of,
)
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.slices import read_slice


def _moving(operator: str, node: Node, *vectors: object, order: Order = Order.GIVEN) -> Layer:
    constants = (Operand(np.array(vector, "int32")) for vector in vectors)
    return Layer(operator, (Operand(node.inputs[0]), *constants), order=order)


def _transpose(node: Node, _: Chain) -> Layer:
    rank = len(node.shape)
    axes = node.attrs["axes"] or reversed(range(rank))
    return _moving("TRANSPOSE", node, [axis % rank for axis in axes])


def _slice(node: Node, _: Chain) -> Layer:
    ranges = read_slice(node)
    if ranges is None or any(kept.step != 1 for kept in ranges):
        raise Unsupported("its steps are not 1")
    return _moving("SLICE", node, [kept.start for kept in ranges], node.shape)


def _concatenate(node: Node, _: Chain) -> Layer:
    pieces = node.inputs[0]
    require(pieces.kind is Kind.TUPLE and len(pieces.users) == 1, "its tuple is not its own")
    options = {"Axis": node.attrs["axis"] % len(node.shape)}
    operands = tuple(map(Operand, pieces.inputs))
    return Layer("CONCATENATION", operands, options=options, order=Order.EITHER)


def _resize(node: Node, _: Chain) -> Layer:
    """Under these conventions, a whole factor repeats each pixel."""
    attrs, layout = node.attrs, node.attrs["layout"]
    require(layout in ("NHWC", "NCHW"), f"its layout is {layout}, not NHWC or NCHW")
    before, after = ([x.shape[layout.index(a)] for a in "HW"] for x in (node.inputs[0], node))
    convention = attrs["coordinate_transformation_mode"], attrs["rounding_method"]
    repeats = convention in (
        *(("asymmetric", rounding) for rounding in ("", "floor")),
        *(("half_pixel", rounding) for rounding in ("round_prefer_floor", "round_prefer_ceil")),
    )
    is_whole = not np.remainder(after, before).any()
    require(attrs["method"] == "nearest_neighbor" and repeats and is_whole, "it interpolates")
    order = Order.CHANNELS_LAST if layout == "NCHW" else Order.GIVEN
    return _moving("RESIZE_NEAREST_NEIGHBOR", node, after, order=order)


def _pad(node: Node, _: Chain) -> Layer:
    widths = node.attrs["pad_width"]
    value = constant_of(node.inputs[1], "its value").item() - offset_of(node.tensor.dtype)
    require(node.attrs["pad_mode"] == "constant", "it does not pad with a constant")
    require(np.min(widths) >= 0, "it crops")
    require(FULL_RANGE[0] <= value <= FULL_RANGE[1] and value % 1 == 0, "its value is no byte")
    data = Operand(node.inputs[0])
    return Layer(None, (data,), padding=widths, padding_value=int(value), order=Order.EITHER)


READERS: dict[str, Reader] = {
    **dict.fromkeys(RESHAPES, lambda node, _: _moving("RESHAPE", node, node.shape)),
    "transpose": _transpose,
    "strided_slice": _slice,
    "concatenate": _concatenate,
    "image.resize2d": _resize,
    "nn.pad": _pad,
}
