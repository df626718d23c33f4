"""The lengths at which a library with free dimensions is checked."""

from collections.abc import Iterator, Mapping

import numpy as np
import tvm

from tvm_ext.checking.inputs import input_types, random_inputs
from tvm_ext.ir.cases import conditions_of, requirements_of
from tvm_ext.ir.graph import Graph, Kind, TensorType
from tvm_ext.ir.sizes import Symbol, most, substituted, symbols_of

Lengths = dict[Symbol, int]
Inputs = Mapping[str, np.ndarray]
_BETWEEN = (19, 5, 34)  # no multiples of a vector or a tile, and unlike each other


def inputs_at_several_lengths(case: tvm.IRModule, given: Inputs) -> Iterator[Inputs]:
    """Seeded inputs that take this case: at usual lengths, at the smallest and at the largest.

    The first have the lengths of the given arrays, which are cut or repeated for the others.
    """
    main, types = case["main"], input_types(case)
    symbols = symbols_of(*(extent for tensor in types.values() for extent in tensor.shape))
    needs = [requirement.size for requirement in requirements_of(main)]
    flags = {
        name: np.full(types[name].shape, truth, types[name].dtype)
        for name, truth in conditions_of(main)
    }
    bounds, ones = {symbol: most(symbol.size) for symbol in symbols}, dict.fromkeys(symbols, 1)
    between = {symbol: _BETWEEN[number % len(_BETWEEN)] for number, symbol in enumerate(symbols)}
    tried: list[Lengths] = []
    for wish in (
        between | _lengths_of(given, types, symbols),
        ones | dict.fromkeys(_joined_lengths(case), 0),
        ones,
        bounds,
        # Where the bounds cannot all be reached at once, each order of giving way reaches others.
        dict(reversed(bounds.items())),
    ):
        lengths = _nearest({symbol: min(n, bounds[symbol]) for symbol, n in wish.items()}, needs)
        if lengths is not None and lengths not in tried:
            tried.append(lengths)
            resized = {
                name: _resized(array, [substituted(n, lengths) for n in types[name].shape])
                for name, array in given.items()
            }
            known = {name: array for name, array in resized.items() if array is not None}
            yield random_inputs(case, given=known | flags, as_indices=True, lengths=lengths)


def _lengths_of(
    given: Inputs, types: Mapping[str, TensorType], symbols: tuple[Symbol, ...]
) -> Lengths:
    extents = {
        extent: length
        for name, array in given.items()
        for extent, length in zip(types[name].shape, array.shape, strict=True)
    }
    lengths = {symbol: extents[symbol.size] for symbol in symbols if symbol.size in extents}
    for extent, length in extents.items():  # a mask's length tells that of a cache
        rest = substituted(extent, lengths)
        for symbol in symbols_of(rest):
            if not symbols_of(start := rest - symbol.size):
                lengths[symbol] = max(length - start, 0)
    return lengths


def _joined_lengths(case: tvm.IRModule) -> tuple[Symbol, ...]:
    """Those of the inputs that something is appended to, such as caches, which start empty.

    The other lengths stay at 1: runtimes disagree on tensors without elements, or crash on them.
    """
    joins = Graph.of(case["main"].body).calls("concatenate")
    firsts = ((join.inputs[0].inputs[0], join.attrs["axis"]) for join in joins if join.is_free)
    return symbols_of(*(x.shape[axis] for x, axis in firsts if x.kind is Kind.VAR))


def _resized(array: np.ndarray, shape: list[int]) -> np.ndarray | None:
    if list(array.shape) == shape:
        return array
    pairs = zip(shape, array.shape, strict=True)
    return array[np.ix_(*(np.arange(new) % old for new, old in pairs))] if array.size else None


def _nearest(lengths: Lengths, needs: list[int]) -> Lengths | None:
    """Move one dimension after the other, each no further than helps, until all needs are met."""

    def shortfall(changed: Lengths) -> int:
        return sum(max(-substituted(size, lengths | changed), 0) for size in needs)

    # No dimension is emptied while another can give way.
    moves = [(symbol, end) for end in (1, 0) for symbol in lengths]
    for symbol, far in moves + [(symbol, most(symbol.size)) for symbol in lengths]:
        near = lengths[symbol]
        if (least := shortfall({symbol: far})) >= shortfall({}):
            continue
        while abs(far - near) > 1:
            middle = (near + far) // 2
            near, far = (near, middle) if shortfall({symbol: middle}) <= least else (middle, far)
        lengths[symbol] = far
    return None if shortfall({}) else lengths
