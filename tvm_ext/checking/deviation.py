"""How far results lie from a reference's, and how far they may."""

from collections.abc import Sequence

import numpy as np


def largest_error(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    """Relative to each output's largest value. A NaN or infinity on one side only is infinite."""
    largest = 0.0
    for want, got in zip(expected, actual, strict=True):
        differs = (want != got) & ~(np.isnan(want) & np.isnan(got))
        if differs.any():
            scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0.0)
            gap = np.abs(want[differs].astype(float) - got[differs].astype(float)).max()
            largest = max(largest, gap / (scale or 1.0) if np.isfinite(gap) else np.inf)
    return float(largest)


def tolerance(expected: np.ndarray) -> float:
    """The largest error that another order of arithmetic explains."""
    if expected.dtype.kind != "f":
        return 0.0
    return 2e-2 if expected.dtype == np.float16 else 1e-3


def proves_nothing(expected: Sequence[np.ndarray]) -> bool:
    return any(array.size and np.isnan(array).all() for array in expected)
