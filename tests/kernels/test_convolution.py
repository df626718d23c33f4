import functools

import numpy as np
import pytest
from tvm import relay

import tvm_ext
from tests.kernels.graphs import HOST, TARGETS, Checked, Maker, kinds, select
from tests.support import calls, module, run
from tvm_ext.ir.graph import Graph, Kind, constant
from tvm_ext.kernels.kernel import schedules_of
from tvm_ext.kernels.loops import toom_cook


def random_window(make, most=3):
    size = (make.choose(*range(1, most + 1)), make.choose(1, 3, most))
    return size, {
        "strides": (make.choose(1, 2), make.choose(1, 1, 2, 3)),
        "padding": [int(make.rng.integers(0, size[i % 2] + 1)) for i in range(4)],
        "dilation": (make.choose(1, 1, 2), make.choose(1, 1, 2)),
    }


@functools.cache
def random_convolutions():
    make, outputs = Maker(1), []
    for _ in range(12):
        inputs, result, groups = make.choose(
            (3, 24, 1), (16, 16, 1), (21, 50, 1), (32, 64, 2), (24, 24, 24), (40, 80, 1)
        )
        size, attrs = random_window(make, 5)
        x = make.input(make.choose(1, 2), inputs, make.choose(9, 12), make.choose(9, 17, 35))
        y = make.conv(x, inputs, result, size, groups=groups, **attrs)
        outputs.append(make.choose(relay.nn.relu, relay.tanh, lambda y: y * relay.sigmoid(y))(y))
    return Checked(outputs)


@pytest.mark.parametrize("target", TARGETS)
def test_random_convolutions(target):
    selected = random_convolutions().on(target)
    assert not [node.op for node in calls(selected) if "conv" in node.op]


@functools.cache
def blocks():
    make, outputs = Maker(2), []
    for size, stride, side in ((3, 1, 30), (5, 2, 41), (3, 2, 8)):
        x = make.input(make.choose(1, 2), 16, side, side + 1)
        y = relay.clip(make.conv(x, 16, 80), 0, 6)
        y = relay.nn.relu(make.conv(y, 80, 80, size, groups=80, strides=stride, padding=size // 2))
        y = make.conv(y, 80, 16)
        outputs.append(y + x if stride == 1 else y)
    stem = relay.nn.relu(make.conv(make.input(1, 3, 40, 37), 3, 40, 7, strides=2, padding=3))
    outputs.append(relay.nn.max_pool2d(stem, (3, 3), (2, 2), padding=(1, 1)))
    # A window that steps over rows, after an input that has to be staged.
    gated = relay.nn.relu(make.conv(make.input(1, 8, 20, 20), 8, 16, 3))
    wide = make.conv(gated * make.input(1, 16, 1, 1) + gated, 16, 48)
    outputs.append(make.conv(wide, 48, 48, 2, groups=48, strides=3, dilation=(1, 2)))
    return Checked(outputs)


@pytest.mark.parametrize("target", TARGETS)
def test_depthwise_and_pools_fuse_with_their_neighbours(target):
    found = kinds(blocks().on(target))
    assert found.count("conv2d_depthwise_pointwise") == 2
    assert "conv2d_max_pool" in found


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("graph", [random_convolutions, blocks])
def test_any_legal_schedule_gives_the_same_values(graph, seed):
    make = Maker(seed)
    graph().on(choose=lambda kernel: make.choose(*schedules_of(kernel)))


@functools.cache
def three_by_threes():
    make, outputs = Maker(3), []
    for inputs, result, rows, columns, padding in (
        (32, 48, 13, 10, 1),
        (20, 16, 9, 23, (0, 2, 1, 0)),
    ):
        x = make.conv(make.input(2, 8, rows, columns), 8, inputs)
        outputs.append(relay.nn.relu(make.conv(x, inputs, result, 3, padding=padding)))
    x = make.conv(make.input(1, 8, 14, 14), 8, 32)
    return Checked([*outputs, relay.sigmoid(make.conv(x, 32, 32, 3, padding=1) + x)])


@pytest.mark.parametrize("tile", [2, 3, 4])
def test_winograd(tile):
    make, chosen = Maker(tile), []

    def choose(kernel):
        options = [s for s in schedules_of(kernel) if s.winograd == tile]
        chosen.extend(options[:1])
        return make.choose(*options) if options else None

    three_by_threes().on(TARGETS[tile % len(TARGETS)], choose)
    assert len(chosen) == 3


@pytest.mark.parametrize("late", [1, 2])
@pytest.mark.parametrize("tile", [2, 3, 4])
def test_winograd_with_weights_that_are_transformed_in_each_run(tile, late):
    make, chosen = Maker(tile), []

    def choose(kernel):
        options = [s for s in schedules_of(kernel) if (s.winograd, s.late) == (tile, late)]
        chosen.extend(options[:1])
        return options[0] if options else None

    if late == 2 and tile < 4 and HOST.registers < 32:
        pytest.skip("the sums of four tiles need 32 registers")
    size = 2 * tile if HOST.registers == 32 else 4
    x = make.conv(make.input(2, 8, size, max(size - 1, 4)), 8, 36)
    Checked([relay.nn.relu(make.conv(x, 36, 40, 3, padding=1))]).on(None, choose)
    assert chosen


@pytest.mark.parametrize("tile", [2, 3, 4])
def test_winograd_matrices_correlate(tile):
    data, weight, output = toom_cook.matrices(tile)
    rng = np.random.default_rng(0)
    d, g = rng.normal(size=tile + 2), rng.normal(size=3)
    np.testing.assert_allclose(output @ ((weight @ g) * (data @ d)), np.correlate(d, g))


def test_random_pools():
    make, outputs = Maker(4), []
    x, layout = make.input(2, 3, 11, 21, HOST.lanes), f"NCHW{HOST.lanes}c"
    for _ in range(12):
        size = (make.choose(2, 3), make.choose(2, 3, 5))
        attrs = {
            "pool_size": size,
            "layout": layout,
            "strides": (make.choose(1, 2), make.choose(1, 2)),
            "padding": [make.choose(0, 1) for _ in range(4)],
            "ceil_mode": make.choose(False, True),
        }
        averages = [functools.partial(relay.nn.avg_pool2d, count_include_pad=c) for c in (0, 1)]
        outputs.append(make.choose(relay.nn.max_pool2d, *averages)(x, **attrs))
    outputs += [relay.nn.global_avg_pool2d(x, layout), relay.nn.global_max_pool2d(x, layout)]
    selected = Checked(outputs).on()
    assert not [node.op for node in calls(selected) if "pool" in node.op]


def integer_conv(make, x, zero, shape, *, reach=128, **attrs):
    weight = make.rng.integers(-reach, reach, shape)
    weight.flat[:4] = -reach  # with extreme inputs, a pair of these overflows 16 bits
    wide = relay.cast(x, "int16") - constant(zero, "int16")
    return relay.nn.conv2d(
        wide,
        constant(weight, "int16"),
        channels=shape[0],
        kernel_size=shape[2:],
        out_dtype="int32",
        **attrs,
    )


def narrowed(y):
    return relay.cast(relay.clip(relay.right_shift(y, relay.const(8)), -128, 127), "int8")


@functools.cache
def integer_convolutions():
    make = Maker(5)
    image, unsigned = make.input(1, 3, 21, 20, dtype="int8"), make.input(2, 18, 6, 7, dtype="uint8")
    y = narrowed(integer_conv(make, image, -128, (24, 3, 3, 3), padding=1))
    z = narrowed(integer_conv(make, y, 127, (160, 24, 1, 1)))
    z = narrowed(integer_conv(make, z, -3, (160, 1, 3, 3), groups=160, padding=1))
    rows = relay.cast(make.input(5, 37, dtype="int8"), "int16")
    return Checked(
        [
            integer_conv(make, z, 5, (10, 160, 1, 1)),
            integer_conv(make, y, 7, (40, 24, 3, 2), strides=2, padding=(1, 0, 2, 1), dilation=2),
            integer_conv(make, unsigned, 200, (16, 18, 3, 3), padding=1),
            integer_conv(make, unsigned, 9, (20, 18, 1, 1), reach=255),
            relay.nn.dense(
                rows, constant(make.rng.integers(-128, 128, (21, 37)), "int16"), out_dtype="int32"
            ),
        ]
    )


@pytest.mark.parametrize("target", TARGETS)
def test_integer_convolutions_are_exact(target):
    selected = integer_convolutions().on(target)
    assert not [node.op for node in calls(selected) if "conv" in node.op or "dense" in node.op]


def test_a_tied_weight_is_packed_alike_for_all_its_layers():
    make = Maker(6)
    weight = make.weight(96, 32, 3, 3)
    inputs = [make.conv(make.input(1, 8, side, side), 8, 32) for side in (3, 28)]
    selected = select(module(relay.Tuple([relay.nn.conv2d(x, weight, padding=1) for x in inputs])))
    constants = [n.value for n in Graph(selected["main"].body).nodes if n.kind is Kind.CONSTANT]
    assert len({value.tobytes() for value in constants if value.size >= 96 * 32 * 9}) == 1


def test_tiles_fit_the_registers():
    seen = []

    def note(kernel):
        seen.extend(schedules_of(kernel))

    select(random_convolutions().mod, choose=note)
    assert max(s.pixels * s.vectors + s.vectors for s in seen) in range(
        HOST.registers - 4, HOST.registers
    )


@pytest.mark.parametrize("seed", range(2))
def test_weights_that_are_computed(seed):
    make, outputs = Maker(seed), []
    for inputs, result, groups in ((3, 20, 1), (40, 24, 1), (32, 32, 2), (24, 24, 24)):
        x, size = make.conv(make.input(2, 4, 9, 8), 4, inputs), make.choose(1, 3, 4)
        weight = relay.tanh(make.input(result, inputs // groups, size, size))
        attrs = {"strides": make.choose(1, 2), "padding": make.choose(0, 1), "groups": groups}
        y = relay.nn.conv2d(x, weight, channels=result, kernel_size=size, **attrs)
        outputs.append(relay.nn.relu(y))
    selected = Checked(outputs).on(TARGETS[seed])
    assert not calls(selected, "nn.contrib_conv2d_NCHWc", "nn.contrib_depthwise_conv2d_NCHWc")


@pytest.mark.parametrize("seed", range(2))
def test_volumes_run_plane_by_plane(seed):
    make = Maker(seed)
    x, inputs = make.input(2, 2, 9, 7, 8), 2
    for result in (20, 32, 1):
        size = (make.choose(1, 2, 3), 3, make.choose(1, 3))
        attrs = {
            "strides": (make.choose(1, 2), 1, 1),
            "padding": (make.choose(0, 1), 1, 1, 2, 1, 1),
        }
        y = relay.nn.conv3d(
            x, make.weight(result, inputs, *size), kernel_size=size, channels=result, **attrs
        )
        x, inputs = relay.nn.relu(relay.nn.bias_add(y, make.weight(result))), result
    channels_last = relay.nn.conv3d(
        make.input(1, 5, 4, 4, 6),
        make.weight(3, 1, 2, 6, 5),
        data_layout="NDHWC",
        kernel_layout="DHWIO",
    )
    selected = Checked([x, channels_last]).on(TARGETS[seed])
    assert not calls(selected, "nn.conv3d", "nn.contrib_conv2d_NCHWc")


def test_a_window_of_padding_alone_is_the_lowest_finite_number():
    x = np.full((1, HOST.lanes, 2, 2), -np.inf, "float32")
    packed = relay.layout_transform(relay.var("x", shape=x.shape), "NCHW", f"NCHW{HOST.lanes}c")
    pool = relay.nn.max_pool2d(packed, 2, 2, padding=(2, 0, 0, 0), layout=f"NCHW{HOST.lanes}c")
    (result,) = run(tvm_ext.build(module(pool)), {"x": x})
    assert result[0, 0, :, 0, 0].tolist() == [np.finfo("float32").min, -np.inf]


def test_a_tall_image_is_shared_out_in_halves():
    make, channels = Maker(), 2 * HOST.lanes
    wide = relay.nn.relu(make.conv(make.input(2, 4, 96, 7), 4, channels))
    y = make.conv(wide, channels, channels, 5, groups=channels, strides=(2, 1), padding=2)
    pooled = relay.nn.max_pool2d(y, 3, padding=1)

    def one_vector_a_slab(kernel):
        return next((schedule for schedule in schedules_of(kernel) if schedule.vectors == 1), None)

    assert "conv2d_depthwise" in kinds(Checked([y, pooled]).on(choose=one_vector_a_slab))
