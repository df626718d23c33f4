import functools
import math

import numpy as np
import pytest
from tvm import relay

import tvm_ext
from tests.kernels.graphs import TARGETS, Checked, Maker, kinds, select
from tests.support import calls, module, run
from tvm_ext.ir.graph import constant
from tvm_ext.ir.kernel_call import OP, KernelCall


def random_step(make, values):
    """One more operator on a value that exists, as (expression, shape)."""
    x, shape = make.choose(*values[-3:])
    axis = int(make.rng.integers(len(shape)))
    kept = tuple(1 if i == axis else extent for i, extent in enumerate(shape))
    kind = make.choose(
        "unary", "binary", "binary", "transpose", "reshape", "slice", "reduce", "norm"
    )
    if kind == "unary":
        unary = make.choose(
            relay.tanh, relay.abs, relay.negative, relay.erf, relay.sigmoid, relay.nn.leaky_relu
        )
        return unary(x), shape
    if kind == "binary":
        other = make.choose(
            make.weight(*kept), make.input(*shape[axis:]), *(v for v, s in values if s == shape)
        )
        return make.choose(relay.add, relay.subtract, relay.multiply, relay.maximum)(
            x, other
        ), shape
    if kind == "transpose":
        order = [int(i) for i in make.rng.permutation(len(shape))]
        return relay.transpose(x, order), tuple(shape[i] for i in order)
    if kind == "reshape":
        new = tuple(int(extent) for extent in make.rng.permutation(shape))
        return relay.reshape(x, new), new
    if kind == "slice" and shape[axis] > 3:
        taken = range(1, shape[axis], make.choose(1, 2))
        sliced = relay.strided_slice(x, [1], [taken.stop], [taken.step], axes=[axis])
        return sliced, tuple(len(taken) if i == axis else e for i, e in enumerate(shape))
    if kind == "reduce":
        reduced = make.choose(relay.mean, relay.max, relay.min, relay.variance)(
            x, axis, keepdims=True
        )
        return make.choose((reduced, kept), (x - reduced, shape), (x * relay.tanh(reduced), shape))
    return relay.nn.softmax(x, axis), shape


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_of_light_operators(seed):
    make, outputs = Maker(seed), []
    for _ in range(6):
        shape = make.choose((2, 6, 35), (4, 16, 3, 8), (70, 33), (3, 1, 48))
        values = [(make.input(*shape), shape)]
        for _ in range(7):
            values.append(random_step(make, values))
        outputs.append(values[-1][0])
    assert kinds(Checked(outputs).on(TARGETS[seed % len(TARGETS)]))


@functools.cache
def reductions():
    make = Maker(0)
    x, integers = make.input(3, 20, 37), make.input(6, 21, dtype="int8")
    return Checked(
        [
            relay.nn.layer_norm(x, make.weight(37), make.weight(37)),
            relay.nn.layer_norm(x, make.weight(20), make.weight(20), axis=1, center=False),
            relay.sum(x),
            relay.sum(x, axis=(0, 2)),
            relay.sqrt(relay.mean(x * x, axis=1, exclude=True)),
            relay.variance(x, axis=-1, unbiased=True),
            relay.sum(relay.cast(integers, "int32"), axis=0),
            relay.max(
                relay.cast(make.input(6, 21, dtype="int8"), "int32") - relay.const(500), axis=1
            ),
        ]
    )


@pytest.mark.parametrize("target", TARGETS)
def test_each_reduction_is_one_kernel(target):
    assert kinds(reductions().on(target)) == ["reduce"] * 8


def test_integer_and_boolean_operators():
    make = Maker(1)
    a, b, x = make.input(50, dtype="int8"), make.input(50, dtype="uint8"), make.input(5000)
    wide = relay.cast(a, "int64") * constant(np.arange(50) * 2**24, "int64")
    Checked(
        [
            relay.cast(relay.right_shift(wide, constant(31, "int64")), "int32"),
            relay.abs(a * a) + relay.negative(a),
            relay.clip(relay.right_shift(b, constant(1, "uint8")), 3, 90),
            relay.where(constant(np.arange(50) % 3 == 0), a, relay.cast(b, "int8")),
            relay.where(relay.less(x, x * x), relay.round(x * relay.const(9.0)), relay.floor(x)),
            relay.cast(x * relay.const(100.0), "int8"),
            relay.greater(x, relay.const(0.5)),
        ]
    ).on()


def test_split_concatenate_and_shuffle_across_blocks_stay_packed():
    make = Maker(2)
    x = make.input(2, 8, 9, 9)
    both = relay.concatenate([make.conv(x, 8, 29), make.conv(x, 8, 29, 3, padding=1)], 1)
    mixed = relay.reshape(
        relay.transpose(relay.reshape(both, (2, 2, 29, 9, 9)), (0, 2, 1, 3, 4)), (2, 58, 9, 9)
    )
    halves = relay.split(mixed, 2, axis=1)
    selected = Checked([make.conv(halves[i], 29, 29, 3, groups=29) for i in (0, 1)]).on()
    assert kinds(selected).count("channel_shuffle") == 2
    assert not calls(selected, "concatenate", "transpose")


def test_only_an_operand_that_is_read_in_step_may_be_overwritten():
    x, y = relay.var("x", shape=(32, 32)), relay.var("y", shape=(32, 32))
    (node,) = calls(select(module(x * y + relay.transpose(y))), OP)
    assert [node.inputs[i].expr.name_hint for i in KernelCall.of(node).overwritable] == ["x"]


FUNCTIONS = {
    relay.exp: np.exp,
    relay.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    relay.tanh: np.tanh,
    relay.erf: np.vectorize(math.erf),
}


@pytest.mark.parametrize("target", TARGETS)
def test_vector_maths_is_within_its_bound(target):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 4000), np.linspace(0, 6, 60000), np.linspace(6, 110, 9000)]
    )
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype("float32")
    var = relay.var("x", shape=x.shape)
    library = tvm_ext.build(module(relay.Tuple([f(var) for f in FUNCTIONS])), target)
    for actual, exact in zip(run(library, {"x": x}), FUNCTIONS.values(), strict=True):
        with np.errstate(over="ignore"):
            expected = exact(x.astype("float64")).astype("float32")
        np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=1e-38)


def random_integer_chain(make, x, values):
    """Casts, clamps and arithmetic that often wrap, with NumPy's values beside them."""
    for _ in range(10):
        dtype = str(values.dtype)
        limits = np.iinfo(dtype if dtype != "int64" else "int32")
        shape = make.choose((), values.shape)
        other = make.rng.integers(max(limits.min, -(9 ** make.choose(2, 10))), 127, shape, dtype)
        kind = make.choose("cast", "cast", "clip", "add", "subtract", "multiply", "right_shift")
        if kind == "cast":
            dtype = make.choose("int8", "uint8", "int16", "int32", "int64", "int64")
            x, values = relay.cast(x, dtype), values.astype(dtype)
        elif kind == "clip":
            low, high = max(make.choose(-200, -128, 3), limits.min), make.choose(100, 127)
            x, values = relay.clip(x, low, high), values.clip(low, high)
        else:
            other = abs(other % (8 * values.itemsize)) if kind == "right_shift" else other
            result = getattr(np, kind)(values, other)
            exact = getattr(np, kind)(values.astype(object), other.astype(object))
            if values.itemsize < 4 or np.array_equal(result, exact):  # else TVM leaves it undefined
                x, values = getattr(relay, kind)(x, constant(other)), result
    dtype = make.choose("int32", "int32", "float32", "int8")
    return relay.cast(x, dtype), values.astype(dtype)


@pytest.mark.parametrize("target", TARGETS)
def test_integer_chains_wrap_as_numpys_do(target):
    make = Maker(3)
    x = make.input(46, dtype="int32")
    values = (make.rng.integers(-(2**31), 2**31, 46) >> np.arange(46) % 31).astype("int32")
    wide = relay.cast(x, "int64"), values.astype("int64")
    chains = [random_integer_chain(make, *make.choose((x, values), wide)) for _ in range(120)]
    for shift in (0, 31, 40):
        product = wide[0] * constant(values[::-1], "int64") + constant(-(2**40), "int64")
        exact = (wide[1] * values[::-1] - 2**40) >> shift
        shifted = relay.right_shift(product, constant(shift, "int64"))
        chains.append((relay.cast(shifted, "int32"), exact.astype("int32")))

    # Apart, since operators that two outputs share would be stored between kernels.
    inputs = [make.input(46, dtype="int32") for _ in chains]
    outputs = [relay.bind(y, {x: own}) for (y, _), own in zip(chains, inputs, strict=True)]
    library = tvm_ext.build(module(relay.Tuple(outputs)), target)

    actual = run(library, {own.name_hint: values for own in inputs})
    for got, (_, expected) in zip(actual, chains, strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("target", TARGETS)
def test_long_transposes_go_in_strips(target):
    make = Maker()
    outputs = [
        relay.transpose(make.input(2, 403, 19), (0, 2, 1)) + make.input(19, 403),
        relay.transpose(make.input(3, 512, 2, 5, dtype="int8"), (3, 0, 2, 1)),
        relay.tanh(make.conv(make.input(1, 3, 23, 21), 3, 32)),
    ]
    assert not calls(Checked(outputs).on(target), "transpose", "layout_transform")


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_pixel_shuffles_are_strides(layout):
    make = Maker()

    def image(channels, rows, columns):
        sizes = {"N": 2, "C": channels, "H": rows, "W": columns}
        return relay.nn.relu(make.input(*map(sizes.get, layout)))

    outputs = [relay.nn.depth_to_space(image(45, 4, 7), 3, layout, m) for m in ("DCR", "CRD")]
    selected = Checked([*outputs, relay.nn.space_to_depth(image(5, 6, 14), 2, layout)]).on()
    assert kinds(selected) == ["elementwise"] * 3
    assert not calls(selected, "nn.depth_to_space", "nn.space_to_depth")


def test_pixel_shuffles_between_convolutions():
    make = Maker()
    x = make.conv(relay.nn.space_to_depth(make.input(1, 3, 12, 8), 2), 12, 64, 3, padding=1)
    x = make.conv(relay.nn.depth_to_space(x, 2, mode="CRD"), 16, 12, 3, padding=1)
    Checked([relay.nn.depth_to_space(x, 2)]).on()


def test_a_pixel_shuffle_that_drops_elements_stays_tvms():
    selected = Checked([relay.nn.depth_to_space(Maker().input(1, 9, 3, 3), 2)]).on()
    assert calls(selected, "nn.depth_to_space")
