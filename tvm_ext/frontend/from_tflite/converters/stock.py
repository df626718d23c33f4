"""TVM's own converters, for the operators that they read rightly."""

from typing import Any

import numpy as np
from tvm import relay
from tvm.relay.frontend import tflite as tvm_tflite
from tvm.relay.frontend.tflite_flexbuffer import FlexBufferDecoder

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import REAL, converts
from tvm_ext.ir.builder import (
    Tensor,
    emit_all,
    where,
)
from tvm_ext.ir.graph import constant
from tvm_ext.support.errors import Error, Unsupported


class _OneOperator(tvm_tflite.OperatorConverter):
    """TVM's converter, on operands that we have read and dequantized, not on the file's."""

    def __init__(self, op: Operator, operands: list[relay.Expr]) -> None:
        super().__init__(model=None, subgraph=None, exp_tab=self)
        self._slots = {slot.index: slot for slot in (*op.inputs, *op.outputs) if slot}
        self._exprs = {slot.index: x for slot, x in zip(op.inputs, operands, strict=True) if slot}

    def get_tensors(self, indices: np.ndarray) -> list[tvm_tflite.TensorWrapper]:
        return [tvm_tflite.TensorWrapper(i, self._slots[i].table, None) for i in indices]

    def has_expr(self, index: int) -> bool:
        return True

    def get_expr(self, index: int) -> relay.Expr:
        return self._exprs[index]

    def get_tensor_value(self, tensor: tvm_tflite.TensorWrapper, is_sparse: bool = False) -> Any:
        if not isinstance(expr := self._exprs[tensor.tensor_idx], relay.Constant):
            raise Unsupported("one of its parameters is not a constant")
        return expr.data.numpy()

    def new_const(self, value: np.ndarray, **_: Any) -> relay.Constant:
        return constant(value)


def _stock(name: str, op: Operator, *inputs: Tensor) -> list[Tensor]:
    return emit_all(lambda exprs: _OneOperator(op, exprs).convert_map[name](op.table), list(inputs))


@converts(REAL, "LOCAL_RESPONSE_NORMALIZATION")
@converts(REAL, "MATRIX_SET_DIAG", "ONE_HOT", "REVERSE_SEQUENCE")
def as_it_is(op: Operator, *inputs: Tensor) -> list[Tensor]:
    op.options.read |= {"Min", "Max", "NumBits", "NarrowRange", "Radius", "Bias", "Alpha", "Beta"}
    op.options.read |= {"Axis", "SeqDim", "BatchDim", "FusedActivationFunction"}
    return _stock(op.name, op, *inputs)


@converts(REAL, "TFLite_Detection_PostProcess (custom)")
def detections(op: Operator, boxes: Tensor, scores: Tensor, anchors: Tensor) -> list[Tensor]:
    """Boxes, classes and scores, with zeros after the last detection, and their number."""
    options = FlexBufferDecoder(op.table.CustomOptionsAsNumpy().tobytes()).decode()
    if options.get("use_regular_nms") or options["max_classes_per_detection"] != 1:
        raise Unsupported(
            "only the fast suppression with one class for each detection is supported"
        )
    if boxes.shape != (1, *anchors.shape) or scores.shape[:2] != boxes.shape[:2]:
        raise Error(f"{boxes.shape} boxes, {scores.shape} scores and the anchors do not fit")
    if scores.shape[2] == options["num_classes"]:  # TVM always skips a background class
        scores = arrays.pad(scores, [(0, 0), (0, 0), (1, 0)])
    *fields, count = _stock("DETECTION_POSTPROCESS", op, boxes, scores, anchors)
    found = Tensor.of(arrays.arange(fields[0].shape[1]), "int32") < count
    zeroed = [where(found.along(1, field), field, 0) for field in fields]
    return [*zeroed, count.astype("float32")]
