"""PyTorch networks with seeded weights. Runs in an environment that has PyTorch and timm."""

import torch

# The CPU build of torchvision's compiled operators may be absent; only their schemas are needed.
for _name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor a, Tensor b, float c) -> Tensor")

import timm  # noqa: E402
import torchvision  # noqa: E402

__all__ = ["calibrated", "timm", "torchvision"]


def calibrated(model: torch.nn.Module) -> torch.nn.Module:
    """Give fresh weights the statistics of trained ones, or activations vanish with depth."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model.train()(torch.rand(8, 3, 224, 224) * 2 - 1)
    return model
