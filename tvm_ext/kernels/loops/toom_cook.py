"""The three linear maps of Winograd's F(m, 3), and code for two of them.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
"""

import functools
from collections.abc import Sequence

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.vectors import Value, lanes_of, literal

# By m, besides the point at infinity. A larger m would cost a digit of accuracy.
POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 0.75, -0.75, 1.5, -1.5)}


@functools.cache
def matrices(m: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The input, weight and output transforms."""
    points = np.array(POINTS[m], "float64")
    others = [np.delete(points, i) for i in range(len(points))]
    scales = np.array([np.prod(p - roots) for p, roots in zip(points, others, strict=True)])

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    inputs = np.vstack([_with_roots(roots, m + 2) for roots in (*others, points)])
    return inputs, powers(3) / np.append(scales, 1)[:, None], powers(m).T


def _with_roots(roots: np.ndarray, length: int) -> np.ndarray:
    """The coefficients of a polynomial, lowest first."""
    return np.pad(np.poly(roots)[::-1], (0, length - len(roots) - 1))


def _opposites(m: int) -> list[int]:
    """Each i at which the points are p and then -p. Their rows share half of their work."""
    points = POINTS[m]
    return [i for i in range(len(points) - 1) if points[i] == -points[i + 1]]


def expand(code: Code, m: int, values: Sequence[Value]) -> list[Value]:
    """The input transform of m + 2 values."""
    results = [_dot(row, values) for row in matrices(m)[0]]
    for i in _opposites(m):
        # The two rows are (x + p) R(x) and (x - p) R(x).
        rest = _with_roots(np.delete(POINTS[m], [i, i + 1]), m + 2)
        halves = code.hold(_dot(np.roll(rest, 1), values)), code.hold(_dot(rest, values))
        results[i : i + 2] = [_dot([1, point], halves) for point in POINTS[m][i : i + 2]]
    return results


def collapse(code: Code, m: int, values: Sequence[Value]) -> list[Value]:
    """The output transform of m + 2 values."""
    matrix, values = matrices(m)[2].copy(), list(values)
    for i in _opposites(m):
        a, b = values[i : i + 2]
        values[i : i + 2] = code.hold(tir.Add(a, b)), code.hold(tir.Sub(a, b))
        matrix[:, i : i + 2] = matrix[:, i : i + 2] @ [[0.5, 0.5], [0.5, -0.5]]
    return [_dot(row, values) for row in matrix]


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
    return tir.Mul(value, literal(coefficient, "float32", lanes_of(value)))
