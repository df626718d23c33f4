"""Exact sums of products that may pass 32 bits, made of those that the kernels are fast at."""

import functools
import operator
from collections.abc import Callable, Iterator

import numpy as np

from tvm_ext.ir.builder import Tensor, elementwise
from tvm_ext.quantized.integers import shifted
from tvm_ext.support.errors import Unsupported

_FLOAT_TERMS = 2**24 // 255**2  # products of bytes that float32 sums exactly


def with_wide_input(product: Callable[[Tensor], Tensor], x: Tensor, reach: int) -> Tensor:
    """`product(x)` as int64, for an int16 `x` and a linear function that sums in int32.

    `reach` bounds the sum of the magnitudes of the weights that meet in one result.
    """
    if (bits := 31 - reach.bit_length()) < 1:
        raise Unsupported("its sums have too many 16-bit terms")
    parts = _digits(x, 16 if bits >= 15 else bits)
    return _total(product(digit).astype("int64") * place for digit, place in parts)


def reach_of(weight: Tensor, channel_axis: int) -> int:
    """For `with_wide_input`, of weights that fit int16."""
    if weight.array is None:
        return weight.size // weight.shape[channel_axis] * 2**15
    rows = np.moveaxis(weight.array, channel_axis, 0).reshape(weight.shape[channel_axis], -1)
    return int(abs(rows.astype("int32")).sum(1, "int64").max())


def in_floats(
    matmul: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, *, wide: tuple[bool, bool]
) -> Tensor:
    """`matmul(a, b)` of int16 matrices, as int64 if a side is `wide`, which is past a byte."""
    dtype, depth = "int64" if any(wide) else "int32", a.shape[-1]
    left, right = (
        [(digit.astype("float32"), place) for digit, place in _digits(x, 8 if is_wide else 16)]
        for x, is_wide in zip((a, b), wide, strict=True)
    )

    def terms() -> Iterator[Tensor]:
        for start in range(0, depth, _FLOAT_TERMS):
            part = slice(start, start + _FLOAT_TERMS)
            for x, x_place in left:
                for y, y_place in right:
                    sums = matmul(x.sliced({x.rank - 1: part}), y.sliced({y.rank - 2: part}))
                    term = sums.astype("int32").astype(dtype)
                    yield term * (x_place * y_place) if any(wide) else term

    return _total(terms())


def _digits(x: Tensor, bits: int) -> Iterator[tuple[Tensor, int]]:
    """Of an int16 tensor, each with its place value. Only the highest has a sign."""
    for start in range(0, 16, bits):
        digit = shifted(x, start)
        is_highest = start + bits >= 16
        yield digit if is_highest else elementwise("bitwise_and", digit, 2**bits - 1), 2**start


def _total(terms: Iterator[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)
