import pytest
from tvm import relay

from tests.kernels.graphs import Maker
from tests.support import calls, module
from tvm_ext import assert_equivalent
from tvm_ext.simplify import FoldScales


@pytest.mark.parametrize(
    ("size", "strides", "pool", "moves"),
    [
        (1, 1, relay.nn.avg_pool2d, True),
        (3, 1, relay.nn.avg_pool2d, False),
        (1, 2, relay.nn.avg_pool2d, False),
        (1, 1, relay.nn.max_pool2d, False),
    ],
)
def test_only_an_average_passes_only_a_pointwise_convolution(size, strides, pool, moves):
    make = Maker()
    y = relay.nn.conv2d(
        make.input(1, 6, 11, 11),
        make.weight(4, 6, size, size),
        strides,
        channels=4,
        kernel_size=size,
    )
    before = module(pool(y, (3, 3), (2, 2), padding=(1, 1)))
    after = FoldScales()(before)
    assert (calls(after)[-1].op == "nn.conv2d") == moves
    assert_equivalent(before, after)
