import numpy as np
import pytest

from tvm_ext.ir.index_map import Broadcasting, Slicing, Transposing, moved
from tvm_ext.kernels.emit.places import locate


@pytest.mark.parametrize("seed", range(200))
def test_a_view_addresses_what_numpy_moves(seed):
    rng = np.random.default_rng(seed)
    array, moves = np.arange(48).reshape(2, 4, 1, 6), []
    for _ in range(4):
        shape = tuple(int(extent) for extent in rng.permutation(array.shape))
        order = tuple(int(axis) for axis in rng.permutation(4))
        grown = tuple(3 if extent == 1 else extent for extent in shape)
        ranges = tuple(
            range(rng.integers(n) * (rng.random() < 0.3), n, 1 + (rng.random() < 0.2))
            for n in shape
        )
        source = array.reshape(shape)
        move, result = [
            (Transposing(shape, order), source.transpose(order)),
            (Broadcasting(shape, grown), np.broadcast_to(source, grown)),
            (Slicing(shape, ranges), source[np.ix_(*ranges)]),
        ][rng.integers(3)]
        if moved(48, [*moves, move]) is not None:
            array, moves = result, [*moves, move]
    view, shape = moved(48, moves), array.shape[::-1]

    assert moves
    assert [locate(view, shape, at) for at in np.ndindex(shape)] == array.ravel().tolist()
