import numpy as np
import pytest
from tvm import relay

from tests.simplify.support import constants, ops
from tests.support import module
from tvm_ext import assert_equivalent
from tvm_ext.ir.graph import constant
from tvm_ext.simplify import FoldConstants, folding

nn = relay.nn
x = relay.var("x", shape=(2, 3))
rng = np.random.default_rng(0)


def random(*shape):
    return constant(rng.uniform(-1, 1, shape), "float32")


def test_ordinary_operators_fold_without_compiling(monkeypatch):
    monkeypatch.delattr(folding, "_by_tvm")
    numbers = relay.split(constant([-7, 7, 2, -2], "int32"), 2)

    after = FoldConstants()(module(numbers[0] / numbers[1]))

    assert after["main"].body.data.numpy().tolist() == [-3, -3]


def test_other_operators_fold_by_tvm():
    before = module(x * relay.topk(nn.softmax(random(2, 5)), 3)[0])

    after = FoldConstants()(before)

    assert ops(after) == ["multiply"]
    assert_equivalent(before, after)


def test_a_dtype_that_numpy_lacks_is_not_taken_for_its_bits():
    narrow = relay.cast(constant([1 + 2**-10, -3], "float32"), "bfloat16")

    after = FoldConstants()(module(relay.cast(narrow, "float32")))

    assert after["main"].body.data.numpy().tolist() == [1, -3]


def test_shapes_of_static_tensors_fold():
    size = relay.cast(relay.ndarray_size(x), "int64")

    after = FoldConstants()(module(relay.shape_of(relay.exp(x), "int64") * size))

    assert after["main"].body.data.numpy().tolist() == [12, 18]


def test_constant_lets_and_conditions_fold():
    flag = relay.var("flag", shape=(), dtype="bool")
    choice = relay.If(relay.logical_not(flag), relay.exp(x), relay.tanh(x))

    after = FoldConstants()(module(relay.Let(flag, random() > constant(9, "float32"), choice)))

    assert isinstance(after["main"].body, relay.Call)
    assert ops(after) == ["exp"]


@pytest.mark.parametrize(
    "expr",
    [
        relay.broadcast_to(random(64), (64, 64)),
        relay.tile(random(4, 4), (20, 20)),
        relay.full(random(), (64, 64), "float32"),
        relay.zeros((64, 64), "float32"),
        relay.arange(constant(1e9, "float32")),
        random(64, 1) * random(64),
        nn.pad(random(2, 2), [(0, 99), (0, 99)]),
        relay.concatenate([random(512)] * 8, 0),
        relay.one_hot(constant([1, 2], "int32"), random(), random(), 4096, -1, "float32"),
        nn.upsampling(random(1, 1, 8, 8), 8, 8),
    ],
    ids=lambda expr: expr.op.name,
)
def test_a_small_constant_is_not_blown_up(expr):
    assert ops(FoldConstants()(module(expr))) == [expr.op.name]


def test_small_steps_do_not_add_up_to_a_blow_up():
    expr = random(4)
    for _ in range(20):
        expr = relay.tile(expr, (2,))

    assert [node.tensor.elements for node in constants(FoldConstants()(module(expr)))] == [1024]


def test_widening_and_packing_are_no_blow_up():
    widened = relay.cast(constant(np.ones((1, 3, 30, 30), "int8")), "float32")
    padded = nn.pad(widened, [(0, 15), (0, 0), (0, 0), (0, 0)])

    assert ops(FoldConstants()(module(relay.layout_transform(padded, "OIHW", "OIHW16i16o")))) == []


def test_a_block_diagonal_weight_folds():
    mask = constant(np.eye(16, dtype="float32").reshape(16, 1, 16, 1, 1, 1))
    weight = relay.reshape(random(16, 2, 1, 2, 3, 3) * mask, (32, 32, 3, 3))
    before = module(nn.conv2d(relay.var("image", shape=(1, 32, 3, 3)), weight))

    assert ops(FoldConstants()(before)) == ["nn.conv2d"]


@pytest.mark.parametrize(
    "expr",
    [
        constant([1], "int32") / constant([0], "int32"),
        relay.take(random(4), constant([2**30], "int32"), 0, mode="fast"),
        relay.gather(random(4), 0, constant([2**30], "int32")),
        relay.annotation.compiler_begin(random(4), "npu"),
        relay.qnn.dequantize(constant([1], "int8"), random(), constant(0, "int32")),
    ],
    ids=lambda expr: expr.op.name,
)
def test_traps_markers_and_qnn_stay(expr):
    assert ops(FoldConstants()(module(expr))) == [expr.op.name]
