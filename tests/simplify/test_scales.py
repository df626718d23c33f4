import numpy as np
import pytest
from tvm import relay

from tests.simplify.support import STAYS, Examples, constants, ops
from tests.support import module
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.graph import constant
from tvm_ext.simplify import FoldScales

nn = relay.nn
rng = np.random.default_rng(0)
x = relay.var("x", shape=(1, 4, 4, 4))  # equal extents, so that only values tell the axes apart
rows = relay.var("rows", shape=(4, 4))
line = relay.var("line", shape=(1, 4, 4))
word = relay.var("word", shape=(4, 4), dtype="int32")
CONV, DENSE, TRANSPOSED = "nn.conv2d", "nn.dense", "nn.conv2d_transpose"
IMAGE = [(0, 0), (0, 0), (0, 1), (2, 3)]


def random(*shape, low=-2):
    return constant(rng.uniform(low, 2, shape), "float32")


def number(value):
    return constant(value, "float32")


def conv(data, shape=(4, 4, 3, 3), **attrs):
    return nn.conv2d(data, random(*shape), **attrs)


def dense(data):
    return nn.dense(data, random(4, 4))


def around(layer, inputs=(4, 1, 1), outputs=(4, 1, 1), data=x):
    """Scales and shifts on both sides of a layer."""
    inner = layer((data + random(*inputs)) * random(*inputs))
    return (inner - random(*outputs)) / random(*outputs, low=1) + random(*outputs)


def grouped(shape, groups, channels, **attrs):
    return lambda data: conv(data, shape, groups=groups, channels=channels, kernel_size=3, **attrs)


def transposed(shape, groups=1, channels=4):
    attrs = {"groups": groups, "channels": channels, "kernel_size": (2, 2), "strides": (2, 2)}
    return lambda data: nn.conv2d_transpose(data, random(*shape), kernel_layout="IOHW", **attrs)


def twice(term):
    return term * random(4, 1, 1) + relay.exp(term)


def tied(weight):
    return nn.dense(nn.relu(nn.dense(rows, weight) * random(4)), weight)


NHWC = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
HWOI = {"data_layout": "NHWC", "kernel_layout": "HWOI"}
gate = relay.sigmoid(relay.mean(x, (2, 3), keepdims=True))

EXAMPLES = Examples(
    FoldScales(),
    {
        "conv": (around(conv), [CONV, "add"]),
        "padded conv keeps the shift": (around(lambda d: conv(d, padding=1)), ["add", CONV, "add"]),
        "channels last": (
            around(lambda d: conv(d, (3, 3, 4, 4), **NHWC), (4,), (4,)),
            [CONV, "add"],
        ),
        "grouped": (around(grouped((4, 2, 3, 3), 2, 4)), [CONV, "add"]),
        "depthwise": (around(grouped((4, 1, 3, 3), 4, 4)), [CONV, "add"]),
        "depthwise multiplier": (
            around(grouped((4, 2, 3, 3), 4, 8), outputs=(8, 1, 1)),
            [CONV, "add"],
        ),
        "depthwise as groups": (
            around(grouped((8, 1, 3, 3), 4, 8), outputs=(8, 1, 1)),
            [CONV, "add"],
        ),
        "depthwise, channels last": (
            around(grouped((3, 3, 4, 2), 4, 8, **HWOI), (4,), (8,)),
            [CONV, "add"],
        ),
        "transposed": (around(transposed((4, 4, 2, 2))), ["add", TRANSPOSED, "add"]),
        "transposed groups": (
            around(transposed((4, 3, 2, 2), 2, 6), outputs=(6, 1, 1)),
            ["add", TRANSPOSED, "add"],
        ),
        "conv1d": (
            around(lambda d: nn.conv1d(d, random(4, 4, 2)), (4, 1), (4, 1), line),
            ["nn.conv1d", "add"],
        ),
        "dense": (around(dense, (4,), (4,), rows), [DENSE, "add"]),
        "scalars": (around(dense, (), (), rows), [DENSE, "add"]),
        "bias_add": (
            random(4, 1, 1) * nn.bias_add(conv(x), random(4)) + random(4, 1, 1),
            [CONV, "add"],
        ),
        "lone bias_add": (nn.bias_add(conv(x), random(4)), STAYS),
        "bias of the layer before": (dense(nn.bias_add(dense(rows), random(4))), STAYS),
        "scale per column": (conv(x * random(4), padding=1) * random(4), STAYS),
        "scale per row of dense": (dense(rows) * random(4, 1), STAYS),
        "scale that broadcasts": (conv(x) * random(3, 4, 1, 1), STAYS),
        "run-time gate before": (conv(x * gate), STAYS),
        "run-time gate after": (conv(x) * gate, STAYS),
        "result used twice": (twice(conv(x)), STAYS),
        "tied weight": (tied(random(4, 4)), STAYS),
        "positive scale after relu": (nn.relu(conv(x)) * random(4, 1, 1, low=1), [CONV, "nn.relu"]),
        "negative scale after relu": (nn.relu(conv(x)) * number(-2), STAYS),
        "positive scale before relu": (
            conv(nn.relu(x * random(4, 1, 1, low=1))),
            ["nn.relu", CONV],
        ),
        "negative scale before relu": (conv(nn.relu(x * number(-2))), STAYS),
        "two branches": ((conv(x) - conv(x)) * random(4, 1, 1), [CONV, CONV, "subtract"]),
        "branch and shortcut": ((conv(x, padding=1) + x) * random(4, 1, 1), STAYS),
        "constant over result": (number(1) / (relay.exp(dense(rows)) * number(2)), STAYS),
        "constant minus result": ((number(1) - dense(rows)) + number(2), STAYS),
        "chain": (around(lambda d: d * random(4), (4,), (4,), rows), ["multiply", "add"]),
        "outer product": (rows * random(4, 1) * random(4), STAYS),
        "rounding trick": (rows + number(1.5 * 2**23) - number(1.5 * 2**23), STAYS),
        "scales that overflow together": (
            rows * number(1e-30) * number(1e30) * number(1e30),
            STAYS,
        ),
        "integers": (word * constant(3, "int32") / constant(2, "int32"), STAYS),
        "pad": (conv(nn.pad(x, IMAGE), padding=(1, 0), strides=2), [CONV]),
        "pad, channels last": (
            conv(nn.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)]), (3, 3, 4, 4), **NHWC),
            [CONV],
        ),
        "pad of a scaled image": (conv(nn.pad(x * random(4, 1, 1), IMAGE)), [CONV]),
        "pad of a shifted image": (conv(nn.pad(x + random(4, 1, 1), IMAGE)), ["add", CONV]),
        "pad with ones": (conv(nn.pad(x, IMAGE, 1.0)), STAYS),
        "pad by reflection": (conv(nn.pad(x, IMAGE, pad_mode="reflect")), STAYS),
        "pad of channels": (conv(nn.pad(x, [(0, 0), (0, 1), (1, 1), (1, 1)]), (4, 5, 3, 3)), STAYS),
        "pad that crops": (conv(nn.pad(x, [(0, 0), (0, 0), (-1, 1), (0, 0)])), STAYS),
    },
)


@pytest.mark.parametrize("name", EXAMPLES.names)
def test_constant_factors_fold_and_near_misses_stay(name):
    EXAMPLES.check_structure(name)
    before, after = EXAMPLES.values(name)
    np.testing.assert_allclose(after, before, rtol=1e-5, atol=1e-5 * np.abs(before).max())


def test_a_weight_that_is_an_input_keeps_its_scale():
    before = module(nn.dense(rows, relay.var("weight", shape=(4, 4))) * random(4))

    assert ops(FoldScales()(before)) == [DENSE, "multiply"]


def test_a_folded_layer_holds_one_weight_and_one_bias():
    after = FoldScales()(module(around(conv)))

    assert [node.tensor.shape for node in constants(after)] == [(4, 4, 3, 3), (4, 1, 1)]


def random_network(seed, data):
    """Dense layers, scales, shifts, relus and branches, beside their value in float64."""
    rng = np.random.default_rng(seed)
    made = [(rows, data.astype("float64"))]
    for _ in range(10):
        expr, value = made[-1]
        step = rng.choice(["multiply", "multiply", "divide", "add", "subtract", *"ddrb"])
        shape = (4, 4) if step == "d" else [(), (4,), (4,), (4, 1)][rng.integers(4)]
        signs = rng.choice([1, 1, 1, -1], shape)
        operand = np.asarray(rng.uniform(0.5, 1.5, shape) * signs, "float32")
        if step == "d":
            made.append((nn.dense(expr, constant(operand)), value @ operand.T))
        elif step == "r":
            made.append((nn.relu(expr), np.maximum(value, 0)))
        elif step == "b":
            other_expr, other_value = made[rng.integers(len(made))]
            made.append((expr + other_expr, value + other_value))
        else:
            result = getattr(np, step)(value, operand)
            made.append((getattr(relay, step)(expr, constant(operand)), result))
    return made[-1]


def test_random_networks_keep_numpys_values():
    data = rng.uniform(-1, 1, (4, 4)).astype("float32")
    exprs, values = zip(*(random_network(seed, data) for seed in range(40)), strict=True)
    before = module(relay.Tuple(exprs))

    after = FoldScales()(before)

    assert len(ops(after)) < 0.8 * len(ops(before))
    for got, value in zip(evaluate(after, {"rows": data}), values, strict=True):
        np.testing.assert_allclose(got, value, atol=1e-5 * (1 + np.abs(value).max()))
