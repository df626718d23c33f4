"""NumPy's results against those of the code that TVM generates."""

import functools

import numpy as np
import pytest
from tvm import relay

from tests.simplify.support import assert_same_bits, interpret
from tests.support import calls, module
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.graph import TensorType, constant
from tvm_ext.ir.operators import DIVISIONS, TABLE, evaluate_call

INPUTS = {
    "x": np.arange(192, dtype="float32").reshape(2, 8, 2, 6) - 50,
    "f": np.float32([-2.5, -1.5, -0.5, -0.0, 0.0, 0.49999997, 0.5, 2.5, 7.25, np.nan, np.inf, 1]),
    "g": np.float32([0.75, -1.5, 2.0, 0.0, -0.0, 3.0, -0.25, np.nan, -2.0, 1.0, 2.0, np.inf]),
    "u": np.float32([0.1, 0.35, 0.6, 0.99]),
    "i": np.int8([-128, -7, -7, -1, 0, 7, 7, 127]),
    "j": np.int8([3, 2, -2, 5, -4, 2, -2, 127]),
    "n": np.int8([0, 1, 2, 3, 4, 5, 6, 7]),
    "k": np.uint8([0, 1, 7, 128, 200, 255, 255, 3]),
    "l": np.int64([-(2**62) - 1, -7, 2**53 + 1, 2**63 - 1]),
    "m": np.int64([3, 2, -1, 10]),
}
x, f, g, u, i, j, n, k, big, m = (
    relay.var(name, shape=value.shape, dtype=value.dtype.name) for name, value in INPUTS.items()
)
nn, cast = relay.nn, relay.cast
indices = constant([[1, -1], [9, -20]], "int32")
ARITHMETIC = ("add", "subtract", "multiply", "maximum", "minimum", *DIVISIONS)
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
UNARY = ("negative", "abs", "sign", "floor", "ceil", "trunc", "round", "nn.relu")


def apply(op, *arguments):
    return relay.Call(relay.op.get(op), arguments)


def each(names, *arguments):
    return [apply(op, *arguments) for op in names]


def stacked(names, *arguments):
    """The results of several operators from one kernel, which compiles faster."""
    return relay.stack(each(names, *arguments), 0)


EXACT = {
    "float arithmetic": each(ARITHMETIC, f, g),
    "float comparisons": each(COMPARISONS, f, g),
    "float unary": each((*UNARY, "sqrt", "rsqrt", "isnan", "isinf", "isfinite"), f),
    "int8": [*each(ARITHMETIC, i, j), *each(UNARY, i), *each(("left_shift", "right_shift"), i, n)],
    "uint8": [
        *each(ARITHMETIC, k, cast(j, "uint8")),
        *each(("left_shift", "right_shift"), k, cast(n, "uint8")),
    ],
    "int64": each(ARITHMETIC, big, m),
    "bits": [*each(("bitwise_and", "bitwise_or", "bitwise_xor"), i, j), relay.bitwise_not(i)],
    "logic": [
        *each(("logical_and", "logical_or", "logical_xor"), i > j, n > j),
        relay.logical_not(i > j),
        relay.where(i > j, i, n),
        relay.all(i > j),
        relay.any(i > j),
    ],
    "casts": [
        *(cast(i, dtype) for dtype in ("uint8", "uint32", "bool", "float32")),
        *(cast(big, dtype) for dtype in ("int8", "float32")),
        cast(f, "bool"),
        cast(x / constant(7, "float32"), "int8"),
        relay.cast_like(k, i),
        relay.reinterpret(f, "int32"),
    ],
    "clips": [
        nn.leaky_relu(f, 0.1),
        relay.clip(f, -1, 2),
        relay.clip(i, -3.5, 6.5),
        relay.clip(i, 5, -5),
    ],
    "reductions": [
        relay.sum(i * i),
        relay.prod(j),
        relay.sum(x, (1, -1), keepdims=True),
        relay.max(x, 1, exclude=True),
        relay.min(x, -2),
        relay.mean(x, 1),
    ],
    "fills": [
        relay.zeros((2, 3), "int8"),
        relay.ones((2,), "bool"),
        relay.full(constant(2.75, "float32"), (3,), "int32"),
        relay.full_like(f, constant(2, "float32")),
        relay.zeros_like(i),
        relay.ones_like(f),
        relay.arange(*(constant(v, "int32") for v in (7, -4, -3)), dtype="int32"),
        nn.bias_add(x, cast(n, "float32"), -3),
    ],
    "reshapes": [
        relay.reshape(x, (0, -3, -1)),
        relay.reverse_reshape(x, (-1, 0)),
        relay.reshape_like(x, relay.transpose(x)),
        relay.squeeze(relay.expand_dims(nn.batch_flatten(relay.copy(x)), 1)),
    ],
    "repacks": [
        relay.layout_transform(x, "NCHW", "NHCW3c"),
        relay.layout_transform(x, "OIHW", "OIHW4i2o"),
        relay.layout_transform(x, "NCH6c", "NCH4c"),
        relay.transpose(x, (1, -1, 0, 2)),
        nn.depth_to_space(x, 2),
        nn.depth_to_space(relay.transpose(x, (0, 2, 3, 1)), 2, "NHWC", "CRD"),
        nn.space_to_depth(x, 2),
        nn.space_to_depth(x, 2, "NHWC"),
    ],
    "slices": [
        relay.strided_slice(x, [1, -1], [2, -100], [1, -2]),
        relay.strided_slice(x, [1, 2], [-1, 3], [1, 1], axes=[3, 1], slice_mode="size"),
        relay.slice_like(x, relay.transpose(x), [1]),
        *relay.split(x, [1, 3], -1),
        *relay.split(x, 2, 1),
        relay.reverse(x, -1),
    ],
    "pads": [
        nn.pad(x, [(0, 0), (1, 2), (-1, 1), (0, -2)], 3.0),
        nn.pad(i, [(2, 3)], pad_mode="edge"),
        nn.pad(i, [(2, 3)], pad_mode="reflect"),
        nn.mirror_pad(x, [(0, 0), (0, 0), (1, 2), (3, 0)], "SYMMETRIC"),
        nn.mirror_pad(x, [(0, 0), (0, 0), (1, 1), (3, 0)], "REFLECT"),
    ],
    "gathers": [
        relay.take(x, indices, 1),
        relay.take(x, indices, mode="wrap"),
        relay.take(x, constant(1, "int64"), -1, mode="fast"),
        relay.gather(relay.reshape(i, (2, 4)), 1, constant([[3, 0], [1, 1]], "int32")),
        relay.gather_nd(x, constant([[1, 0], [7, 2]], "int32")),
        relay.adv_index([x, constant([1, 0], "int64"), constant([[7], [2]], "int64")]),
    ],
    "repeats": [
        relay.tile(i, (2, 3)),
        relay.repeat(x, 2, -3),
        relay.broadcast_to(i, (2, 8)),
        relay.broadcast_to_like(i, relay.stack([i, j], 0)),
        relay.concatenate([x, x], -1),
    ],
}
CIRCULAR = ("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "atanh")
CLOSE = {
    "transcendental": [
        stacked((*CIRCULAR, "exp", "log", "log2", "log10", "erf", "sigmoid"), u),
        relay.acosh(relay.exp(u)),
        relay.power(u, -u),
    ]
}
ALL = {**EXACT, **CLOSE}


@functools.cache
def results():
    mod = module(relay.Tuple([expr for group in ALL.values() for expr in group]))
    pairs = iter(zip(interpret(mod, INPUTS), evaluate(mod, INPUTS), strict=True))
    return {name: [next(pairs) for _ in group] for name, group in ALL.items()}


@pytest.mark.parametrize("name", EXACT)
def test_numpy_gives_tvms_bits(name):
    for ours, tvms in results()[name]:
        assert_same_bits(ours, tvms)


def test_transcendental_functions_are_within_rounding():
    for ours, tvms in results()["transcendental"]:
        np.testing.assert_allclose(ours, tvms, rtol=1e-6)


def test_every_evaluator_is_compared():
    mod = module(relay.Tuple([expr for group in ALL.values() for expr in group]))

    assert {node.op for node in calls(mod)} == {op for op, row in TABLE.items() if row.numpy}


@pytest.mark.parametrize(
    ("op", "arguments", "dtype"),
    [
        ("divide", [np.int32([1]), np.int32([0])], "int32"),
        ("floor_mod", [np.int32([-(2**31)]), np.int32([-1])], "int32"),
        ("left_shift", [np.int32([1]), np.int32([32])], "int32"),
        ("cast", [np.float32([300])], "int8"),
        ("cast", [np.float32([np.nan])], "int32"),
        ("cast", [np.float32([1])], "bfloat16"),
        ("nn.softmax", [np.float32([1])], "float32"),
    ],
)
def test_undefined_and_unknown_calls_are_declined(op, arguments, dtype):
    assert evaluate_call(op, {}, arguments, TensorType((1,), dtype)) is None
