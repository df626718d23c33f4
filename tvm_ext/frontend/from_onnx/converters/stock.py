"""TVM's own converters, for the versions and attributes that they read rightly."""

from typing import Any

import numpy as np
from tvm.relay.frontend import onnx as tvm_onnx

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import (
    Tensor,
    emit_all,
)
from tvm_ext.support.errors import Unsupported


def _stock(node: Node, *inputs: Tensor | None, **changed: Any) -> tuple[Tensor, ...]:
    attrs = {k: v.encode() if isinstance(v, str) else v for k, v in (node.attrs | changed).items()}
    convert = getattr(tvm_onnx, node.op).get_converter(node.version)
    return tuple(emit_all(lambda *exprs: convert(tvm_onnx.onnx_input(exprs), attrs, {}), *inputs))


@converts("MaxRoiPool")
def max_roi_pool(node: Node, x: Tensor, regions: Tensor) -> tuple[Tensor, ...]:
    return _stock(node, x, regions)


@converts("RoiAlign")
def roi_align(node: Node, x: Tensor, regions: Tensor, batches: Tensor) -> tuple[Tensor, ...]:
    # TVM takes the maximum of other samples, and widens each region to a pixel at least.
    node.choice("mode", {"avg": None})
    node.choice("coordinate_transformation_mode", {"output_half_pixel": None, None: None})
    return _stock(node, x, regions, arrays.wrapped(batches, x.shape[0]))


@converts("GridSample")
def grid_sample(node: Node, x: Tensor, grid: Tensor) -> tuple[Tensor, ...] | Tensor:
    # "nearest" is left out: TVM rounds halves away from zero.
    modes = {"linear": "bilinear", "bilinear": "bilinear", "cubic": "bicubic", "bicubic": "bicubic"}
    if x.rank != 4 or grid.shape[::3] != (x.shape[0], 2):
        raise Unsupported(
            f"a grid of shape {grid.shape} on a tensor of shape {x.shape} is not supported"
        )
    return _stock(node, x, grid, mode=node.choice("mode", modes))


@converts("NonMaxSuppression")
def non_max_suppression(
    node: Node, boxes: Tensor, scores: Tensor, *bounds: Tensor | None
) -> tuple[Tensor, ...]:
    count, overlap, least = (*bounds, None, None, None)[:3]
    if count is None or (count.array is not None and count.array.item() <= 0):
        return (Tensor.of(np.zeros((0, 3), "int64")),)  # TVM would keep all boxes
    # TVM also suppresses at an overlap that equals the threshold, and never at a threshold of 0.
    overlap = (overlap or boxes.like(0)) * (1 + 2**-23) + 1e-30
    return _stock(node, boxes, scores, count, overlap, least or scores.like(-np.inf))
