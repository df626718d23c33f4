"""The three linear maps of Winograd's F(m, r), which gives m outputs of r taps, and code for them.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.vectors import Value, element_type, lanes_of, literal

# By their count, m + r - 1, which includes one at infinity.
POINTS = {
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 2),
    6: (0, 0.75, -0.75, 1.5, -1.5),
    7: (0, 1, -1, 2, -2, 0.5),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}
_WHOLE_POINTS = {**POINTS, 6: (0, 1, -1, 2, -2)}


def _points(count: int, whole: bool) -> tuple[float, ...]:
    return (_WHOLE_POINTS if whole else POINTS)[count]


@functools.cache
def matrices(m: int, whole: bool = False, taps: int = 3) -> tuple[np.ndarray, ...]:
    """The input, weight and output transforms. `whole` ones give `gain(m)` times the result."""
    count = m + taps - 1
    points, scales = np.array(_points(count, whole), "float64"), _scales(count, whole)
    others = [np.delete(points, i) for i in range(len(points))]

    def powers(length: int) -> np.ndarray:
        return np.vstack([np.vander(points, length, increasing=True), np.eye(length)[-1]])

    inputs = np.vstack([_with_roots(roots, count) for roots in (*others, points)])
    if whole:
        return inputs, powers(taps), powers(m).T * (gain(m) / scales)
    return inputs, powers(taps) / scales[:, None], powers(m).T


def _scales(count: int, whole: bool) -> np.ndarray:
    points = _points(count, whole)
    return np.array([math.prod(p - q for q in points if q != p) for p in points] + [1])


def gain(m: int) -> int:
    return math.lcm(*_scales(m + 2, True).tolist())


def _with_roots(roots: np.ndarray, length: int) -> np.ndarray:
    """The coefficients of a polynomial, lowest first."""
    return np.pad(np.poly(roots)[::-1], (0, length - len(roots) - 1))


def _opposites(points: Sequence[float]) -> list[int]:
    """Each i at which the points are p and then -p. Their rows share half of their work."""
    return [i for i in range(len(points) - 1) if points[i] == -points[i + 1]]


def expand(code: Code, values: Sequence[Value]) -> list[Value]:
    """The input transform. Only the point at infinity reads the last value."""
    whole, count = _are_integers(values), len(values)
    points = _points(count, whole)
    results = [_dot(row, values) for row in matrices(count - 2, whole)[0]]
    for i in _opposites(points):
        # The two rows are (x + p) R(x) and (x - p) R(x).
        rest = _with_roots(np.delete(points, [i, i + 1]), count)
        halves = code.hold(_dot(np.roll(rest, 1), values)), code.hold(_dot(rest, values))
        results[i : i + 2] = [_dot([1, point], halves) for point in points[i : i + 2]]
    return results


def spread(m: int, point: int, values: Sequence[Value]) -> Value:
    """The weight transform of three values, at one point."""
    return _dot(matrices(m, _are_integers(values))[1][point], values)


def evaluated(code: Code, m: int, values: Sequence[Value]) -> list[Value]:
    """The weight transform of three floats at every point, but for the `spreading_gains`."""
    points, (low, middle, high) = POINTS[m + 2], values
    results = [_dot([1, point, point**2], values) for point in points] + [high]
    for i in _opposites(points):
        even = code.hold(_dot([1, points[i] ** 2], [low, high]))
        results[i : i + 2] = [_dot([1, point], [even, middle]) for point in points[i : i + 2]]
    return results


def spreading_gains(count: int) -> np.ndarray:
    return 1 / _scales(count, False)


def collapse(code: Code, m: int, values: Sequence[Value]) -> list[Value]:
    """The output transform, into m values."""
    whole, count = _are_integers(values), len(values)
    matrix, values = matrices(m, whole, count - m + 1)[2].copy(), list(values)
    for i in _opposites(_points(count, whole)):
        if (np.abs(matrix[:, i]) != np.abs(matrix[:, i + 1])).any():
            continue
        a, b = values[i : i + 2]
        values[i : i + 2] = code.hold(tir.Add(a, b)), code.hold(tir.Sub(a, b))
        matrix[:, i : i + 2] = matrix[:, i : i + 2] @ [[0.5, 0.5], [0.5, -0.5]]
    return [_dot(row, values) for row in matrix]


def _are_integers(values: Sequence[Value]) -> bool:
    return "int" in element_type(values[0])


def _dot(coefficients: Sequence[float] | np.ndarray, values: Sequence[Value]) -> Value:
    """Starting from a coefficient of 1, every other term is one instruction."""
    terms = [(c, v) for c, v in zip(coefficients, values, strict=True) if c]
    (first, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if first == 1 else _times(total, first)
    for coefficient, value in others:
        if abs(coefficient) == 1:
            total = tir.Add(total, value) if coefficient == 1 else tir.Sub(total, value)
        else:
            total = tir.Add(_times(value, coefficient), total)
    return total


def _times(value: Value, coefficient: float) -> Value:
    number = round(coefficient) if _are_integers([value]) else coefficient
    return tir.Mul(value, literal(number, element_type(value), lanes_of(value)))
