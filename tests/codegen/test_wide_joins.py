"""A join of many pieces becomes a tree of kernels that are each quick to compile."""

import numpy as np
import pytest
from tvm import relay

import tvm_ext
from tests.support import module, run
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.codegen.fusion import fuse
from tvm_ext.ir.graph import Graph
from tvm_ext.support.target import resolve_target


def joining(name, count):
    pieces = [relay.var(f"x{n}", shape=(3, 2)) for n in range(count)]
    return module(getattr(relay, name)(pieces, -1))


def test_no_kernel_takes_many_pieces():
    fused = fuse(joining("concatenate", 300), resolve_target(None))

    widths = [len(call.inputs) for call in Graph(fused.function.body).calls()]

    assert (max(widths), len(widths)) == (16, 19 + 2 + 1)


@pytest.mark.parametrize("name", ["concatenate", "stack"])
def test_the_pieces_keep_their_order(name):
    inputs = random_inputs(mod := joining(name, 33))

    (joined,) = run(tvm_ext.build(mod), inputs)

    np.testing.assert_array_equal(joined, getattr(np, name)(list(inputs.values()), -1))
