"""Scaling a matrix's rows and columns by powers of two, until its entries are about one."""

from dataclasses import dataclass

import numpy as np

_FAINT = 1e-3  # of a balanced weight
_LEAST_GAIN = 2.0**-40  # of a channel
_RANGE = 2.0**-80, 2.0**60  # of an output's largest weight


@dataclass(frozen=True)
class Balanced:
    """The weights are `matrix * channel_gains * output_gains[:, None]`, exactly."""

    matrix: np.ndarray
    channel_gains: np.ndarray
    output_gains: np.ndarray
    is_even: bool  # whether each output depends on most channels; if not, all gains are one


def balance(weights: np.ndarray, signs: np.ndarray) -> Balanced:
    """`weights` is (output, channel). The channels' gains get these signs."""
    peaks = np.maximum(weights.max(axis=1), -weights.min(axis=1))
    unchanged = Balanced(weights, np.ones_like(signs), np.ones_like(peaks), is_even=False)
    if not 0 < peaks.max() < _RANGE[1]:
        return unchanged
    output_gains = _power_of_two(np.maximum(peaks, _RANGE[0]))
    matrix = weights * (1 / output_gains)[:, None]
    is_live = peaks > _RANGE[0]
    sizes = np.sqrt(np.einsum("oc,oc->c", matrix, matrix) / len(matrix))
    is_used = sizes > _LEAST_GAIN
    channel_gains = _power_of_two(np.maximum(sizes, _LEAST_GAIN)) * signs
    matrix *= 1 / channel_gains
    sizes = np.sqrt(np.einsum("oc,oc->o", matrix, matrix) / matrix.shape[1])
    gains = _power_of_two(np.maximum(sizes, _LEAST_GAIN))
    matrix *= (1 / gains)[:, None]
    # An output that ignores a large input would still get that input's rounding error.
    faint = np.count_nonzero((abs(matrix) < _FAINT) & is_live[:, None], axis=0)[is_used]
    if not faint.size or faint.mean() > 0.25 * is_live.sum() or faint.max() > 0.9 * is_live.sum():
        return unchanged
    return Balanced(matrix, channel_gains, output_gains * gains * (peaks > 0), is_even=True)


def _power_of_two(sizes: np.ndarray) -> np.ndarray:
    return np.ldexp(np.float32(1), np.rint(np.log2(sizes)).astype("int32"))
