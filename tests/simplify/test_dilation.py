import pytest
from tvm import relay

import tvm_ext
from tests.kernels.graphs import Maker
from tests.support import calls, module


@pytest.mark.parametrize(
    ("crops", "attrs", "fill", "is_merged"),
    [
        ([[0, 1], [1, 0]], {}, 0, True),
        ([[2, 0], [0, 0]], {"dilation": (2, 1)}, 0, True),
        ([[3, 0], [0, 0]], {}, 0, False),
        ([[0, 1], [1, 0]], {}, 1, False),
        ([[0, 0], [0, 0]], {"strides": 2}, 0, False),
        ([[0, 0], [0, 0]], {"padding": 1}, 0, False),
    ],
)
def test_a_detour_through_the_batch_becomes_a_dilation(crops, attrs, fill, is_merged):
    make = Maker()
    spread = relay.nn.space_to_batch_nd(make.input(2, 7, 8, 3), [2, 3], [[2, 3], [3, 1]], fill)
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    y = relay.nn.conv2d(spread, make.weight(3, 2, 3, 4), **layouts, **attrs)
    before = module(relay.nn.batch_to_space_nd(y, [2, 3], crops))

    after = tvm_ext.transform.FoldScales()(before)

    assert bool(calls(after, "nn.batch_to_space_nd")) != is_merged
    tvm_ext.assert_equivalent(before, after)
