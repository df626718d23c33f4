"""Softmax and the normalisation layers."""

import math
from collections.abc import Sequence

from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import RUNTIME_ONLY, Node, converts
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    emit,
    emit_all,
    where,
)
from tvm_ext.support.errors import Error


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: Node, x: Tensor) -> Tensor:
    axis, rows = x.axis(node["axis"]), x
    if node.version < 13:  # all the axes from `axis` on were one
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    if node.op == "Softmax":
        result = emit(relay.nn.softmax, rows, axis)
    elif node.op == "Hardmax":
        first = emit(relay.argmax, rows, axis)
        result = arrays.one_hot(first, rows.shape[axis], axis, x.like(1), x.like(0))
    else:
        result = arrays.log_softmax(rows, axis)
    return result if rows is x else result.reshape(*x.shape)


@converts("BatchNormalization")
def batch_normalization(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Tensor | tuple[Tensor, ...]:
    scale, bias, mean, variance = (y.astype(x.dtype) for y in (scale, bias, mean, variance))
    epsilon = node["epsilon"]
    if node.get("training_mode") or not node.get("is_test", 1):
        axes, kept = [0, *range(2, x.rank)], node["momentum"]
        result, batch_mean, _ = _standardized(x, axes, epsilon)
        batch_variance = _mean((x - batch_mean) * (x - batch_mean), axes)
        pairs = (mean, batch_mean), (variance, batch_variance)
        running = (old * kept + new.reshape(-1) * (1 - kept) for old, new in pairs)
        return result * scale.along(1, x) + bias.along(1, x), *running
    if not node.get("spatial", 1) and scale.rank > 1:  # each pixel has statistics of its own
        return (x - mean) * elementwise("rsqrt", variance + epsilon) * scale + bias
    channels = x.reshape(-1, 1) if x.rank == 1 else x
    operands = channels, scale, bias, mean, variance
    result = emit_all(relay.nn.batch_norm, *operands, axis=1, epsilon=epsilon)[0]
    return result if channels is x else result.reshape(-1)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return emit(relay.mean, x, list(axes), keepdims=True)


def _standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised tensor, the mean, and the reciprocal of the deviation."""
    mean = _mean(x, axes)
    centred = x - mean
    factor = elementwise("rsqrt", _mean(centred * centred, axes) + epsilon)
    return centred * factor, mean, factor


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """Over the last axis, with a vector of scales."""
    bias = bias or scale.like([0] * scale.size)
    return emit(relay.nn.layer_norm, x, scale, bias, axis=-1, epsilon=epsilon)


def _normalized_axes(node: Node, x: Tensor) -> range:
    return range(x.axis(node.get("axis", -1)), x.rank)


@converts(
    "LayerNormalization", f"{RUNTIME_ONLY}.LayerNormalization", typed_like=1, statistics=(1, 2)
)
def layer_normalization(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> Tensor | tuple[Tensor, ...]:
    axes, epsilon = _normalized_axes(node, x), node.get("epsilon", 1e-5)
    vectors = scale.dims == x.dims[-1:] == (bias or scale).dims
    if len(axes) == 1 and vectors and not any(node.outputs[1:]):
        return layer_norm(x, scale, bias, epsilon)
    result, mean, factor = _standardized(x, axes, epsilon)
    return (result * scale + bias if bias else result * scale), mean, factor


@converts(
    "RMSNormalization",
    f"{RUNTIME_ONLY}.SimplifiedLayerNormalization",
    typed_like=1,
    statistics=(1,),
)
def rms_normalization(node: Node, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    power = _mean(x * x, _normalized_axes(node, x))
    factor = elementwise("rsqrt", power + node.get("epsilon", 1e-5))
    return (x * factor).astype(scale.dtype) * scale, factor


@converts("InstanceNormalization")
def instance_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    result, _, _ = _standardized(x, range(x.axis(2), x.rank), node["epsilon"])
    return result * scale.along(1, x) + bias.along(1, x)


@converts("GroupNormalization")
def group_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    if node["num_groups"] < 1 or x.shape[1] % node["num_groups"]:
        raise Error(f"{x.shape[1]} channels do not form {node['num_groups']} groups")
    result, _, _ = _standardized(
        x.reshape(x.shape[0], node["num_groups"], -1), [2], node["epsilon"]
    )
    if node.version >= 21:  # before, a whole group had one scale
        result = result.reshape(*x.shape)
    scaled = result * scale.along(1, result) + bias.along(1, result)
    return scaled.reshape(*x.shape)


@converts("MeanVarianceNormalization", f"{RUNTIME_ONLY}.MeanVarianceNormalization")
def mean_variance_normalization(node: Node, x: Tensor) -> Tensor:
    by_default = [0, 1, 2, 3] if node.get("across_channels") else [0, 2, 3]  # before opset 9
    axes = [x.axis(axis) for axis in node.get("axes", by_default) or range(x.rank)]
    centred = x - _mean(x, axes)
    if not node.get("normalize_variance", 1):
        return centred
    return centred / (
        elementwise("sqrt", _mean(centred * centred, axes)) + node.get("epsilon", 1e-9)
    )


@converts("LpNormalization")
def lp_normalization(node: Node, x: Tensor) -> Tensor:
    squared = node.choice("p", {1: False, 2: True})
    terms = x * x if squared else abs(x)
    norm = emit(relay.sum, terms, x.axis(node["axis"]), keepdims=True)
    return x / where(norm > 0, elementwise("sqrt", norm) if squared else norm, 1)


@converts("LRN")
def local_response_normalization(node: Node, x: Tensor) -> Tensor:
    """TVM's own operator centres a window of even size on the other side."""
    size = node["size"]
    if size < 1:
        raise Error("its size must be positive")
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], -1)
    padding = ((size - 1) // 2, 0, size // 2, 0)
    mean = emit(relay.nn.avg_pool2d, squares, (size, 1), padding=padding, count_include_pad=True)
    base = mean.reshape(*x.shape) * node["alpha"] + node["bias"]
    return x / elementwise("power", base, node["beta"])
