"""Decoding boxes, and suppressing those that overlap. Results end in zeros."""

from dataclasses import dataclass

import numpy as np
from flatbuffers import flexbuffers
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import REAL, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, emit_all, where
from tvm_ext.support.errors import Error, Unsupported


@dataclass(frozen=True)
class _Kept:
    """A fixed number of entries by falling score, of which the first `count` are real."""

    classes: Tensor
    boxes: Tensor
    count: Tensor

    def zeroed(self, field: Tensor) -> Tensor:
        is_real = self.count.like(arrays.arange(field.shape[0])) < self.count
        return where(is_real.along(0, field), field, 0)


@converts(REAL, "TFLite_Detection_PostProcess (custom)")
def detections(op: Operator, offsets: Tensor, scores: Tensor, anchors: Tensor) -> list[Tensor]:
    """Boxes, classes and scores, and their number."""
    options = flexbuffers.Loads(op.custom_options)
    total, classes = int(options["max_detections"]), int(options["num_classes"])
    per_box, is_regular = int(options["max_classes_per_detection"]), options.get("use_regular_nms")
    fits = offsets.shape[:2] == scores.shape[:2] == (1, anchors.shape[0])
    if not fits or scores.shape[2] - classes not in (0, 1):
        raise Error(f"{offsets.shape} boxes, {scores.shape} scores and the anchors do not fit")
    limits.check_shape([total, per_box], elements=limits.MADE_ELEMENTS)
    boxes = _decoded(offsets.reshape(*offsets.shape[1:]), anchors, options)
    scores = scores.reshape(*scores.shape[1:]).sliced({1: slice(-classes, None)})
    # A score at its threshold stays, and so does a box at its.
    floor = Tensor.of(np.nextafter(np.float32(options["nms_score_threshold"]), -np.inf))
    overlap = Tensor.of(np.nextafter(np.float32(options["nms_iou_threshold"]), np.inf))
    if is_regular:
        per_class = min(int(options.get("detections_per_class", 100)), total)
        kept = _suppressed(boxes, scores.transpose(1, 0), floor, overlap, per_class, total)
        labels = kept.classes.reshape(-1, 1)
        values = _rows(scores.reshape(-1, 1), kept.boxes * classes + kept.classes)
    else:
        best = emit(relay.max, scores, 1).reshape(1, -1)
        kept = _suppressed(boxes, best, floor, overlap, total, total)
        values, labels = arrays.top_k(
            _rows(scores, kept.boxes), min(per_box, classes), 1, largest=True
        )
    corners = arrays.broadcast(_rows(boxes, kept.boxes).reshape(-1, 1, 4), (*labels.shape, 4))
    fields = []
    for field in map(kept.zeroed, (corners, labels.astype("float32"), values)):
        rest = field.shape[2:]
        rows = field if is_regular else field.resize((total, per_box, *rest))
        fields.append(rows.reshape(1, -1, *rest).resize((1, total * per_box, *rest)))
    return [*fields, kept.count.astype("float32").reshape(1)]


def _decoded(offsets: Tensor, anchors: Tensor, options: dict) -> Tensor:
    """Corners, from centres and sizes that are relative to the anchors'. Keypoints are dropped."""

    def pair(x: Tensor, start: int) -> Tensor:
        return x.sliced({1: slice(start, start + 2)}).astype("float64")

    units = np.array([options[f"{name}_scale"] for name in "yxhw"], "float32")
    sizes = pair(anchors, 2)
    centres = (pair(offsets, 0) / units[:2] * sizes + pair(anchors, 0)).astype("float32")
    halves = (elementwise("exp", pair(offsets, 2) / units[2:]) * (sizes * 0.5)).astype("float32")
    return arrays.concatenate([centres - halves, centres + halves], 1)


@converts(REAL, "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def suppression(
    op: Operator,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    overlap: Tensor,
    floor: Tensor,
    sigma: Tensor | None = None,
) -> list[Tensor]:
    total, overlap, floor = limit.value.item(), overlap.reshape(), floor.reshape()
    if boxes.shape != (*scores.shape, 4):
        raise Error(f"{boxes.shape} boxes do not fit {scores.shape} scores")
    if sigma and sigma.value.item() > 0 and total:
        kept, values = _softly(boxes, scores, floor, overlap, total, sigma.value.item())
    else:
        kept = _suppressed(boxes, scores.reshape(1, -1), floor, overlap, total, total)
        values = _rows(scores, kept.boxes)
    indices, count = kept.zeroed(kept.boxes).astype("int32"), kept.count.astype("int32")
    return [indices, kept.zeroed(values), count] if sigma else [indices, count]


def _suppressed(
    boxes: Tensor, scores: Tensor, floor: Tensor, overlap: Tensor, per_class: int, total: int
) -> _Kept:
    """Class by class, the boxes that score over `floor` and meet no better one by `overlap`."""
    (classes, length), keys = scores.shape, scores
    if floor.array is None or floor.array < 0:  # TVM's operator is right only for positive scores
        if scores.size > 2**24:
            raise Unsupported("so many scores need a threshold that is constant and positive")
        order = emit(relay.argsort, scores.reshape(-1), is_ascend=False)
        keys = (scores.size - emit(relay.argsort, order)).astype("float32").reshape(*scores.shape)
    pairs, keys, count = emit_all(
        relay.vision.all_class_non_max_suppression,
        boxes.reshape(1, -1, 4),
        where(scores > floor, keys, 0).reshape(1, classes, length),
        where(overlap > 0, Tensor.of(per_class, "int32"), 1),
        elementwise("maximum", overlap, 1e-30),  # at zero, TVM would keep none
        0.0,
        "tensorflow",
    )
    pairs, found = pairs.reshape(-1, 2), classes * min(per_class, length)
    if classes > 1:
        keys = keys.reshape(-1).resize([found])
        pairs = _rows(pairs, arrays.top_k(keys, min(found, total), 0, largest=True)[1])
    labels, indices = arrays.unstack(pairs.resize((total, 2)), 1)
    return _Kept(labels, indices, elementwise("minimum", count.reshape(), total))


def _softly(
    boxes: Tensor, scores: Tensor, floor: Tensor, overlap: Tensor, total: int, sigma: float
) -> tuple[_Kept, Tensor]:
    """Each choice lowers the scores of the boxes that it meets, so the steps are unrolled."""
    ends = arrays.split(boxes, [2, 2], 1)
    low, high = elementwise("minimum", *ends), elementwise("maximum", *ends)
    areas, numbers = emit(relay.prod, high - low, 1), Tensor.of(arrays.arange(scores.size), "int32")
    choices, values = [], []
    for _ in limits.steps(min(total, scores.size)):
        scores = where(scores > floor, scores, -np.inf)
        choices.append(best := emit(relay.argmax, scores, keepdims=True))
        values.append(_rows(scores, best))
        sides = elementwise("minimum", high, _rows(high, best))
        sides -= elementwise("maximum", low, _rows(low, best))
        common = emit(relay.prod, elementwise("maximum", sides, 0), 1)
        share = where(common > 0, common / (areas + _rows(areas, best) - common), 0)
        lowered = scores * elementwise("exp", share * share * (-0.5 / sigma))
        scores = where(
            numbers.equals(best), scores.like(-np.inf), where(share < overlap, lowered, -np.inf)
        )
    indices, found = (arrays.concatenate(parts, 0) for parts in (choices, values))
    count = emit(relay.sum, (found > floor).astype("int32"))
    return _Kept(Tensor.of(0), indices.resize([total]), count), found.resize([total])


def _rows(x: Tensor, indices: Tensor) -> Tensor:
    return emit(relay.take, x, indices, axis=0)
