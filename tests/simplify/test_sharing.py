import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.simplify.support import constants, ops
from tests.support import module
from tvm_ext.ir.graph import constant
from tvm_ext.simplify import DeduplicateConstants, Simplify

x = relay.var("x", shape=(4, 6))
NAN, OTHER_NAN = np.uint32([0x7FC00000, 0x7FC00001]).view("float32")
LARGE = np.arange(100_000, dtype="float32")


def changed(array, index):
    array = array.copy()
    array[index] += 1
    return array


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        (LARGE, LARGE.copy(), 1),
        (LARGE, changed(LARGE, 54_321), 2),
        (np.int64([1, 197, 192]), np.int64([1, 197, 192]), 1),
        (np.float32(0.0), np.float32(-0.0), 2),
        (NAN, NAN, 1),
        (NAN, OTHER_NAN, 2),
        (np.float32(0), np.int32(0), 2),
        (np.float32(1), np.float32([1]), 2),
        (np.zeros((0, 3)), np.zeros((0, 3)), 1),
        (np.zeros((0, 3)), np.zeros((3, 0)), 2),
        (np.array([True, False]), np.array([True, False]), 1),
    ],
)
def test_constants_merge_on_dtype_shape_and_bytes(first, second, count):
    after = DeduplicateConstants()(module(relay.Tuple([constant(first), constant(second)])))

    assert len(constants(after)) == count
    fields = [field.data.numpy().tobytes() for field in after["main"].body.fields]
    assert fields == [first.tobytes(), second.tobytes()]


def test_bfloat16_constants_merge_by_their_bits():
    def bfloat16(bits):
        return relay.Constant(tvm.nd.empty((1,), "bfloat16").copyfrom(np.uint16([bits])))

    before = module(relay.Tuple([bfloat16(1), bfloat16(2), bfloat16(1)]))

    assert len(constants(DeduplicateConstants()(before))) == 2


def test_functions_share_one_array():
    def function():
        data = relay.var("data", shape=LARGE.shape)
        return relay.Function([data], data + constant(LARGE))

    after = DeduplicateConstants()(tvm.IRModule({"main": function(), "other": function()}))

    arrays = [constants(after, name)[0].expr.data for name in ("main", "other")]
    assert arrays[0].handle.contents.data == arrays[1].handle.contents.data


def test_a_tied_weight_is_stored_once_after_packing():
    def layer(data):
        weight = constant(np.arange(36, dtype="float32").reshape(6, 6))
        return relay.nn.contrib_dense_pack(
            data, relay.layout_transform(weight, "NC", "NC2n"), "NC2n"
        )

    assert len(constants(Simplify()(module(layer(layer(x)))))) == 1


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        (relay.nn.leaky_relu(x, 0.1), relay.nn.leaky_relu(x, 0.1), 1),
        (relay.nn.leaky_relu(x, 1e-12), relay.nn.leaky_relu(x, 1e-10), 2),
        (relay.clip(x, 0.0, 1), relay.clip(x, -0.0, 1), 2),
        (relay.reshape(x, (-1, 3)), relay.reshape(x, (8, 3)), 1),
        (relay.reshape(x, (-1, 3)), relay.reshape(x, (3, -1)), 2),
        (relay.cast(x, "int8"), relay.cast(x, "uint8"), 2),
        (relay.exp(relay.split(x, 2)[0]), relay.exp(relay.split(x, 2)[0]), 2),
        (relay.exp(relay.split(x, 2)[0]), relay.exp(relay.split(x, 2)[1]), 3),
        (relay.nn.dropout(x), relay.nn.dropout(x), 2),
        (relay.annotation.compiler_begin(x, "a"), relay.annotation.compiler_begin(x, "a"), 2),
    ],
)
def test_calls_merge_only_if_pure_and_exactly_equal(first, second, count):
    assert len(ops(Simplify()(module(relay.Tuple([first, second]))))) == count


def test_a_guarded_division_is_not_merged_out_of_its_branch():
    a, b = (relay.var(name, shape=(), dtype="int32") for name in "ab")
    zero = constant(0, "int32")

    def guarded(condition):
        return relay.If(condition, a / b + a / b, zero)

    after = Simplify()(module(guarded(b > zero) + guarded(b < zero)))

    assert ops(after).count("divide") == 2


def test_the_library_holds_each_tied_weight_once():
    rng = np.random.default_rng(0)
    kernel, matrix = rng.random((16, 16, 3, 3), "float32"), rng.random((64, 64), "float32")
    body = relay.var("image", shape=(1, 16, 2, 2))
    for _ in range(2):
        scale = constant(rng.random((16, 1, 1), "float32"))
        body = relay.tanh(relay.nn.conv2d(body, constant(kernel), padding=1) * scale)
    for _ in range(2):
        body = relay.tanh(relay.nn.dense(relay.nn.batch_flatten(body), constant(matrix)))

    library = tvm_ext.build(module(body))

    sizes = sorted(array.numpy().size for array in library.get_params().values())
    assert [size for size in sizes if size > 16] == [kernel.size, matrix.size]
