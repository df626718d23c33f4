"""The readers of windows, convolutions, pools and matrix products, against TVM's own types."""

import pickle

import numpy as np
import pytest
import tvm
from tvm import relay

from tvm_ext.ir.convolutions import (
    MatrixProduct,
    padding_after,
    read_convolution,
    read_matrix_product,
    read_pool,
)
from tvm_ext.ir.graph import Graph
from tvm_ext.ir.passes import typed
from tvm_ext.ir.windows import Axis, Window, sides_of


def call(make, *shapes, dtype="float32", **attrs):
    operands = [relay.var("x", shape=shape, dtype=dtype) for shape in shapes]
    mod = typed(tvm.IRModule.from_expr(make(*operands, **attrs)))
    return Graph(mod["main"].body).result


def test_one_number_stands_for_every_side():
    assert sides_of([1], 2) == [(1, 1), (1, 1)]
    assert sides_of([1, 2], 2) == [(1, 1), (2, 2)]
    assert sides_of([1, 2, 3, 4], 2) == [(1, 3), (2, 4)]
    assert sides_of([1, 2], 1) == [(1, 2)]


@pytest.mark.parametrize("seed", range(12))
def test_a_window_has_as_many_outputs_as_tvm_infers(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    sizes = rng.integers(7, 12, rank).tolist()
    window = Window.over(
        sizes, *rng.integers(1, 4, (3, rank)).tolist(), rng.integers(0, 3, 2 * rank).tolist()
    )
    make = getattr(relay.nn, f"conv{rank}d")
    node = call(make, (1, 2, *sizes), (3, 2, *window.kernel), **window.attrs("kernel_size"))

    assert node.tensor.shape[2:] == tuple(axis.outputs for axis in window)
    assert read_convolution(node).window == window == pickle.loads(pickle.dumps(window))
    for axis in window:
        assert axis.same().outputs == -(-axis.size // axis.stride)
        assert axis.same().after - axis.same().before in (0, 1)


def test_layouts_are_seen_through():
    attrs = {"data_layout": "NHWC", "kernel_layout": "HWIO", "groups": 2, "channels": 6}
    node = call(relay.nn.conv2d, (1, 9, 8, 4), (3, 1, 2, 6), kernel_size=(3, 1), **attrs)
    found = read_convolution(node)

    assert (found.data.axes, found.weight.axes) == ((0, 3, 1, 2), (3, 2, 0, 1))
    assert (found.data.channels, found.result.extents) == (4, (1, 6, 7, 8))
    assert found.is_regular and not found.has_multiplier and not found.data.is_packed
    assert found.multiply_adds == 7 * 8 * 6 * 2 * 3


def test_blocks_count_as_channels():
    layouts = {"data_layout": "NCHW4c", "kernel_layout": "OIHW4i8o", "out_layout": "NCHW8c"}
    shapes = (1, 2, 5, 5, 4), (3, 2, 1, 1, 4, 8)
    node = call(relay.nn.contrib_conv2d_nchwc, *shapes, channels=24, kernel_size=(1, 1), **layouts)
    found = read_convolution(node)

    assert (found.data.channels, found.result.channels) == (8, 24)
    assert found.is_regular and found.window.is_pointwise and found.weight.is_packed


def test_a_depthwise_weight_may_have_a_multiplier():
    attrs = {"groups": 4, "channels": 8, "kernel_size": (3, 3)}
    found = read_convolution(call(relay.nn.conv2d, (1, 4, 5, 5), (4, 2, 3, 3), **attrs))
    assert found.has_multiplier and not found.is_regular


def test_a_transposed_window_slides_over_the_result():
    node = call(relay.nn.conv2d_transpose, (1, 4, 5, 5), (4, 2, 3, 3), strides=(2, 2), padding=1)
    found = read_convolution(node)

    assert found.is_transposed and found.is_regular
    assert found.window.rows == Axis(9, 5, taps=3, stride=2, before=1, after=1)


def test_ceil_mode_reaches_past_the_padding():
    attrs = {"pool_size": (3, 3), "strides": (2, 2), "ceil_mode": True, "count_include_pad": True}
    pool = read_pool(call(relay.nn.avg_pool2d, (1, 2, 6, 7), **attrs))

    assert [(axis.after, axis.overhang) for axis in pool.window] == [(0, 1), (0, 0)]
    assert pool.is_average and pool.counts_padding and not pool.is_global


@pytest.mark.parametrize(
    ("make", "attrs"),
    [
        (relay.nn.global_max_pool2d, {}),
        (relay.nn.adaptive_max_pool2d, {"output_size": (1, 1)}),
        (relay.nn.max_pool2d, {"pool_size": (6, 7)}),
    ],
)
def test_global_pools_are_alike(make, attrs):
    pool = read_pool(call(make, (1, 6, 7, 2), layout="NHWC", **attrs))
    assert pool.is_global and pool.window.kernel == (6, 7) and pool.data.axes[2:] == (1, 2)


def test_matrix_products():
    flipped = {"transpose_a": True, "transpose_b": False}
    found = [
        read_matrix_product(call(relay.nn.dense, (2, 3, 4), (5, 4))),
        read_matrix_product(call(relay.nn.matmul, (4, 3), (4, 5), **flipped)),
        read_matrix_product(call(relay.nn.batch_matmul, (1, 3, 4), (2, 5, 4))),
    ]
    assert found == [
        MatrixProduct(1, 6, 4, 5, (False, True)),
        MatrixProduct(1, 3, 4, 5, (True, False)),
        MatrixProduct(2, 3, 4, 5, (False, True)),
    ]


def test_other_calls_and_free_shapes_are_not_read():
    relu, free = call(relay.nn.relu, (1, 2, 3, 3)), relay.Any()
    assert read_convolution(relu) is read_pool(relu) is read_matrix_product(relu) is None
    assert read_convolution(call(relay.nn.conv2d, (free, 2, 3, 3), (2, 2, 1, 1))) is None
    assert read_matrix_product(call(relay.nn.dense, (free, 2), (2, 2))) is None
    assert read_pool(call(relay.nn.adaptive_avg_pool2d, (1, 2, 5, 5), output_size=(2, 2))) is None


def test_only_a_pad_of_the_image_becomes_padding():
    def pad(*widths, **attrs):
        return call(relay.nn.pad, (1, 5, 5, 2), pad_width=widths, **attrs)

    image = (0, 0), (1, 2), (3, 4), (0, 0)
    nhwc = {"data_layout": "NHWC", "padding": (1,)}
    assert padding_after(pad(*image), nhwc) == (2, 4, 3, 5)
    assert padding_after(pad(*image), nhwc | {"data_layout": "NCHW"}) is None
    assert padding_after(pad(*image, pad_mode="edge"), nhwc) is None
    assert padding_after(pad((0, 0), (-1, 0), (0, 0), (0, 0)), nhwc) is None
