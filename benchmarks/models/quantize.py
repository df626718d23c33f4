"""Quantize the benchmark's ONNX models with ONNX Runtime's own tools."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

_CALIBRATION_IMAGES = 4


class _Images(quantization.CalibrationDataReader):
    """Noise like the benchmark's own inputs."""

    def __init__(self) -> None:
        shape = (_CALIBRATION_IMAGES, 1, 3, 224, 224)
        images = np.random.default_rng(0).uniform(-1, 1, shape).astype("float32")
        self._feeds = ({"input": image} for image in images)

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def qdq(source: Path, path: Path) -> None:
    options = {"per_channel": True, "reduce_range": True}
    quantization.quantize_static(
        source, path, _Images(), activation_type=quantization.QuantType.QUInt8, **options
    )


def four_bits(source: Path, path: Path, operators: tuple[str, ...] = ("MatMul",)) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    options = {"block_size": 32, "is_symmetric": True, "accuracy_level": 4}
    quantizer = MatMulNBitsQuantizer(_untied(source), op_types_to_quantize=operators, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def _untied(source: Path) -> onnx.ModelProto:
    """The quantizer passes over a product whose weight is an embedding, transposed."""
    model = onnx.load(source)
    weights = {weight.name: weight for weight in model.graph.initializer}
    for node in list(model.graph.node):
        if node.op_type == "Transpose" and node.input[0] in weights:
            order = next((list(attribute.ints) for attribute in node.attribute), None)
            turned = onnx.numpy_helper.to_array(weights[node.input[0]]).transpose(order)
            model.graph.initializer.append(onnx.numpy_helper.from_array(turned, node.output[0]))
            model.graph.node.remove(node)
    return model


RECIPES: dict[str, Callable[[Path, Path], None]] = {"qdq": qdq, "q4": four_bits}
