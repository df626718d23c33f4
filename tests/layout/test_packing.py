"""PackLayouts: what the kernels rely on, padding lanes, and real models."""

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from testbed import layout_census, layout_graphs
from tests.support import calls, module, run, shared
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.graph import Kind, constant
from tvm_ext.layout import PackLayouts
from tvm_ext.support import stock

DENSE = "nn.contrib_conv2d_NCHWc"


def conv(x, inputs, outputs, dtype="float32", **attrs):
    weight = np.random.default_rng(inputs).uniform(-3, 3, (outputs, inputs, 1, 1))
    return relay.nn.conv2d(x, constant(weight, dtype), **attrs)


def image(channels):
    return relay.var("x", shape=(1, channels, 2, 4))


def per_channel(channels):
    return constant(np.linspace(1, 2, channels).reshape(-1, 1, 1), "float32")


@pytest.mark.parametrize(
    "between, masks",
    [
        (lambda x: relay.sigmoid(x) * x + relay.const(3.0), 0),
        (lambda x: x / per_channel(6), 0),
        (lambda x: relay.log(relay.abs(x) + per_channel(6)), 1),
        (lambda x: x / (x * x + per_channel(6)), 1),
        (lambda x: conv(relay.rsqrt(x * x + per_channel(6)), 1, 6, groups=6), 1),
    ],
)
def test_padding_lanes_are_masked_only_where_they_may_not_be_finite(between, masks):
    before = module(conv(between(conv(image(6), 6, 6)), 6, 8))

    after = PackLayouts(4)(before)

    assert len(calls(after, "where")) == masks
    assert len(calls(after, "layout_transform")) == 1
    layout_graphs.check_values(before, after)


@pytest.mark.parametrize("layout, view", [("NCHW", "NCHW1c"), ("NHWC", "NCHW3c")])
def test_the_first_layer_reads_the_input_where_it_lies(layout, view):
    x = relay.var("x", shape=(1, 3, 4, 3), dtype="int8")
    centred = relay.cast(x, "int16") - relay.const(3, "int16")
    sums = conv(centred, 3, 8, "int16", data_layout=layout, out_dtype="int32")
    narrow = relay.cast(relay.clip(relay.right_shift(sums, relay.const(2)), -128, 127), "int8")

    after = PackLayouts(4)(module(narrow))

    chain = ["reshape", "cast", "subtract", DENSE, "right_shift", "clip", "cast"]
    assert [node.op for node in calls(after)] == [*chain, "layout_transform"]
    assert calls(after, DENSE)[0].attrs["data_layout"] == view


def test_a_squeeze_excite_gate_stays_packed_and_out_of_the_weights():
    y = conv(image(6), 6, 6)
    gate = relay.sigmoid(conv(relay.reshape(relay.mean(y, [2, 3]), (1, 6, 1, 1)), 6, 6))
    before = module(conv(y * gate, 6, 8))

    after = PackLayouts(4)(before)

    assert len(calls(after, "layout_transform")) == 1
    assert all(node.inputs[1].kind is Kind.CONSTANT for node in calls(after, DENSE))
    layout_graphs.check_values(before, after)


def test_dense_layers_and_their_softmax_stay_plain():
    tokens = relay.transpose(relay.reshape(conv(image(8), 8, 8), (1, 8, 8)), (0, 2, 1))
    scores = relay.nn.batch_matmul(tokens, tokens)
    before = module(relay.nn.softmax(relay.transpose(scores, (0, 2, 1))))

    after = PackLayouts(4)(before)

    assert [node.op for node in calls(after)][-3:] == ["nn.batch_matmul", "transpose", "nn.softmax"]
    layout_graphs.check_values(before, after)


def test_random_graphs_keep_their_values():
    for seed in range(20):
        layout_graphs.check_packing(layout_graphs.random_graph(seed, convolutions=True))


def test_stock_build_and_the_vm_compile_the_result():
    y = relay.nn.prelu(conv(image(6), 6, 6), constant(np.linspace(0, 1, 6), "float32"))
    y = relay.nn.pad(relay.sigmoid(y), ((0, 0), (0, 1), (0, 0), (0, 0)))
    before = module(conv(relay.nn.softmax(y, axis=1), 1, 7, groups=7))
    inputs = random_inputs(before)

    after = PackLayouts(4)(before)

    with tvm.transform.PassContext(3, disabled_pass=stock.UNSAFE_PASSES, config=stock.SAFE_CONFIG):
        built = run(relay.build(after, "llvm"), inputs)
        on_vm = relay.create_executor("vm", after).evaluate()(**inputs).numpy()
    assert_close(evaluate(before, inputs) * 2, [*built, on_vm], rtol=1e-4, atol=1e-5)


def test_a_block_must_have_lanes():
    with pytest.raises(tvm_ext.Error, match="blocks of 0"):
        PackLayouts(0)


@pytest.mark.parametrize(
    "name, most",
    [
        ("tiny_vww_f32", 2),
        ("tiny_vww_int8", 2),
        ("mp_face_detection_short_range", 6),
        ("mp_face_landmark", 4),
    ],
)
def test_transforms_left_in_real_models(name, most):
    mod, params = tvm_ext.load(shared(f"models/{name}.tflite"))

    found = layout_census.census(tvm_ext.optimize(mod, "llvm -mcpu=core-avx2", params=params))

    assert found.transforms <= most
    assert found.packed > 20 and (found.unpacked, found.computed_weights) == (0, 0)
