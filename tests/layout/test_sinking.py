import numpy as np
import pytest
import tvm
from tvm import relay

from testbed import layout_graphs
from testbed.layout_graphs import check_values
from tests.support import calls, module
from tvm_ext.ir.graph import constant
from tvm_ext.layout import SinkLayoutTransforms

PLAIN = relay.var("x", shape=(1, 32, 4, 6))
PACKED = relay.var("x", shape=(1, 2, 4, 6, 16))


def pack(x):
    return relay.layout_transform(x, "NCHW", "NCHW16c")


def unpack(x):
    return relay.layout_transform(x, "NCHW16c", "NCHW")


def sunk(body):
    before = module(body)
    after = SinkLayoutTransforms()(before)
    check_values(before, after)
    tvm.ir.assert_structural_equal(SinkLayoutTransforms()(after), after)
    return after


def names(mod):
    return [node.op for node in calls(mod)]


def test_channel_sum_runs_on_the_packed_tensor():
    after = sunk(relay.sum(unpack(PACKED), axis=1, keepdims=True))

    assert names(after) == ["sum", "reshape"]
    assert calls(after, "sum")[0].attrs["axis"] == (1, 4)


@pytest.mark.parametrize("x, there, back", [(PLAIN, pack, unpack), (PACKED, unpack, pack)])
def test_opposite_transforms_cancel_across_an_operator(x, there, back):
    assert names(sunk(back(relay.nn.relu(there(x))))) == ["nn.relu"]


def test_a_pool_written_for_packed_data_is_unpacked():
    after = sunk(unpack(relay.nn.max_pool2d(pack(PLAIN), 2, layout="NCHW16c")))

    assert [node.attrs["layout"] for node in calls(after)] == ["NCHW"]


def test_a_transpose_cancels_a_layout_transform():
    channels_last = relay.tanh(relay.transpose(PLAIN, (0, 2, 3, 1)))

    assert names(sunk(relay.layout_transform(channels_last, "NHWC", "NCHW"))) == ["tanh"]


def test_a_repacking_merges_into_one_transform():
    after = sunk(relay.layout_transform(unpack(PACKED), "NCHW", "NCHW4c"))

    assert len(calls(after, "layout_transform", "transpose")) == 1


def test_a_transform_moves_up_to_the_smaller_tensor():
    after = sunk(pack(relay.nn.upsampling(PLAIN, 2, 2)))

    assert names(after) == ["layout_transform", "nn.upsampling"]


def test_a_transform_moves_to_the_narrower_dtype():
    x = relay.var("x", shape=(4, 6), dtype="int8")

    assert names(sunk(relay.transpose(relay.cast(x, "float32")))) == ["transpose", "cast"]


def test_siblings_share_one_transform():
    after = sunk(relay.Tuple([pack(relay.exp(PLAIN)), pack(relay.tanh(PLAIN))]))

    assert len(calls(after, "layout_transform")) == 1


def test_transforms_of_constants_are_folded():
    bias = constant(np.arange(32).reshape(1, 32, 1, 1), "float32")

    assert names(sunk(PACKED + pack(bias))) == ["add"]


def test_a_slice_that_cuts_a_block_stays_on_plain_data():
    before = module(relay.strided_slice(unpack(PACKED), [3], [19], axes=[1]))

    tvm.ir.assert_structural_equal(SinkLayoutTransforms()(before), before)


def test_a_transform_that_pads_is_no_inverse():
    x = relay.var("x", shape=(1, 20, 2, 2))

    assert names(sunk(unpack(relay.exp(pack(x))))).count("layout_transform") == 2


def test_mends_what_stock_convert_layout_leaves():
    y = relay.var("x", shape=(1, 4, 6, 8))
    weight = constant(np.linspace(-1, 1, 64).reshape(1, 1, 8, 8), "float32")
    for _ in range(2):
        y = relay.nn.conv2d(y, weight, data_layout="NHWC", kernel_layout="HWIO")
        y = relay.nn.softmax(y)
    stock = relay.transform.ConvertLayout({"nn.conv2d": ["NCHW", "OIHW"]})(module(y))

    after = sunk(stock["main"].body)

    assert (len(calls(stock, "layout_transform")), len(calls(after, "layout_transform"))) == (5, 2)


def test_random_graphs_keep_their_values_and_never_cost_more():
    graphs = (layout_graphs.random_graph(seed, convolutions=False) for seed in range(30))

    assert sum(map(layout_graphs.check_sinking, graphs)) >= 10
