"""The discrete Fourier transform, as a product with its matrix. TVM's own has a coarse pi."""

import numpy as np

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import (
    Tensor,
)
from tvm_ext.support.errors import Unsupported


@converts("DFT")
def fourier_transform(
    node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None
) -> Tensor:
    if node["inverse"] and node["onesided"]:
        raise Unsupported("the one-sided inverse is not supported")
    along = x.axis(axis.value.item() if axis else node.get("axis", -2))
    count = length.value.item() if length else x.shape[along]
    signal = x.sliced({along: slice(count)}).moveaxis(along, -2)
    *batch, samples, parts = signal.shape  # a real signal has one part, a complex one two
    bins = count // 2 + 1 if node["onesided"] else count
    limits.check_shape([bins, 2, samples, 2], elements=limits.MADE_ELEMENTS // 2)
    turns = np.outer(np.arange(bins), np.arange(samples)) % count / count
    factors = np.exp(2j * np.pi * turns) / count if node["inverse"] else np.exp(-2j * np.pi * turns)
    by_part = np.stack([factors, factors * 1j], axis=-1)[..., :parts]
    matrix = np.stack([by_part.real, by_part.imag], axis=1).reshape(2 * bins, samples * parts)
    # In float32, sums that should cancel would leave the rounding of their largest term.
    spectrum = arrays.dense(signal.reshape(*batch, -1).astype("float64"), Tensor.of(matrix))
    return spectrum.astype(x.dtype).reshape(*batch, bins, 2).moveaxis(-2, along)
