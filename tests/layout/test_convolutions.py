"""Every kind of convolution, packed, against TVM's plain one."""

import numpy as np
import pytest
from tvm import relay

from testbed.interpreter import interpret
from tests.support import calls, module
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_array, random_inputs
from tvm_ext.ir.graph import Kind, TensorType, constant
from tvm_ext.layout import ConvertLayout, PackLayouts

PACKED = ("nn.contrib_conv2d_NCHWc", "nn.contrib_depthwise_conv2d_NCHWc")


def weight(*shape, dtype="float32"):
    return constant(random_array(TensorType(shape, dtype), np.random.default_rng(sum(shape))))


def conv(inputs, shape, make=relay.nn.conv2d, **attrs):
    x = relay.var("x", shape=(1, inputs, 5, 6)[: len(shape)])
    return module(make(x, weight(*shape), **attrs))


def transposed(inputs, shape, **attrs):
    return conv(inputs, shape, relay.nn.conv2d_transpose, **attrs)


def qnn_conv(dtype, shape, kernel_zero, **attrs):
    x = relay.var("x", shape=(1, 5, 6, 12), dtype=dtype)
    one = relay.const(1.0)
    zeros = relay.const(7), constant(kernel_zero, "int32")
    attrs = {"kernel_size": shape[:2], "padding": (1, 1), "data_layout": "NHWC", **attrs}
    return module(relay.qnn.conv2d(x, weight(*shape, dtype="int8"), *zeros, one, one, **attrs))


def assert_same_values(before, after):
    inputs = random_inputs(before)
    assert_close(interpret(before, inputs), interpret(after, inputs), rtol=1e-4, atol=1e-4)


KINDS = {
    "strided": lambda: conv(
        3, (10, 3, 3, 2), strides=(2, 1), padding=(0, 1, 2, 1), dilation=(1, 2)
    ),
    "depthwise": lambda: conv(10, (10, 1, 3, 3), groups=10, padding=1),
    "multiplier": lambda: conv(10, (20, 1, 1, 2), groups=10),
    "multiplier apart": lambda: conv(6, (6, 3, 2, 2), groups=6, channels=18, kernel_size=2),
    "whole groups": lambda: conv(16, (32, 8, 1, 2), groups=2),
    "narrow groups": lambda: conv(24, (12, 4, 1, 1), groups=6),
    "odd groups": lambda: conv(15, (9, 5, 1, 1), groups=3),
    "one dimension": lambda: conv(5, (9, 5, 3), relay.nn.conv1d, strides=2, padding=(2, 1)),
    "transposed": lambda: transposed(
        5, (5, 9, 3, 4), strides=(2, 3), padding=(1, 0, 0, 2), output_padding=(1, 1)
    ),
    "transposed with gaps": lambda: transposed(5, (5, 3, 1, 2), strides=(2, 3)),
    "transposed and cropped": lambda: transposed(8, (8, 8, 3, 3), padding=2),
    "transposed depthwise": lambda: transposed(
        6, (6, 1, 4, 4), strides=(2, 2), padding=1, groups=6, channels=6, kernel_size=(4, 4)
    ),
    "transposed groups": lambda: transposed(
        6, (6, 5, 2, 2), strides=(2, 1), groups=2, channels=10, kernel_size=(2, 2)
    ),
    "qnn": lambda: qnn_conv("uint8", (3, 3, 12, 10), -3, channels=10, kernel_layout="HWIO"),
    "qnn depthwise": lambda: qnn_conv(
        "int8", (3, 3, 12, 1), range(12), channels=12, groups=12, kernel_layout="HWOI"
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_packed_with_no_work_left_on_weights(kind):
    before = KINDS[kind]()

    after = PackLayouts(8)(before)

    convolutions = [node for node in calls(after) if "conv" in node.op]
    assert convolutions
    for node in convolutions:
        assert node.op in PACKED and node.attrs["out_layout"] == "NCHW8c"
        assert node.inputs[1].kind is Kind.CONSTANT
    assert_same_values(before, after)


@pytest.mark.parametrize(
    "kind, name, layout",
    [
        ("depthwise", "nn.conv2d", "NHWC"),
        ("multiplier", "nn.conv2d", "NHWC"),
        ("multiplier apart", "nn.conv2d", "NHWC"),
        ("odd groups", "nn.conv2d", "NHWC"),
        ("qnn", "qnn.conv2d", "NCHW"),
        ("qnn depthwise", "qnn.conv2d", "NCHW"),
        ("qnn depthwise", "qnn.conv2d", "NCHW4c"),
        ("transposed", "nn.conv2d_transpose", "NCHW16c"),
    ],
)
def test_convert_layout_reaches_the_asked_layout(kind, name, layout):
    before = KINDS[kind]()

    after = ConvertLayout({name: [layout, "default"]})(before)

    assert [node.attrs["data_layout"] for node in calls(after, name, *PACKED)] == [layout]
    assert_same_values(before, after)


def test_transposed_and_dilated():
    """TVM has no kernel for it, so the reference has the gaps in its weights."""
    dilated = transposed(5, (5, 3, 2, 3), strides=(2, 1), dilation=(3, 2))
    call = dilated["main"].body
    spaced = np.zeros((5, 3, 4, 5), "float32")
    spaced[:, :, ::3, ::2] = call.args[1].data.numpy()
    reference = module(relay.nn.conv2d_transpose(call.args[0], constant(spaced), strides=(2, 1)))

    assert_same_values(reference, PackLayouts(4)(dilated))


def test_transposed_qnn():
    x, one = relay.var("x", shape=(1, 5, 3, 4), dtype="uint8"), relay.const(1.0)
    zeros = relay.const(120), constant([1, -2, 3], "int32")
    kernel = weight(5, 3, 3, 3, dtype="int8")
    attrs = {"strides": (2, 2), "channels": 3, "kernel_size": (3, 3), "out_dtype": "int32"}
    before = module(relay.qnn.conv2d_transpose(x, kernel, *zeros, one, one, **attrs))

    after = ConvertLayout({"qnn.conv2d_transpose": ["NCHW4c", "default"]})(before)

    assert calls(after, *PACKED)
    assert_same_values(relay.qnn.transform.Legalize()(before), after)


def test_transposed_there_and_back():
    before = KINDS["transposed"]()
    channels_last = ConvertLayout({"nn.conv2d_transpose": ["NHWC", "default"]})(before)

    assert calls(channels_last, "nn.conv2d_transpose")[0].attrs["data_layout"] == "NHWC"
    assert_same_values(before, PackLayouts(8)(channels_last))


@pytest.mark.parametrize("kind", ["narrow groups", "transposed"])
def test_weights_that_are_inputs(kind):
    call = KINDS[kind]()["main"].body
    variable = relay.Var("w", call.args[1].checked_type)
    before = module(relay.Call(call.op, [call.args[0], variable], call.attrs))

    assert_same_values(before, PackLayouts(8)(before))


def test_eight_bit_products_do_not_saturate():
    x = relay.var("x", shape=(1, 8, 1, 1), dtype="uint8")
    before = module(
        relay.nn.conv2d(x, constant(np.full((8, 8, 1, 1), 127, "int8")), out_dtype="int32")
    )

    after = PackLayouts(8)(before)

    assert calls(after, *PACKED)[0].inputs[0].tensor.dtype == "int16"
    (sums,) = interpret(after, {"x": np.full((1, 8, 1, 1), 255, "uint8")})
    assert (sums == 8 * 255 * 127).all()
