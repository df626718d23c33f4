"""Write the benchmark's ONNX models into a folder. Runs in an environment that has PyTorch."""

import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from testbed.torch_models import calibrated, timm, torchvision

PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_dynamic": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "whisper_encoder": ("Xenova/whisper-tiny", "onnx/encoder_model.onnx"),
}
PRETRAINED = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}
SEEDED = {
    "mobilenet_v2": lambda: timm.create_model("mobilenetv2_100"),
    "efficientnet_b0": lambda: timm.create_model("efficientnet_b0"),
    "deit_tiny": lambda: timm.create_model("deit_tiny_patch16_224"),
    "shufflenet_v2": torchvision.models.shufflenet_v2_x1_0,
    "densenet121": torchvision.models.densenet121,
}


def export(name: str, path: Path) -> None:
    if name in PUBLISHED:
        shutil.copyfile(hf_hub_download(*PUBLISHED[name]), path)
        return
    torch.manual_seed(0)
    if name in PRETRAINED:
        model = timm.create_model(PRETRAINED[name], pretrained=True)
    else:
        model = calibrated(SEEDED[name]())
    example = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(
        model.eval(), example, path, input_names=["input"], opset_version=17, dynamo=False
    )


def main(folder: str, *names: str) -> None:
    for name in names:
        print(f"exporting {name}", file=sys.stderr)
        partial = Path(folder, f"{name}.partial")
        export(name, partial)
        partial.replace(partial.with_suffix(".onnx"))


if __name__ == "__main__":
    main(*sys.argv[1:])
