import functools
from dataclasses import replace

import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.kernels.graphs import HOST, TARGETS, Checked, Maker, kinds, select
from tests.kernels.test_convolution import integer_conv, narrowed
from tests.support import calls, module
from tvm_ext.ir.kernel_call import OP, KernelCall
from tvm_ext.kernels import SelectKernels, chaining
from tvm_ext.kernels.kernel import schedules_of


@pytest.fixture
def eager(monkeypatch):
    """Chains wherever they are possible, so that small graphs have them."""
    monkeypatch.setattr(chaining, "_BARRIER_CYCLES", 10**9)
    monkeypatch.setattr(chaining, "_WORTH_SAVING", 10**9)
    monkeypatch.setattr(chaining, "_FEWEST_ROWS", 2)


def random_layer(make, x, channels):
    size, stride = make.choose(2, 3, 5), make.choose(1, 1, 2)
    padding = [make.choose(0, size // 2, size - 1) for _ in range(4)]
    attrs = {"strides": (stride, 1), "padding": padding}
    kind = make.choose("dense", "depthwise", "block", "residual", "branches", "moved")
    if kind == "dense":
        return relay.nn.relu(make.conv(x, channels, channels, (size, 2), **attrs))
    if kind == "depthwise":
        return make.conv(x, channels, channels, size, groups=channels, dilation=(2, 1), **attrs)
    if kind == "block":
        wide = relay.nn.relu(make.conv(x, channels, 40))
        return make.conv(make.conv(wide, 40, 40, size, groups=40, **attrs), 40, channels, (1, 2))
    if kind == "residual":
        return relay.tanh(make.conv(x, channels, channels, 3, groups=channels, padding=1)) + x
    if kind == "moved":
        kept, rest = relay.split(x, [5], axis=1)
        return relay.concatenate(
            [
                make.conv(
                    rest, channels - 5, channels - 5, 3, padding=(1, 0, 1, 2), groups=channels - 5
                ),
                kept,
            ],
            1,
        )
    pooled = relay.nn.max_pool2d(x, 3, 2, padding=1)
    return make.conv(x, channels, channels, 5, groups=channels, strides=2, padding=2) + pooled


def random_network(seed):
    make = Maker(seed)
    x = make.conv(make.input(2, 3, make.choose(96, 120), 20), 3, 24, 5, strides=(2, 1), padding=2)
    for _ in range(3):
        x = random_layer(make, x, 24)
    return make, Checked([x])


@pytest.mark.parametrize("seed", range(4))
def test_random_layers_and_schedules(eager, seed):
    make, network = random_network(seed)
    selected = network.on(TARGETS[seed % len(TARGETS)], lambda k: make.choose(*schedules_of(k)))
    assert "chain" in kinds(selected)


def test_integers_stay_exact(eager):
    make = Maker()
    y = narrowed(
        integer_conv(make, make.input(2, 3, 48, 21, dtype="int8"), -128, (24, 3, 3, 3), padding=1)
    )
    for strides in (1, 2):
        y = narrowed(integer_conv(make, y, 5, (24, 1, 3, 3), groups=24, padding=1, strides=strides))
    y = narrowed(integer_conv(make, y, -7, (16, 24, 3, 2), padding=1))
    assert "chain" in kinds(Checked([y]).on())


def test_a_convolution_that_would_stage_its_rows_again_stays_apart(eager):
    make = Maker()
    y = make.input(1, 16, 24, 12, dtype="int8")
    for _ in range(2):
        y = narrowed(integer_conv(make, y, -7, (16, 16, 3, 3), padding=1, dilation=2))
    assert "chain" not in kinds(select(module(y)))


def depthwise(make, x, channels=16, **attrs):
    return relay.nn.relu(make.conv(x, channels, channels, 3, groups=channels, padding=1, **attrs))


@functools.cache
def first_layers():
    make = Maker()
    x = depthwise(make, make.conv(make.input(1, 3, 96, 96), 3, 16, 3, padding=1))
    return module(depthwise(make, depthwise(make, x), strides=2))


def test_large_first_layers_become_one_kernel_whose_rings_hold_a_few_rows():
    seen = kinds(select(first_layers()))
    assert seen.count("chain") == 1
    assert not [kind for kind in seen if "depthwise" in kind]
    # The packed result and its plain copy; no tensor of 96 rows is left.
    tvm_ext.build(first_layers(), memory_limit_bytes=2 * 16 * 48 * 48 * 4)


def test_the_tuner_can_ask_for_no_fusion():
    unfused = SelectKernels(replace(HOST, fusion=-1))(tvm_ext.optimize(first_layers()))
    assert "chain" not in kinds(unfused)


@pytest.mark.parametrize("reader", [lambda x: relay.sum(x, 2), lambda x: x])
def test_a_tensor_that_others_read_is_stored(eager, reader):
    make = Maker()
    x = depthwise(make, make.conv(make.input(1, 3, 24, 12), 3, 16, 3, padding=1))
    assert "chain" not in kinds(Checked([depthwise(make, x), reader(x)]).on())


def test_a_tensor_that_is_read_in_another_order_is_stored(eager):
    make = Maker()
    x = depthwise(make, make.conv(make.input(1, 3, 24, 24), 3, 16, 3, padding=1))
    y = depthwise(make, x) + relay.transpose(x, (0, 1, 3, 2))
    assert "chain" not in kinds(Checked([y]).on())


def tallest(kernel):
    return max(schedules_of(kernel), key=lambda schedule: schedule.rows)


@pytest.mark.parametrize(("batch", "rows", "taps"), [(2, 5, 3), (1, 13, 7)])
def test_a_last_group_of_rows_asks_for_none_below_the_image(eager, monkeypatch, batch, rows, taps):
    monkeypatch.setattr(chaining, "_REPEATED_SHARE", 100)
    make = Maker()
    x = depthwise(make, make.conv(make.input(batch, 3, rows, 12), 3, 32), 32)
    y = make.conv(x, 32, 32, (taps, 1), padding=(taps // 2, 0)) + x
    assert "chain" in kinds(Checked([y]).on(choose=tallest))


@pytest.mark.parametrize("shape", [(1, 16, 48, 6), (1, 16, 12, 24)])
def test_an_epilogue_may_give_its_result_other_rows(eager, shape):
    make = Maker()
    x = make.conv(make.input(1, 3, 24, 12), 3, 16, 3, padding=1)
    x = make.conv(x, 16, 16, 3, groups=16, padding=1)
    Checked([depthwise(make, relay.nn.relu(relay.reshape(x, shape)))]).on()


def test_a_tensor_that_is_also_read_as_weights_is_stored(eager, monkeypatch):
    monkeypatch.setattr(chaining, "_REPEATED_SHARE", 100)
    make = Maker()
    x = depthwise(make, make.conv(make.input(1, 3, 6, 4), 3, 16))
    y = relay.nn.conv2d(x, relay.reshape(x, (16, 1, 6, 4)), groups=16, channels=16, padding=3)
    assert "chain" not in kinds(Checked([y]).on())


def test_a_small_stack_gets_no_chain_that_overflows_it():
    selected = select(first_layers(), "llvm -mtriple=x86_64-linux-musl -mcpu=skylake-avx512")
    sizes = [stack_bytes(KernelCall.of(node).function) for node in calls(selected, OP)]
    assert max(sizes) <= 65 * 1024


def stack_bytes(function):
    sizes = []

    def note(node):
        if isinstance(node, tvm.tir.Allocate) and node.buffer_var.name.startswith("scratch"):
            sizes.append(64 * int(node.extents[0]))

    tvm.tir.stmt_functor.post_order_visit(function.body, note)
    return sum(sizes)
