"""Spectra. A Fourier transform is a product with its matrix: TVM's own has a coarse pi."""

import numpy as np

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.frontend.from_onnx.storage import dtype_name
from tvm_ext.ir.builder import Tensor, supported
from tvm_ext.support.errors import Error


@converts("DFT")
def fourier_transform(
    node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None
) -> Tensor:
    along = x.axis(axis.value.item() if axis else node.get("axis", -2))
    inverse, onesided = bool(node["inverse"]), bool(node["onesided"])
    whole = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    count = length.value.item() if length else whole
    signal = x.sliced({along: slice(count // 2 + 1 if inverse and onesided else count)})
    y = _transformed(signal.moveaxis(along, -2), count, inverse=inverse, onesided=onesided)
    return y.moveaxis(-2, along)


def _transformed(signal: Tensor, count: int, *, inverse: bool, onesided: bool) -> Tensor:
    *batch, samples, parts = signal.shape  # a real signal has one part, a complex one two
    bins = count // 2 + 1 if onesided and not inverse else count
    limits.check_shape([bins, 2, samples, 2], elements=limits.MADE_ELEMENTS // 2)
    turns = np.outer(np.arange(bins), np.arange(samples)) % count / count
    factors = np.exp(2j * np.pi * turns) / count if inverse else np.exp(-2j * np.pi * turns)
    by_part = np.stack([factors, factors * 1j], axis=-1)[..., :parts]
    if inverse and onesided:  # a bin also stands for its mirror image, unless it is its own
        matrix = by_part.real * np.where(2 * np.arange(samples) % count, 2, 1)[:, None]
    else:
        matrix = np.stack([by_part.real, by_part.imag], axis=1)
    # In float32, sums that should cancel would leave the rounding of their largest term.
    rows = signal.reshape(*batch, -1).astype("float64")
    spectrum = arrays.dense(rows, Tensor.of(matrix.reshape(-1, samples * parts)))
    return spectrum.astype(signal.dtype).reshape(*batch, bins, -1)


@converts("STFT")
def short_time_transform(
    node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    x = x.reshape(*x.shape, 1) if x.rank == 2 else x  # as PyTorch exports a real signal
    count = length.value.item() if length else window.size if window else x.shape[1]
    if count > x.shape[1] or step.value.item() < 1:
        raise Error(
            f"{x.shape[1]} samples hold no frames of {count} at steps of {step.value.item()}"
        )
    starts = arrays.arange(x.shape[1] - count + 1)[:: step.value.item()]
    limits.check_shape([len(starts), count], elements=limits.MADE_ELEMENTS)
    frames = arrays.take(x, starts[:, None] + np.arange(count), 1)
    frames = frames * window.reshape(count, 1) if window else frames
    return _transformed(frames, count, inverse=False, onesided=bool(node["onesided"]))


@converts("MelWeightMatrix", exact_types=True)
def mel_weights(node: Node, *operands: Tensor) -> Tensor:
    """Triangles whose corners are equally spaced in mels, and rounded down to bins."""
    bands, length, rate, *hertz = (operand.value.item() for operand in operands)
    limits.check_shape([length // 2 + 1, bands], elements=limits.MADE_ELEMENTS)
    low, high = 2595 * np.log10(1 + np.array(hertz) / 700)
    mels = low + np.arange(bands + 2) * ((high - low) / (bands + 2))
    corners = np.floor((length + 1) * (700 * (10 ** (mels / 2595) - 1)) / rate)
    left, peak, right, at = corners[:-2], corners[1:-1], corners[2:], np.c_[: length // 2 + 1]
    slopes = np.where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
    weights = np.where(at == peak, 1, np.maximum(slopes, 0))
    return Tensor.of(weights, supported(dtype_name(node["output_datatype"])))
