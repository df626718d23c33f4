"""Matrix products in pairs, against NumPy in float64."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.kernels.graphs import HOST, Checked, Maker, run_on_five_threads
from tests.support import module, run
from tvm_ext.checking.comparison import assert_close
from tvm_ext.codegen import compile_library
from tvm_ext.ir.graph import constant
from tvm_ext.kernels import Cpu, SelectKernels
from tvm_ext.kernels.isa.cores import core_of
from tvm_ext.kernels.kernel import schedules_of
from tvm_ext.kernels.loops.balancing import balance
from tvm_ext.support.target import resolve_target

pytestmark = pytest.mark.skipif(HOST.family != "x86_64" or HOST.lanes < 8, reason="needs AVX")
# Each core's form of pairs, in instructions that this machine has.
CORES = [("znver3", "llvm -mcpu=core-avx2" if HOST.lanes == 16 else None)]
CORES += [("znver4", None), ("znver5", None)] * (HOST.lanes == 16)
ROWS, DEPTH, UNITS = 37, 112, 70


def compiled(mod, core, rank=0):
    model, target = core[0], resolve_target(core[1])
    chosen = []

    def choose(kernel):
        paired = [schedule for schedule in schedules_of(kernel) if schedule.paired]
        chosen.extend(paired[:1])
        return paired[rank % len(paired)] if paired else None

    with tvm.transform.PassContext():
        cpu = Cpu.of(target)
        cpu = replace(cpu, core=core_of(model, cpu.lanes))
        selected = SelectKernels(cpu, choose)(tvm_ext.optimize(mod, target))
        return compile_library(selected, target), len(chosen)


def dense(weights, core):
    x = relay.var("x", shape=(ROWS, weights.shape[1]))
    library, count = compiled(module(relay.nn.dense(x, constant(weights, "float32"))), core)
    assert count == 1
    return lambda data: run(library, {"x": data.astype("float32")})[0]


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def spread(seed, orders, *shape):
    return 10 ** (orders * np.random.default_rng(seed).uniform(-1, 1, shape)).astype("float32")


def assert_accurate(got, x, weights):
    """As a plain sum is: against the size of each result's own terms."""
    x, weights = x.astype("float64"), weights.astype("float64")
    assert (abs(got - x @ weights.T) <= 1e-6 * (abs(x) @ abs(weights).T) + 1e-44).all()


CHANNELS = spread(1, 4, DEPTH)
WEIGHTS = normal(2, UNITS, DEPTH) * spread(3, 6, UNITS, 1) / CHANNELS
WEIGHTS[5] = WEIGHTS[:, 9] = 0


@functools.cache
def uneven(core):
    return dense(WEIGHTS, core)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("size", [1, 1e-25, 1e22])
def test_rows_channels_and_outputs_of_any_size(core, size):
    x = abs(normal(4, ROWS, DEPTH)) * CHANNELS * spread(5, 4, ROWS, 1) * np.float32(size)
    assert_accurate(uneven(core)(x), x, WEIGHTS)


@pytest.mark.parametrize("core", CORES)
def test_zeros_infinities_and_nan_stay_in_their_rows(core):
    x = normal(6, ROWS, DEPTH) * CHANNELS
    in_pairs = uneven(core)(x)
    x[0], x[17, 3], x[36, 40] = 0, np.inf, np.nan
    got, odd = uneven(core)(x), [0, 17, 36]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got[odd], (x[odd, None] * WEIGHTS).sum(axis=2))
    assert_accurate(np.delete(got, odd, 0), np.delete(x, odd, 0), WEIGHTS)
    assert (got[1] != in_pairs[1]).any()  # so ordinary rows do take the other path


@pytest.mark.parametrize("kind", ["apart", "infinite", "float16"])
def test_special_weights(kind):
    x, weights = normal(7, ROWS, DEPTH), normal(8, UNITS, DEPTH)
    if kind == "apart":  # one output takes a huge input, which the others must not feel
        x[:, 0], weights[1:, 0] = 1e9, 0
    weights[0, 0] = np.inf if kind == "infinite" else 1
    weights = weights.astype("float16" if kind == "float16" else "float32")
    got = dense(weights, CORES[-1])(x)
    assert_accurate(got[:, 1:], x, weights[1:])
    assert np.isinf(got[:, 0]).all() == (kind == "infinite")


def test_balancing_is_exact():
    found = balance(WEIGHTS, np.where(np.arange(DEPTH) % 5, 1, -1).astype("float32"))
    assert found.is_even and abs(found.matrix).max() < 8
    restored = found.matrix * found.channel_gains * found.output_gains[:, None]
    np.testing.assert_array_equal(restored, WEIGHTS)


@pytest.mark.parametrize("seed", range(3))
def test_random_layers_and_schedules(seed):
    make, outputs = Maker(seed), []
    for _ in range(2):
        inputs, units = make.choose(17, 35, 48, 58), make.choose(16, 24, 72)
        x = make.conv(make.input(make.choose(1, 2), 16, make.choose(2, 3, 7), 5), 16, inputs)
        outputs.append(relay.nn.relu(make.conv(x, inputs, units)))
    x = relay.nn.relu(make.input(make.choose(8, 9, 33), 32))
    checked = Checked([*outputs, relay.nn.dense(x, make.weight(32, 32)) + x])
    library, count = compiled(checked.mod, CORES[seed % len(CORES)], rank=seed * 5)
    assert count >= 3
    for got, expected in zip(run(library, checked.inputs), checked.expected, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(HOST.lanes != 16, reason="only AVX-512's forms are worth a whole image")
@pytest.mark.parametrize("cpu", ["znver4", "znver5"])
@pytest.mark.parametrize(("rank", "dtype"), [(0, "float32"), (3, "float16")])
def test_a_small_image_is_multiplied_whole_before_its_window(cpu, rank, dtype):
    make = Maker(rank)
    x = relay.nn.relu(make.conv(make.input(2, 8, 9, 7), 8, 100))
    weight = constant(make.weight(200, 100, 1, 1).data.numpy().astype(dtype), "float32")
    y = relay.nn.conv2d(x, weight) * make.input(1, 1, 9, 1)
    checked = Checked([make.conv(y, 200, 200, 3, groups=200, strides=1 + rank % 2, padding=1)])
    library, count = compiled(checked.mod, (cpu, None), rank)
    assert count == 1 and "conv2d_depthwise" in library.get_graph_json()
    for runner in (run, run_on_five_threads):
        assert_close(checked.expected, runner(library, checked.inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("cpu", "rows", "disabled", "is_paired"),
    [
        ("znver4", 64, [], True),
        ("znver5", 64, [], True),
        ("znver5", 1, [], False),
        ("znver4", 64, ["tvm_ext.transform.PairedProducts"], False),
        ("znver3", 64, [], False),
        ("skylake-avx512", 64, [], False),
    ],
)
def test_where_an_untuned_build_pairs(cpu, rows, disabled, is_paired):
    make, first = Maker(), []
    mod = module(relay.nn.dense(make.input(rows, 256), make.weight(256, 256)))
    kernels = SelectKernels(
        Cpu.of(resolve_target(f"llvm -mcpu={cpu}")), lambda k: first.append(schedules_of(k)[0])
    )
    with tvm.transform.PassContext(disabled_pass=disabled):
        kernels(mod)
    assert [bool(schedule.paired) for schedule in first] == [is_paired]
