"""ConvertLayout as a stand-in for TVM's: hooks, LayoutConfig, errors, and what it cannot read."""

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.relay.testing.temp_op_attr import TempOpAttr

import tvm_ext
from testbed.layout_graphs import check_values
from tests.support import calls, module
from tvm_ext.ir.graph import constant
from tvm_ext.ir.quantization import Arithmetic, with_arithmetic
from tvm_ext.layout import ConvertLayout, PackLayouts, SinkLayoutTransforms
from tvm_ext.support import findings

PACK = {"nn.conv2d": ["NCHW8c", "default"]}
WEIGHT = np.linspace(-1, 1, 64, dtype="float32").reshape(1, 1, 8, 8)
X = relay.var("x", shape=(1, 4, 6, 8))


def conv(x):
    return relay.nn.conv2d(x, constant(WEIGHT), data_layout="NHWC", kernel_layout="HWIO")


def layouts(mod):
    return [node.attrs["data_layout"] for node in calls(mod) if "conv2d" in str(node.op)]


@pytest.mark.parametrize("asked", ["NCHW", "NCHW8c"])
def test_a_users_hook_wins(asked):
    def hook(attrs, inputs, tinfos, desired):
        assert list(desired) == [asked, "default"]
        changed = {**attrs, "data_layout": "NCHW", "kernel_layout": "OIHW"}
        return relay.nn.conv2d(inputs[0], inputs[1] * relay.const(2.0), **changed)

    with TempOpAttr("nn.conv2d", "FTVMConvertOpLayout", hook):
        after = ConvertLayout({"nn.conv2d": [asked, "default"]})(module(conv(conv(X))))

    assert layouts(after) == ["NCHW", "NCHW"]
    check_values(module(conv(conv(X)) * relay.const(4.0)), after)


def test_a_users_hook_may_decline():
    with TempOpAttr("nn.conv2d", "FTVMConvertOpLayout", lambda *_: None):
        assert layouts(ConvertLayout(PACK)(module(conv(X)))) == ["NHWC"]


@pytest.mark.parametrize("asked", ["NCHW", "NCHW4c"])
def test_layout_config_skips_layers(asked):
    before = module(conv(conv(conv(X))))

    with relay.transform.LayoutConfig(skip_layers=[1]) as config:
        after = ConvertLayout({"nn.conv2d": [asked, "default"]})(before)

    assert layouts(after) == [asked, "NHWC", asked]
    assert config.skip_counter == 3
    check_values(before, after)


def test_a_kernel_layout_chooses_the_output_block():
    before = module(conv(X))

    after = ConvertLayout({"nn.conv2d": ["NCHW8c", "OIHW8i4o"]})(before)

    assert calls(after, "nn.contrib_conv2d_NCHWc")[0].attrs["kernel_layout"] == "OIHW8i4o"
    check_values(before, after)


@pytest.mark.parametrize("name", ["nn.max_pool2d", "nn.upsampling"])
def test_other_named_operators_end_in_their_layout(name):
    before = module(getattr(relay.nn, name[3:])(X, layout="NHWC"))

    after = ConvertLayout({name: ["NCHW16c"]})(before)

    assert calls(after, name)[0].attrs["layout"] == "NCHW16c"
    check_values(before, after)


def test_an_operator_that_is_packed_already_is_converted():
    before = module(relay.nn.max_pool2d(relay.var("x", shape=(1, 2, 4, 4, 4)), 2, layout="NCHW4c"))

    after = ConvertLayout({"nn.max_pool2d": ["NHWC"]})(before)

    assert calls(after, "nn.max_pool2d")[0].attrs["layout"] == "NHWC"
    check_values(before, after)


def test_packing_keeps_the_rounding_of_a_marked_model():
    x = relay.var("x", shape=(1, 4, 6, 8), dtype="int8")
    zero, half, scales = relay.const(0), relay.const(0.5), np.linspace(0.01, 0.03, 8, dtype="f4")
    attrs = {"data_layout": "NHWC", "kernel_layout": "HWIO", "kernel_size": (1, 1), "channels": 8}
    weight = constant(WEIGHT * 9, "int8")
    sums = relay.qnn.conv2d(x, weight, zero, zero, half, constant(scales), **attrs)
    y = relay.qnn.requantize(sums, constant(scales / 2), zero, relay.const(0.1), zero, axis=3)
    before = tvm.IRModule.from_expr(with_arithmetic(relay.Function([x], y), Arithmetic.LITERT))

    after = ConvertLayout({"qnn.conv2d": ["NCHW4c", "default"]})(before)

    assert layouts(after) == ["NCHW4c"]
    tvm_ext.assert_equivalent(before, after)


@pytest.mark.parametrize(
    "desired, named",
    [
        ({"nn.conv2D": ["NCHW", "default"]}, r'"nn.conv2D".*"nn.conv2d"'),
        ({"nn.conv2d": ["NCHW8", "default"]}, '"NCHW8"'),
        ({"nn.conv2d": ["default", "default"]}, '"default" is no data layout'),
        ({"nn.conv2d": ["NCHW", "oihw"]}, '"oihw"'),
        ({"nn.conv2d": "NCHW"}, "no list of layouts"),
        (["NCHW"], "Map operators"),
        ({"nn.conv2d": ["NCHX", "OIHW"]}, "NCHX"),
        ({"nn.conv2d": ["NCHW8c", "OIXY"]}, "OIXY"),
        ({"nn.conv2d": ["NCHW8c"]}, "kernel layout"),
        ({"nn.conv2d": ["NCHW"]}, "nn.conv2d"),
        ({"nn.conv2d": ["CHWN", "default"]}, "CHWN"),
    ],
)
def test_errors_name_the_fault(desired, named):
    with pytest.raises(tvm_ext.Error, match=named):
        ConvertLayout(desired)(module(conv(X)))


def test_control_flow_and_functions_keep_their_meaning():
    helper, y, bound = relay.GlobalVar("helper"), relay.var("y", X.type_annotation), relay.var("v")
    turned = relay.transpose(relay.tanh(relay.transpose(conv(bound))))
    choice = relay.If(relay.sum(bound) > relay.const(0.0), turned, helper(turned))
    body = relay.Let(bound, relay.sigmoid(conv(X)) - relay.const(0.5), relay.Tuple([choice, bound]))
    before = tvm.IRModule({helper: relay.Function([y], relay.nn.relu(conv(y)))})
    before["main"] = relay.Function([X], body)
    convert = ConvertLayout({"nn.conv2d": ["NCHW4c", "default"]})

    after = tvm.transform.Sequential([SinkLayoutTransforms(), convert])(before)

    assert after.astext().count("NCHWc(") == 3 and not calls(after, "transpose")
    for sign in (1, -1):
        inputs = {"x": np.full((1, 4, 6, 8), sign, "float32")}
        tvm_ext.assert_equivalent(before, after, inputs=inputs)


def test_a_dynamic_batch_takes_plain_layouts_and_is_not_packed():
    x = relay.var("x", shape=(relay.Any(), 4, 6, 8))
    y = relay.nn.bias_add(conv(x), constant(WEIGHT[0, 0, 0]), axis=3)
    before = module(conv(relay.nn.max_pool2d(y * constant(WEIGHT[0, 0, 1]), 2, layout="NHWC")))

    after = ConvertLayout({"nn.conv2d": ["NCHW", "default"]})(before)

    assert layouts(after) == ["NCHW", "NCHW"] and len(calls(after, "layout_transform")) == 2
    inputs = {"x": np.random.default_rng(0).random((3, 4, 6, 8), "float32")}
    tvm_ext.assert_equivalent(before, after, inputs=inputs)
    for packing in (ConvertLayout(PACK), PackLayouts(8)):
        tvm.ir.assert_structural_equal(packing(before), before)


def test_an_operator_without_a_rule_is_a_barrier_and_is_reported():
    before = module(conv(relay.nn.dilate(conv(X), (1, 2, 1, 1))))
    heard = {}

    with findings.listening(heard.__setitem__):
        after = ConvertLayout({"nn.conv2d": ["NCHW", "default"]})(before)

    reasons = [transform["reason"] for transform in heard["layout"]["transforms"]]
    assert reasons[1:3] == ["nn.dilate: it has no layout rule"] * 2 and len(reasons) == 4
    check_values(before, after)


def test_spans_survive_and_the_input_is_untouched():
    call = conv(X)
    span = relay.Span(relay.SourceName("stem"), 0, 0, 0, 0)
    before = module(relay.Call(call.op, call.args, call.attrs, None, span))
    text = before.astext()

    after = ConvertLayout(PACK)(before)

    assert calls(after, "nn.contrib_conv2d_NCHWc")[0].layer == "stem"
    assert before.astext() == text
