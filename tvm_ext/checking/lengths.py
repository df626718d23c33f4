"""The lengths at which a library with free dimensions is checked."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm

from tvm_ext.checking.inputs import input_types, random_inputs
from tvm_ext.ir.cases import conditions_of, requirements_of
from tvm_ext.ir.sizes import Symbol, most, substituted, symbols_of

Lengths = dict[Symbol, int]
_BETWEEN = (19, 5, 34)  # no multiples of a vector or a tile, and unlike each other


def inputs_at_several_lengths(case: tvm.IRModule) -> Iterator[dict[str, Any]]:
    """Seeded inputs that take this case: the smallest, some in between, and the largest."""
    main, types = case["main"], input_types(case)
    symbols = symbols_of(*(extent for tensor in types.values() for extent in tensor.shape))
    needs = [requirement.size for requirement in requirements_of(main)]
    flags = {name: np.full(types[name].shape, truth) for name, truth in conditions_of(main)}
    bounds = [most(symbol.size) for symbol in symbols]
    between = [_BETWEEN[number % len(_BETWEEN)] for number in range(len(symbols))]
    tried: list[Lengths] = []
    # Where the bounds cannot all be reached at once, each order of giving way reaches others.
    for wish, order in (
        ([0] * len(bounds), 1),
        ([1] * len(bounds), 1),
        (between, 1),
        (bounds, 1),
        (bounds, -1),
    ):
        wished = dict(zip(symbols, map(min, wish, bounds), strict=True))
        lengths = _nearest(dict(list(wished.items())[::order]), needs)
        if lengths is not None and lengths not in tried:
            tried.append(lengths)
            yield random_inputs(case, given=flags, as_indices=True, lengths=lengths)


def _nearest(lengths: Lengths, needs: list[int]) -> Lengths | None:
    """Move one dimension after the other, each no further than helps, until all needs are met."""

    def shortfall(changed: Lengths) -> int:
        return sum(max(-substituted(size, lengths | changed), 0) for size in needs)

    for symbol in lengths:
        for end in (1, 0, most(symbol.size)):
            near, far = lengths[symbol], end
            if (least := shortfall({symbol: far})) >= shortfall({}):
                continue
            while abs(far - near) > 1:
                middle = (near + far) // 2
                near, far = (
                    (near, middle) if shortfall({symbol: middle}) <= least else (middle, far)
                )
            lengths[symbol] = far
    return None if shortfall({}) else lengths
