"""A transpose of rows and columns crosses convolutions, pools and resizes."""

import numpy as np
import pytest
import tvm
from tvm import relay

from testbed import layout_census, layout_graphs
from tests.support import calls, module
from tvm_ext.ir.graph import constant
from tvm_ext.layout import ConvertLayout, PackLayouts

UNEVEN = {"strides": (1, 2), "dilation": (2, 1), "padding": (1, 0, 2, 3)}
PASSES = {
    "packed": (ConvertLayout({"nn.conv2d": ["NCHW4c", "default"]}), 2),
    "NHWC": (ConvertLayout({"nn.conv2d": ["NHWC", "default"]}), 2),
    "pipeline": (PackLayouts(4), 1),
}


def weight(*shape):
    return constant(np.random.default_rng(shape).uniform(-1, 1, shape), "float32")


def conv(x, groups=1, **attrs):
    return relay.nn.conv2d(x, weight(8, 8 // groups, 3, 2), groups=groups, **attrs)


def turned(rows=6, columns=13):
    return relay.transpose(conv(relay.var("x", shape=(1, 8, rows, columns))), (0, 1, 3, 2))


def convert(name, before):
    with tvm.transform.PassContext(3):
        after = PASSES[name][0](before)
    layout_graphs.check_values(before, after)
    return after


@pytest.mark.parametrize("name", PASSES)
def test_a_transpose_between_convolutions_merges_with_a_transform_at_an_end(name):
    after = convert(name, module(conv(relay.nn.relu(turned()), **UNEVEN)))
    assert layout_census.census(after).transforms == PASSES[name][1]
    assert layout_census.census(after).computed_weights == 0


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: conv(x, groups=8, **UNEVEN),
        lambda x: conv(x, groups=2, padding=(2, 0)),
        lambda x: relay.nn.conv2d_transpose(
            x, weight(8, 8, 3, 2), (2, 1), (1, 0), output_padding=(1, 0), kernel_size=(3, 2)
        ),
        lambda x: relay.nn.max_pool2d(x, (2, 3), (1, 2), padding=(1, 0, 0, 2), ceil_mode=True),
        lambda x: relay.nn.avg_pool2d(x, (3, 1), padding=(1, 0)),
        lambda x: relay.nn.adaptive_avg_pool2d(x, (5, 3)),
        lambda x: relay.nn.upsampling(x, 3, 2),
        lambda x: relay.image.resize2d(x, (17, 5)),
    ],
)
def test_it_crosses_other_windows(layer):
    after = convert("pipeline", module(conv(layer(turned()))))
    assert len(calls(after, "layout_transform")) == 1


def test_rows_never_get_shorter():
    after = convert("pipeline", module(conv(turned(rows=40, columns=4))))
    assert [call.shape[3] for call in calls(after, "nn.contrib_conv2d_NCHWc")][-1] == 37


def test_a_skipped_layer_keeps_its_layout():
    before = module(conv(conv(turned(), padding=(1, 1))))
    with relay.transform.LayoutConfig(skip_layers=[2]):
        after = convert("NHWC", before)
    layouts = [call.attrs["data_layout"] for call in calls(after, "nn.conv2d")]
    assert layouts == ["NHWC", "NHWC", "NCHW"]


def test_quantized_convolutions_keep_their_bits():
    def layer(x):
        values = np.random.default_rng(0).integers(-99, 99, (8, 8, 3, 2))
        zeros, scales = map(relay.const, (3, -2)), map(relay.const, (0.5, 0.25))
        sums = relay.qnn.op.conv2d(
            x, constant(values, "int8"), *zeros, *scales, (3, 2), 8, **UNEVEN
        )
        return relay.cast(relay.right_shift(sums, relay.const(9)), "int8")

    x = relay.var("x", shape=(1, 8, 6, 30), dtype="int8")
    after = convert("pipeline", module(layer(relay.transpose(layer(x), (0, 1, 3, 2)))))
    assert layout_census.census(after).transforms == 1
