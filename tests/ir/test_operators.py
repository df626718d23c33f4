"""The operator table: its rows name real operators, and their moves are NumPy's."""

import itertools
import random

import numpy as np
import pytest
import tvm
from tvm import relay

from tests.support import module
from tvm_ext.ir.graph import Graph, Kind
from tvm_ext.ir.index_map import moved
from tvm_ext.ir.operators import TABLE, Family, evaluate_call, named, read_moves
from tvm_ext.layout.variants import RULES


def test_every_row_is_an_operator_of_tvms():
    assert set(TABLE) <= {str(name) for name in tvm.ir.Op.list_op_names()}


def test_an_elementwise_row_brings_its_layout_rule():
    assert {RULES[name].family for name in named(Family.ELEMENTWISE)} == {"Elementwise"}


def random_moves(rng):
    shape = (rng.choice([1, 2]), rng.choice([4, 8]), rng.choice([1, 3]), 4)
    x, axis = relay.var("x", shape=shape), rng.randrange(4)
    packed = relay.var("packed", shape=(*shape, 2))
    return [
        relay.transpose(x, rng.sample(range(4), 4)),
        relay.layout_transform(x, "NCHW", rng.choice(["NHWC", "NCHW2c", "NHCW4c2w"])),
        relay.layout_transform(packed, "NCHW2c", rng.choice(["NHWC", "NCHW4c"])),
        relay.broadcast_to(x, (3, 2, shape[1], 3, 4)),
        relay.strided_slice(x, [rng.randint(-4, 2)], [9], [rng.randint(1, 3)], axes=[3]),
        relay.strided_slice(x, [0, 1], [-1, 2], slice_mode="size"),
        relay.take(x, relay.const([1, 2]), axis=rng.choice([1, -1])),
        relay.take(x, relay.const(0), axis=axis),
        relay.split(x, [1, 3], axis=1)[rng.randrange(3)],
        relay.expand_dims(x, axis),
    ]


@pytest.mark.parametrize("seed", range(10))
def test_moves_address_what_numpy_moves(seed):
    for part in Graph(
        module(relay.Tuple(random_moves(random.Random(seed))))["main"].body
    ).result.inputs:
        call = part.inputs[0] if part.kind is Kind.ITEM else part
        data, *others = call.inputs
        addresses = np.arange(data.tensor.elements).reshape(data.shape)
        arguments = [addresses, *(other.value for other in others)]
        expected = evaluate_call(call.op, call.attrs, arguments, call.type)

        view = moved(data.tensor.elements, read_moves(part))

        steps = [[at * stride for at in range(extent)] for extent, stride in view.digits]
        found = [view.offset + sum(digits) for digits in itertools.product(*steps)]
        assert found == (expected if call is part else expected[part.index]).ravel().tolist()
