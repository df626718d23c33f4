"""Determinants and inverses, by Gauss-Jordan elimination with the largest pivot of each column."""

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, emit, where
from tvm_ext.support.errors import Error


@converts("Det")
def determinant(node: Node, x: Tensor) -> Tensor:
    return _eliminated(_squares(x))[0].reshape(*x.shape[:-2])


@converts("com.microsoft.Inverse")
def inverse(node: Node, x: Tensor) -> Tensor:
    squares = _squares(x)
    identity = arrays.broadcast(x.like(np.eye(x.shape[-1])), squares.shape)
    return _eliminated(arrays.concatenate([squares, identity], 2))[1].reshape(*x.shape)


def _squares(x: Tensor) -> Tensor:
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise Error(f"a tensor of shape {x.shape} holds no square matrices")
    return x.reshape(-1, *x.shape[-2:])


def _eliminated(x: Tensor) -> tuple[Tensor, Tensor]:
    """The determinant of each leading square, and what becomes of the columns after it."""
    steps = limits.steps(x.shape[1])
    rows, product = (
        Tensor.of(np.c_[steps], "int32"),
        arrays.broadcast(x.like(1), [x.shape[0], 1, 1]),
    )
    for step in steps:
        sizes = abs(x.sliced({1: slice(step, None), 2: slice(1)}))
        best = (emit(relay.argmax, sizes, 1, keepdims=True) + step).clip(step, steps[-1])
        chosen = emit(relay.gather, x, 1, arrays.broadcast(best, [x.shape[0], 1, x.shape[2]]))
        x = where(rows.equals(best), x.sliced({1: slice(step, step + 1)}), x)
        pivot, first, rest = chosen.sliced({2: slice(1)}), {2: slice(1)}, {2: slice(1, None)}
        product *= where(best.equals(step), pivot, -pivot)
        unit = chosen.sliced(rest) / where(pivot.equals(0), pivot.like(1), pivot)
        x = where(rows.equals(step), unit, x.sliced(rest) - x.sliced(first) * unit)
    return product, x
