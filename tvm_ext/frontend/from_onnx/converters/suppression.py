"""Non-maximum suppression, through TVM's own converter."""

import numpy as np
from tvm import relay
from tvm.relay.frontend import onnx as tvm_onnx

from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, emit, emit_all, where


@converts("NonMaxSuppression")
def non_max_suppression(
    node: Node, boxes: Tensor, scores: Tensor, *bounds: Tensor | None
) -> tuple[Tensor, ...]:
    count, overlap, least = (*bounds, None, None, None)[:3]
    if count is None or (count.array is not None and count.array.item() <= 0):
        return (Tensor.of(np.zeros((0, 3), "int64")),)  # TVM would keep all boxes
    # TVM also suppresses at an overlap that equals the threshold, and never at a threshold of 0.
    overlap = (overlap or boxes.like(0)) * (1 + 2**-23) + 1e-30
    convert = tvm_onnx.NonMaxSuppression.get_converter(node.version)
    attrs = {"center_point_box": node["center_point_box"]}
    # TVM takes a score that is not positive for a box that is gone, so it gets the scores' ranks.
    ranks = emit(relay.argsort, emit(relay.argsort, scores, is_ascend=False), dtype="float32")
    keys = where(scores > least.reshape(), 2**24 - ranks, 0) if least else 2**24 - ranks
    operands = boxes, keys, count, overlap, keys.like(0)
    return tuple(emit_all(lambda *exprs: convert(tvm_onnx.onnx_input(exprs), attrs, {}), *operands))
