"""Write the models of this folder: narrow timm networks, by PyTorch's default ONNX exporter.

Run it from the checkout's root, in an environment that has PyTorch, timm and onnxscript:

    python -m tests.frontend.exports.export
"""

from pathlib import Path

import torch

from testbed.torch_models import calibrated, timm

MODELS = {
    "resnet": lambda: timm.models.ResNet(
        timm.models.resnet.BasicBlock,
        (1, 1, 1, 1),
        channels=(8, 8, 8, 16),
        num_classes=10,
        stem_type="deep",
        stem_width=8,
    ),
    "efficientnet": lambda: timm.models.efficientnet._gen_efficientnet(
        "efficientnet_b0", channel_multiplier=0.03, depth_multiplier=0.25, num_classes=10
    ),
    "vit": lambda: timm.models.VisionTransformer(
        img_size=224, patch_size=16, embed_dim=16, depth=2, num_heads=2, num_classes=10
    ),
}

for name, opset in [("resnet", None), ("efficientnet", None), ("vit", None), ("vit", 23)]:
    torch.manual_seed(0)
    program = torch.onnx.export(
        calibrated(MODELS[name]()).eval(),
        (torch.zeros(2, 3, 224, 224),),
        input_names=["input"],
        dynamic_shapes=({0: "batch"},),
        opset_version=opset,
    )
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(Path(__file__).with_name(f"{name}{opset or ''}.onnx"), external_data=True)
