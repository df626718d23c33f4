"""A function of two bytes as one shifted sum, where trying all 65,536 pairs shows it exact."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from tvm_ext.ir.builder import Tensor

_NEIGHBOURS = (0, 1, -1, 2, -2)  # of a rounded slope
_MOST_BITS = 24


def as_plane(
    function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, slopes: Sequence[float]
) -> Tensor | None:
    """`function(a, b)` as `(a * A + b * B + C) >> bits`, saturated; None if there are no such.

    `slopes` are what the result gains with each step of `a` and of `b`.
    """
    x, y = (np.arange(np.iinfo(t.dtype).min, np.iinfo(t.dtype).max + 1) for t in (a, b))
    rows, columns = np.meshgrid(x, y, indexing="ij")
    results = function(Tensor.of(rows, a.dtype), Tensor.of(columns, b.dtype))
    if results.array is None:
        return None
    table, limits = results.array.astype("int64"), np.iinfo(results.dtype)
    above, below = table > limits.min, table < limits.max
    if not (above.any() and below.any()):
        return None
    middle = int(table[128, 128])  # is added last, which leaves more bits for the slopes
    for bits in range(_MOST_BITS, 0, -1):
        rounded = [round(slope * 2**bits) for slope in slopes]
        if sum(abs(n * v).max() for n, v in zip(rounded, (x, y), strict=True)) < 2**31:
            break
    for offsets in itertools.product(_NEIGHBOURS, repeat=2):
        left, right = (n + offset for n, offset in zip(rounded, offsets, strict=True))
        sums = x[:, None] * left + y * right
        needed = (table - middle << bits) - sums
        constant = int(needed[above].max())
        parts = left, right, x * left, y * right, sums, sums + constant, constant
        if constant < needed[below].min() + 2**bits and all(np.abs(p).max() < 2**31 for p in parts):
            total = a.astype("int32") * left + b.astype("int32") * right + constant
            return ((total >> bits) + middle).saturated(results.dtype)
    return None
