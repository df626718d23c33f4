"""The operators of `ai.onnx.ml` that prepare numeric features."""

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, where


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return arrays.take(x if x.rank > 1 else x.reshape(1, -1), indices.reshape(-1), -1)


@converts("ai.onnx.ml.Binarizer")
def binarize(node: Node, x: Tensor) -> Tensor:
    return ((x if x.is_float else x.astype("float32")) > node["threshold"]).astype(x.dtype)


@converts("ai.onnx.ml.Scaler")
def scale_features(node: Node, x: Tensor) -> Tensor:
    x = x if x.is_float else x.astype("float32")
    return ((x - node.get("offset", 0)) * node.get("scale", 1)).astype("float32")


@converts("ai.onnx.ml.Imputer")
def impute(node: Node, x: Tensor) -> Tensor:
    kind = "float" if x.is_float else "int64"
    replaced = node[f"replaced_value_{kind}"]
    is_missing = elementwise("isnan", x) if np.isnan(replaced) else x.equals(replaced)
    return where(is_missing, x.like(node[f"imputed_value_{kind}s"]), x)


@converts("ai.onnx.ml.Normalizer")
def normalize_features(node: Node, x: Tensor) -> Tensor:
    x = x.astype("float32")
    norms = {
        "MAX": lambda: emit(relay.max, x, -1, keepdims=True),
        "L1": lambda: emit(relay.sum, abs(x), -1, keepdims=True),
        "L2": lambda: elementwise("sqrt", emit(relay.sum, x * x, -1, keepdims=True)),
    }
    norm = node.choice("norm", norms)()
    return where(norm.equals(0), x, x / norm)
