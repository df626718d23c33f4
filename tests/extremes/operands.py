"""The values at a type's edges, arranged as the operands that the tables name."""

from fractions import Fraction

import numpy as np

_COLUMNS = 19  # more than a vector, and no multiple of one


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "int" in dtype:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        near = {low, low + 1, high // 2 + 1, high - 1, high, 0, 1, 2, 7}
        return np.array(sorted(near | ({-1, -2, -7} if low else set())), dtype)
    info = np.finfo(dtype)
    overflowing = np.log(info.max) + 0.4  # exp does; sinh and cosh do not yet
    below_half = np.nextafter(info.dtype.type(0.5), 0)
    odd = 2.0**info.nmant + 1  # adding a half to it rounds
    sizes = [0, info.tiny, 3e-4, below_half, 0.5, 1, 1.5, 2.5, 7, overflowing, odd, info.max]
    return np.array([*sizes, *(-float(size) for size in sizes), np.inf, -np.inf, np.nan], dtype)


def operands(dtype):
    """`x` has each value, `a` and `b` each pair, and `d` is `b` without the divisions that trap.

    `rows` has each value alone, and first, amid and last among ordinary ones with ties. `image`
    has those rows as its channels, and `whole` is what fits every integer type.
    """
    x = edges(dtype)
    a, b = (np.ascontiguousarray(grid) for grid in np.meshgrid(x, x, indexing="ij"))
    traps = (b == 0) | ((a == x.min()) & (b.astype(float) == -1)) if "int" in dtype else False
    ordinary = (np.arange(_COLUMNS) % 3).astype(dtype)
    rows = [np.full(_COLUMNS, value) for value in x]
    for place in (0, 5, _COLUMNS - 1):
        rows += [np.where(np.arange(_COLUMNS) == place, value, ordinary) for value in x]
    if "float" in dtype:
        pairs = [0.0, -0.0], [-0.0, 0.0], [np.inf, -np.inf]
        rows += [np.resize(pair, _COLUMNS) for pair in pairs]
    rows = np.array(rows, dtype)
    channels = np.resize(rows, (-(-len(rows) // 16) * 16, _COLUMNS))
    return {
        "x": x,
        "a": a,
        "b": b,
        "d": np.where(traps, np.ones_like(b), b),
        "rows": rows,
        "image": np.repeat(channels[None, :, None], 2, axis=2),
        "whole": np.array([-0.99, -0.0, 0.5, 1.5, 126.9] if "float" in dtype else [0, 1], dtype),
    }


def max_pooled(image):
    """2 x 3 windows. Both runtimes lose NaN and -inf here, in ways that depend on the position."""
    return np.lib.stride_tricks.sliding_window_view(image, (2, 3), (2, 3)).max((-1, -2))


@np.errstate(all="ignore")
def log_softmax(rows, **_):
    """As the standard defines it. On a row with an infinity, ONNX Runtime goes by dtype and CPU."""
    shifted = rows - rows.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def exact_mean(rows, **_):
    """ONNX Runtime sums int64 as float64, and LiteRT lets the sum wrap."""
    if rows.dtype.kind == "f":
        with np.errstate(all="ignore"):
            return rows.mean(1)
    return np.array([int(Fraction(sum(row), len(row))) for row in rows.tolist()], rows.dtype)
