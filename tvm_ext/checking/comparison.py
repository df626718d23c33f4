"""How far results lie from a reference's, and how far they may."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from tvm_ext.support.errors import Error

Outputs = Sequence[np.ndarray]
Tolerance = Callable[[np.ndarray], np.ndarray | float]  # from expected values to the gaps allowed
# A sound build is one more draw from the references' noise, whose largest gap varies most.
_WIDEST_FACTOR, _USUAL_FACTOR = 3, 1.5
_PIECE = 2**16


class Mismatch(Error, AssertionError):
    """Two results differ."""


def reordering(expected: np.ndarray, *, at_least: float = 0.0) -> float:
    """The gap that another order of arithmetic explains: a share of the output's largest value."""
    share = 2e-2 if expected.dtype == np.float16 else 1e-3 if expected.dtype.kind == "f" else 0.0
    return max(share, at_least) * _scale(expected)


def difference(expected: Outputs, actual: Outputs, tolerance: Tolerance = reordering) -> str | None:
    """What is wrong with the first output that is out of tolerance, if there is one."""
    if len(expected) != len(actual):
        return f"expected {len(expected)} outputs, got {len(actual)}"
    for number, (want, got) in enumerate(zip(expected, actual, strict=True)):
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            return (
                f"output {number} is {got.dtype}{list(got.shape)}, "
                f"expected {want.dtype}{list(want.shape)}"
            )
        allowed = tolerance(want)
        if not np.ndim(allowed) and _largest(_gaps, want, got) <= allowed < np.inf:
            continue
        gaps = _gaps(want, got)
        if (wrong := np.isinf(gaps) | (gaps > allowed)).any():
            first = tuple(int(i) for i in np.argwhere(wrong)[0])
            return (
                f"output {number} differs in {wrong.sum()} of {want.size} values, by up to "
                f"{gaps.max() / _scale(want):.2g} of the largest, first at {list(first)}: "
                f"got {got[first]}, expected {want[first]}"
            )
    return None


def assert_close(expected: Outputs, actual: Outputs, *, rtol: float, atol: float) -> None:
    """Raise `Mismatch` unless each float is close as for `numpy.isclose`, and all else is equal."""

    def tolerance(want: np.ndarray) -> np.ndarray | float:
        return atol + rtol * _magnitudes(want) if want.dtype.kind == "f" else 0.0

    if void := proves_nothing(expected):
        raise Mismatch(f"{void}. Give inputs={{...}} in the range that the model expects.")
    if found := difference(expected, actual, tolerance):
        raise Mismatch(f"{found}.")


def largest_error(expected: Outputs, actual: Outputs) -> float:
    """Relative to each output's largest value."""
    pairs = zip(expected, actual, strict=True)
    return max((_largest(_gaps, a, b) / _scale(a) for a, b in pairs), default=0.0)


def is_among(references: Outputs, got: np.ndarray, tolerance: Tolerance) -> bool:
    """Whether an output is about as near to one of its references as they are to each other.

    That holds for its largest gap, and for its root mean square: a fault that moves every value a
    little does not hide behind one value on which the references disagree.
    """
    if any((want.shape, want.dtype) != (got.shape, got.dtype) for want in references):
        return False
    pairs = itertools.combinations(references, 2)
    spreads = [np.nan_to_num(_gaps(a, b), posinf=0.0) for a, b in pairs]
    widest = max((gaps.max(initial=0) for gaps in spreads), default=0.0)
    usual = max(map(_root_mean_square, spreads), default=0.0)
    for want in references:
        gaps = _gaps(want, got)
        if (gaps <= tolerance(want) + _WIDEST_FACTOR * widest).all() and (
            _root_mean_square(gaps) <= reordering(want) + _USUAL_FACTOR * usual
        ):
            return True
    return False


def _root_mean_square(gaps: np.ndarray) -> float:
    return float(np.sqrt(np.square(gaps).sum() / max(gaps.size, 1)))


def proves_nothing(expected: Outputs) -> str | None:
    """Why agreeing with this reference would say nothing, if so."""
    for number, array in enumerate(expected):
        if array.size and array.dtype.kind == "f" and np.isnan(array).all():
            return f"output {number} of the reference is all NaN, so it proves nothing"
    return None


@np.errstate(invalid="ignore", over="ignore")
def _gaps(want: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Zero where the two are the same; infinite where only one is NaN or infinite."""
    gaps = np.abs(want.astype(float) - got.astype(float))
    if want.dtype.kind != "f":
        return np.maximum(gaps, want != got)  # large integers can round to one float
    same = (want == got) | (np.isnan(want) & np.isnan(got))
    return np.where(same, 0.0, np.where(np.isnan(gaps), np.inf, gaps))


def _magnitudes(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs(array.astype(float)), posinf=0.0)


def _scale(array: np.ndarray) -> float:
    return _largest(_magnitudes, array) or 1.0


def _largest(measure: Callable[..., np.ndarray], *arrays: np.ndarray) -> float:
    """A piece at a time, since the measures make several copies in float64."""
    flat = [array.reshape(-1) for array in arrays]
    pieces = ([x[at : at + _PIECE] for x in flat] for at in range(0, flat[0].size, _PIECE))
    return max((float(measure(*piece).max()) for piece in pieces), default=0.0)
