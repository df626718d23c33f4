"""The benchmark's models, and how to obtain those that are not in the shared folder."""

import subprocess
import sys
import venv
from dataclasses import dataclass, field
from pathlib import Path

from testbed.shared_files import ROOT, SHARED

CACHE = ROOT / "benchmarks" / ".cache"
FLOAT, TRANSFORMERS, INT8, QUANTIZED = "Float CNNs", "Transformers", "int8", "Quantized ONNX"
OPTIMISED = "Optimised ONNX"
OTHERS = "Segmentation, detection, speech"
_TOKENS: dict[str, tuple[int, ...]] = dict.fromkeys(
    ("input_ids", "attention_mask", "token_type_ids"), (1, 128)
)


@dataclass(frozen=True)
class Model:
    file: str
    group: str
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    original: str = ""  # the float model that this one was made from
    recipe: str = ""  # how, in `quantize.py` or `optimise.py`, unless its publisher did that
    has_custom_operator: bool = False  # which OpenVINO cannot read

    @property
    def name(self) -> str:
        return Path(self.file).stem

    @property
    def is_onnx(self) -> bool:
        return self.file.endswith(".onnx")

    @property
    def path(self) -> Path:
        return (CACHE if self.is_onnx else SHARED / "models") / self.file


MODELS = {
    model.name: model
    for model in (
        Model("resnet18.onnx", FLOAT),
        Model("resnet50.onnx", FLOAT),
        Model("mobilenet_v2.onnx", FLOAT),
        Model("efficientnet_b0.onnx", FLOAT),
        Model("shufflenet_v2.onnx", FLOAT),
        Model("densenet121.onnx", FLOAT),
        Model("tiny_vww_f32.tflite", FLOAT),
        Model("mp_hand_landmark_lite.tflite", FLOAT),
        Model("mp_face_detection_short_range.tflite", FLOAT),
        Model("mp_selfie_segmentation.tflite", OTHERS, has_custom_operator=True),
        Model("mp_face_detection_full_range_sparse.tflite", OTHERS),
        Model("whisper_encoder.onnx", OTHERS, {"input_features": (1, 80, 3000)}),
        Model("deit_tiny.onnx", TRANSFORMERS),
        Model("minilm.onnx", TRANSFORMERS, _TOKENS),
        Model("minilm_extended.onnx", OPTIMISED, _TOKENS, original="minilm", recipe="extended"),
        Model("minilm_bert.onnx", OPTIMISED, _TOKENS, original="minilm", recipe="bert"),
        Model("tiny_kws_int8.tflite", INT8),
        Model("tiny_vww_int8.tflite", INT8),
        Model("tiny_resnet_int8.tflite", INT8),
        Model("tflm_mobilenet_v2_int8.tflite", INT8),
        Model("resnet18_qdq.onnx", QUANTIZED, original="resnet18", recipe="qdq"),
        Model("resnet50_qdq.onnx", QUANTIZED, original="resnet50", recipe="qdq"),
        Model("mobilenet_v2_qdq.onnx", QUANTIZED, original="mobilenet_v2", recipe="qdq"),
        Model("minilm_dynamic.onnx", QUANTIZED, _TOKENS, original="minilm"),
        Model("minilm_q4.onnx", QUANTIZED, _TOKENS, original="minilm", recipe="q4"),
    )
}


def obtain(models: list[Model]) -> list[Model]:
    """Export and quantize the ONNX models that are missing. Returns the models that are there."""
    needed = [*models, *(MODELS[model.original] for model in models if model.original)]
    absent = {model.name: model for model in needed if model.is_onnx and not model.path.exists()}
    if missing := [name for name, model in absent.items() if not model.recipe]:
        environment = CACHE / "exporter"
        venv.create(environment, with_pip=True)
        python = str(environment / "bin" / "python")
        install = [python, "-m", "pip", "install", "--quiet"]
        needs = ["onnx", "numpy", "pillow", "pyyaml", "huggingface_hub", "safetensors"]
        subprocess.check_call([*install, "torch==2.13.0", *needs])
        subprocess.check_call([*install, "--no-deps", "timm", "torchvision"])
        subprocess.check_call([python, "-m", "benchmarks.models.export", CACHE, *missing], cwd=ROOT)
    for model in absent.values():
        if model.recipe:
            from benchmarks.models import optimise, quantize

            partial = model.path.with_suffix(".partial")
            (quantize.RECIPES | optimise.RECIPES)[model.recipe](
                MODELS[model.original].path, partial
            )
            partial.replace(model.path)
    for model in models:
        if not model.path.exists():
            print(f"skipping {model.name}: get it with python -m testbed.fetch", file=sys.stderr)
    return [model for model in models if model.path.exists()]
