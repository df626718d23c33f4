"""One file a family of operators. Importing a file enters its converters in the table."""

from tvm_ext.frontend.from_onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    blocked,
    classical,
    contrib,
    control,
    convolution,
    einsum,
    experts,
    fourier,
    fused,
    grouped_attention,
    indexing,
    linear_attention,
    matrices,
    movement,
    ngrams,
    normalization,
    optimizers,
    packed,
    pooling,
    quantization,
    quantized_contrib,
    recurrent,
    reduction,
    regions,
    resize,
    rotary,
    sampling,
    suppression,
    trees,
)
from tvm_ext.frontend.from_onnx.node import CONVERTERS

__all__ = ["CONVERTERS"]
