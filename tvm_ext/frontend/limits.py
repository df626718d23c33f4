"""How large a model may be. Damaged files claim absurd sizes; these bounds refuse them early."""

import math
from collections.abc import Hashable, Iterable, Sequence

from tvm_ext.ir.builder import Tensor
from tvm_ext.ir.graph import DYNAMIC
from tvm_ext.ir.sizes import is_free
from tvm_ext.support.errors import Error, Unsupported

RANK = 12
ELEMENTS = 2**31 - 1  # of one tensor: TVM's kernels index with 32 bits
MADE_ELEMENTS = 2**26  # of a constant that the importer makes, and the file does not hold
DEPTH = 25_000  # operators on one path; TVM's own passes recurse
NESTING = 32  # functions and subgraphs within each other
LAYERS = 200_000  # after functions are inlined and loops unrolled
CASES = 16  # ways through the branches that each become a function
READINGS = 256  # of a model with free dimensions: one more for each fact that is learnt
STEPS = 2_048  # of one unrolled loop or recurrent layer, and the parts of one split


def check_shape(dims: Sequence[int], *, elements: int = ELEMENTS) -> None:
    if len(dims) > RANK:
        raise Unsupported(f"a tensor has {len(dims)} axes; the limit is {RANK}")
    if is_free(*dims):  # the bounds are checked where memory is planned
        dims = [1 if is_free(extent) else extent for extent in dims]
    if min(dims, default=0) < 0:
        raise Error(f"a tensor has the impossible shape {tuple(dims)}")
    if math.prod(max(extent, 1) for extent in dims) > elements:
        raise Unsupported(
            f"a tensor of shape {tuple(dims)} exceeds the limit of {elements:,} elements"
        )


def check_tensor(tensor: Tensor) -> None:
    check_shape([1 if extent == DYNAMIC else extent for extent in tensor.dims])
    if tensor.depth > DEPTH:
        raise Unsupported(_too_deep())


def check_paths(layers: Iterable[tuple[str, Iterable[Hashable], Iterable[Hashable]]]) -> None:
    """Takes each layer's name, operands and results, in order. Converting would take far longer."""
    depths: dict[Hashable, int] = {}
    for name, operands, results in layers:
        depth = 1 + max((depths.get(operand, 0) for operand in operands if operand), default=0)
        if depth > DEPTH:
            raise Unsupported(f'layer "{name}": {_too_deep()}')
        depths.update(dict.fromkeys(results, depth))


def _too_deep() -> str:
    return f"the graph is over {DEPTH:,} operators deep, too deep for TVM"


def steps(count: int) -> range:
    if count > STEPS:
        raise Unsupported(f"it would be unrolled into {count:,} steps; the limit is {STEPS:,}")
    return range(count)
