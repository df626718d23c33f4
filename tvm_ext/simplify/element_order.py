"""Following the order of a tensor's elements through reshapes and transposes, without data."""

from collections.abc import Sequence

# Mixed-radix digits, outermost first: each has a size, and a stride in the original order.
Order = list[tuple[int, int]]


def original(elements: int) -> Order:
    return [(elements, 1)] if elements > 1 else []


def transposed(order: Order, shape: Sequence[int], axes: Sequence[int]) -> Order | None:
    """The order after viewing the elements as `shape` and permuting its axes.

    None if the shape cuts across digits, so that no digits describe the result.
    """
    pending = order[::-1]
    digits_by_axis: list[Order] = []
    for extent in shape:
        digits_by_axis.append([])
        while extent > 1:
            size, stride = pending.pop()
            if size > extent and size % extent == 0:
                pending.append((size // extent, stride))
                size, stride = extent, stride * (size // extent)
            if extent % size:
                return None
            digits_by_axis[-1].append((size, stride))
            extent //= size
    merged: Order = []
    for size, stride in (digit for axis in axes for digit in digits_by_axis[axis]):
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return merged
