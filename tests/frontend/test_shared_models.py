"""Real models, through `load` and `build`, against the runtimes that they were made for."""

import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.frontend.onnx_files import assert_matches_onnxruntime
from tests.frontend.tflite_files import Writer, assert_matches_litert
from tests.support import shared


@pytest.mark.parametrize(
    "name",
    [
        "tflm_dtln",
        "tiny_ad_int8",
        "tiny_kws_int8",
        "tiny_resnet_int8",
        "tiny_vww_int8",
    ],
)
def test_int8_models_are_exact_on_100_inputs(name):
    assert_matches_litert(shared(f"models/{name}.tflite"), runs=100)


def test_int8_mobilenet_is_exact():
    """On fewer inputs, since LiteRT's reference kernels are slow."""
    assert_matches_litert(shared("models/tflm_mobilenet_v2_int8.tflite"), runs=10)


def test_a_model_that_only_tflite_micro_accepts(tmp_path):
    """Its biases have the scale axis of their weights. LiteRT runs a copy without that fault."""
    path, mended = shared("models/tflm_person_detect.tflite"), Writer()
    mended.model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    for tensor in mended.model.subgraphs[0].tensors:
        if len(tensor.shape) == 1 and tensor.quantization:
            tensor.quantization.quantizedDimension = 0
    assert_matches_litert(path, runs=100, reference=mended.save(tmp_path))


@pytest.mark.parametrize(
    "name",
    [
        "mp_face_detection_full_range_sparse",
        "mp_face_detection_short_range",
        "mp_face_landmark",
        "mp_hand_landmark_lite",
        "tflm_lstm_f32",
        "tiny_kws_hybrid",
        "tiny_resnet_f32",
        "tiny_vww_f32",
    ],
)
def test_float_models(name):
    assert_matches_litert(shared(f"models/{name}.tflite"), tolerance=1e-3)


def test_selfie_segmentation():
    """Only LiteRT's default delegate knows MediaPipe's transposed convolution."""
    path = shared("models/mp_selfie_segmentation.tflite")
    assert_matches_litert(path, tolerance=1e-3, kernels="AUTO")


def test_text_direction_classifier():
    assert_matches_onnxruntime(shared("models/ocr_cls.onnx"), shapes={"x": (1, 3, 48, 192)})
