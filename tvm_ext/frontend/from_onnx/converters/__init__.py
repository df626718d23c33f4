"""One file a family of operators. Importing a file enters its converters in the table."""

from tvm_ext.frontend.from_onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    contrib,
    control,
    convolution,
    einsum,
    fourier,
    indexing,
    movement,
    normalization,
    quantization,
    recurrent,
    reduction,
    resize,
    stock,
)
from tvm_ext.frontend.from_onnx.node import CONVERTERS

__all__ = ["CONVERTERS"]
