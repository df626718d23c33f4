"""The operators of `ai.onnx.ml` that prepare numeric features."""

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, where
from tvm_ext.support.errors import Unsupported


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


@converts("ai.onnx.ml.FeatureVectorizer")
def join_features(node: Node, *parts: Tensor) -> Tensor:
    """Each part is cut, or filled up with zeros, to its stated width."""
    rows = [x.reshape(x.shape[0] if x.rank > 1 else 1, -1).astype("float32") for x in parts]
    pairs = zip(rows, node["inputdimensions"], strict=True)
    return arrays.concatenate([x.resize((x.shape[0], width)) for x, width in pairs], 1)


@converts("ai.onnx.ml.OneHotEncoder")
def encode_categories(node: Node, x: Tensor) -> Tensor:
    """Without `zeros`, the runtime fails on an unknown category. Here it gives zeros too."""
    if node.get("cats_strings"):
        raise Unsupported("categories that are strings are not supported")
    return arrays.unsqueeze(x.astype("int64"), [-1]).equals(node["cats_int64s"]).astype("float32")


@converts("ai.onnx.ml.LabelEncoder")
def encode_labels(node: Node, x: Tensor) -> Tensor:
    kinds = {"float": "float32", "int64": "int64"}

    def listed(side: str) -> Tensor:
        found = [node.get(f"{side}_tensor")]
        found += [(v := node.get(f"{side}_{k}s")) and Tensor.of(v, t) for k, t in kinds.items()]
        if node.get(f"{side}_strings") or node.get("classes_strings") or not any(found):
            raise Unsupported("labels that are strings are not supported")
        return next(filter(None, found))

    keys, values = listed("keys"), listed("values")
    stated = node.get("default_tensor"), node.get("default_float"), node.get("default_int64")
    default = values.like(stated[0] or stated[1 if values.is_float else 2]).reshape(1)
    column = arrays.unsqueeze(x, [-1])
    matches = column.equals(keys)
    if keys.is_float and np.isnan(keys.value).any():  # a NaN is a key like any other
        matches = where(Tensor.of(np.isnan(keys.value)), elementwise("isnan", column), matches)
    numbers = Tensor.of(np.arange(keys.size), "int32")
    first = emit(relay.min, where(matches, numbers, keys.size), x.rank)
    return arrays.take(arrays.concatenate([values, default], 0), first, 0)
