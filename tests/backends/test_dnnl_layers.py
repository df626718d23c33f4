"""Each family of layers runs on real oneDNN, many variants to a module, against stock TVM."""

import random

import pytest
import tvm
from tvm import relay

from tests.backends.networks import build, needs_dnnl, weight
from tests.support import calls, module, run
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.partition import Partition
from tvm_ext.support import findings

pytestmark = needs_dnnl
nn = relay.nn


def assert_offloaded_and_right(*results):
    before = module(relay.Tuple(list(results)))
    after = Partition("dnnl")(before)
    assert [call.op for call in calls(after)] == [None]
    inputs = random_inputs(before)
    assert_close(evaluate(before, inputs), run(build(after), inputs), rtol=1e-4, atol=1e-4)


def test_convolutions():
    x, y = relay.var("x", shape=(2, 6, 9, 8)), relay.var("y", shape=(1, 9, 8, 6))
    nhwc = {"data_layout": "NHWC", "kernel_size": (3, 3)}
    assert_offloaded_and_right(
        nn.conv2d(x, weight(20, 6, 3, 2), strides=(2, 1), padding=(0, 1, 2, 0)),
        nn.conv2d(x, weight(4, 6, 3, 3), dilation=(2, 1), padding=(4, 3)),
        nn.conv2d(x, weight(9, 2, 3, 3), groups=3, channels=9, kernel_size=(3, 3)),
        nn.conv2d(x, weight(6, 1, 3, 3), groups=6, channels=6, kernel_size=(3, 3)),
        nn.conv2d(x, weight(12, 1, 3, 3), groups=6, channels=12, kernel_size=(3, 3)),
        nn.conv2d(x, relay.var("w", shape=(5, 6, 1, 1))),
        nn.conv2d(weight(1, 3, 4, 4), relay.var("v", shape=(5, 3, 2, 2))),
        nn.conv2d(y, weight(3, 3, 6, 7), kernel_layout="HWIO", channels=7, **nhwc),
        nn.conv2d(y, weight(3, 3, 3, 8), kernel_layout="HWIO", channels=8, groups=2, **nhwc),
        nn.conv2d(y, weight(3, 3, 6, 1), kernel_layout="HWOI", channels=6, groups=6, **nhwc),
        nn.conv2d(y, weight(3, 3, 6, 2), kernel_layout="HWOI", channels=12, groups=6, **nhwc),
    )


def test_epilogues_and_residuals_that_must_not_be_overwritten():
    x = relay.var("x", shape=(1, 8, 8, 8))

    def conv(data):
        return nn.conv2d(data, weight(8, 8, 3, 3), padding=1)

    shared, gated = conv(x), nn.bias_add(conv(x), weight(8))
    assert_offloaded_and_right(
        nn.relu(nn.bias_add(conv(x), weight(8)) + x),
        relay.clip(weight(8, 1, 1) + conv(x), -0.2, 0.3),
        nn.leaky_relu(conv(shared) + shared, 0.1),
        relay.tanh(conv(x) + shared),
        relay.sigmoid(conv(x) + conv(x)),
        conv(x) + weight(1, 8, 8, 8),
        conv(x) + weight(8),  # along the width, so no bias
        nn.bias_add(conv(x), weight(8), axis=2),
        gated * relay.sigmoid(gated),
        conv(x) + relay.reshape(x, (1, 8, 8, 8)),
        shared,
        conv(x) - x,
    )


def test_matrix_products_and_softmax():
    x, a, b = (
        relay.var("x", shape=(5, 7)),
        relay.var("a", shape=(3, 4, 4)),
        relay.var("b", shape=(3, 4, 4)),
    )
    assert_offloaded_and_right(
        nn.relu(nn.bias_add(nn.dense(x, weight(9, 7)), weight(9))),
        nn.dense(x, weight(7, 7)) + x,
        nn.dense(x, x),
        nn.matmul(x, weight(7, 3)),
        nn.matmul(x, x, transpose_a=True),
        *(nn.batch_matmul(a, b, transpose_a=i, transpose_b=j) for i in (0, 1) for j in (0, 1)),
        nn.batch_matmul(a, weight(1, 6, 4)),
        nn.softmax(a, axis=1),
        nn.softmax(x * relay.const(30.0)),
        nn.log_softmax(x),
    )


def test_pools():
    x = relay.var("x", shape=(2, 5, 10, 7))
    packed = nn.conv2d(x, weight(19, 5, 1, 1))
    window = {"pool_size": (3, 2), "strides": (2, 2)}
    assert_offloaded_and_right(
        nn.max_pool2d(packed, padding=(1, 0, 0, 1), **window),
        nn.max_pool2d(x, ceil_mode=True, layout="NHWC", **window),
        nn.avg_pool2d(packed, padding=(1, 1), **window),
        nn.avg_pool2d(packed, padding=(1, 0, 2, 1), count_include_pad=True, **window),
        nn.avg_pool2d(x, ceil_mode=True, count_include_pad=True, **window),
        nn.global_avg_pool2d(packed),
        nn.global_max_pool2d(packed, layout="NHWC"),
        nn.adaptive_avg_pool2d(x, (1, 1)),
        nn.batch_flatten(relay.mean(packed, axis=(2, 3), keepdims=True)),
        relay.mean(packed, axis=(1, -2)),
    )


@pytest.mark.parametrize("seed", range(3))
def test_random_networks_reuse_memory_safely(seed):
    rng = random.Random(seed)
    values = [nn.conv2d(relay.var("x", shape=(1, 3, 6, 6)), weight(6, 3, 1, 1))]
    kernels = [weight(6, 6, 1, 1), weight(6, 6, 1, 1)]
    steps = [
        lambda a, b: relay.tanh(nn.conv2d(a, rng.choice(kernels)) + b),
        lambda a, b: nn.conv2d(a, weight(1, 1, 6, 6), data_layout="NHWC", kernel_layout="HWIO") + b,
        lambda a, b: a * relay.sigmoid(nn.global_avg_pool2d(b)),
        lambda a, b: relay.reshape(a, (1, 6, 6, 6)),
        lambda a, b: nn.max_pool2d(a, (3, 3), padding=(1, 1)) - b,
    ]
    for _ in range(24):
        values.append(rng.choice(steps)(rng.choice(values[-3:]), rng.choice(values[-5:])))
    assert_offloaded_and_right(*values[-3:], values[12])


def test_what_is_not_implemented_stays_on_the_host_with_a_reason():
    x = relay.var("x", shape=(1, 4, 8, 8))
    counted = {"padding": (1, 1), "strides": (2, 2), "ceil_mode": True, "count_include_pad": True}
    declined = {
        "float64": nn.dense(
            relay.var("d", shape=(2, 2), dtype="float64"),
            relay.var("e", shape=(2, 2), dtype="float64"),
        ),
        "not fixed": nn.softmax(relay.var("any", shape=(relay.Any(), 3))),
        "dilated": nn.max_pool2d(x, (2, 2), dilation=(2, 2)),
        "all padding": nn.max_pool2d(x, (2, 2), padding=(2, 2)),
        "ceil_mode": nn.avg_pool2d(x, (3, 3), **counted),
        "not 1x1": nn.adaptive_avg_pool2d(x, (3, 3)),
        "height and width": relay.mean(x, axis=1),
        "heavier operator": nn.relu(x),
        "unsupported operator": relay.erf(x),
    }
    before, found = module(relay.Tuple(list(declined.values()))), {}
    with findings.listening(found.__setitem__):
        after = Partition("dnnl")(before)
    tvm.ir.assert_structural_equal(after, before)
    for expected, finding in zip(declined, found["host_operators"], strict=True):
        assert expected in finding["reason"]
