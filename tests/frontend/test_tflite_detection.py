"""Suppressing boxes, against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from tests.frontend.tflite_files import (
    Writer,
    assert_matches_litert,
    loaded_and_compiled,
    spanning_inputs,
)
from tvm_ext.checking.peers import run_litert
from tvm_ext.checking.running import run_executor


@pytest.mark.parametrize(
    ("background", "changes"),
    [
        (1, {}),
        (0, {"nms_score_threshold": -0.75, "max_classes_per_detection": 2}),
        (1, {"nms_score_threshold": 0.0, "use_regular_nms": True, "detections_per_class": 3}),
        (0, {"use_regular_nms": True, "max_detections": 40}),
    ],
    ids=["fast", "negative scores", "few of each class", "regular"],
)
def test_detection_post_processing(background, changes, tmp_path):
    m = Writer()
    anchors = m.const(m.rng.uniform(0.3, 0.7, (30, 4)), "float32")
    options = {"max_detections": 12, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"nms_score_threshold": 0.625, "nms_iou_threshold": 0.25}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0} | changes
    operands = [m.input((1, 30, 6)), m.input((1, 30, 3 + background)), anchors]
    m.op("TFLite_Detection_PostProcess", operands, options=flexbuffers.Dumps(options), count=4)
    mod, executor = loaded_and_compiled(path := m.save(tmp_path))
    per_box = options["max_classes_per_detection"]
    for _ in range(20):
        inputs = spanning_inputs(mod, m.rng)
        if per_box == 1:  # ties, and scores at the threshold
            inputs["t2"] = np.round(inputs["t2"] * 8) / 8
        *ours, our_count = run_executor(executor, inputs)
        *fields, count = run_litert(path.read_bytes(), inputs)
        assert our_count == count > 0
        for field, found in zip(fields, ours, strict=True):
            field[:, int(count.item()) * per_box :] = 0  # LiteRT leaves these unset
            np.testing.assert_allclose(found, field, atol=1e-5)


def test_hard_and_soft_suppression(tmp_path):
    m = Writer()
    boxes, scores = m.input((20, 4)), m.input((20,))

    def bounds(count, *reals):
        return [boxes, scores, m.const(count), *(m.const(real, "float32") for real in reals)]

    for operands in [bounds(25, 0.2, -0.8), bounds(3, 0, 0.1)]:
        m.op("NON_MAX_SUPPRESSION_V4", operands, ["int32", "int32"])
    for operands in [bounds(6, 0.3, 0.1, 0), bounds(4, 0.6, 0.55, 0.1)]:
        m.op("NON_MAX_SUPPRESSION_V5", operands, ["int32", "float32", "int32"])
    assert_matches_litert(m.save(tmp_path), runs=20)
