"""32-bit Arm under qemu. TVM publishes no runtime for it, so the libraries are standalone."""

import numpy as np
import pytest
from tvm import relay
from tvm.target import Target

import tvm_ext
from tests.arm import layers
from tests.arm.standalone import armv7
from tests.support import module, shared
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.peers import run_peer
from tvm_ext.kernels import Cpu


@pytest.mark.parametrize(
    ("graph", "machine"),
    [
        (layers.products, armv7("cortex-a7")),
        (layers.roundings, armv7("cortex-a9")),
        (layers.windows, armv7("cortex-a55", dot_product=True)),  # Armv8, in 32-bit mode
    ],
)
def test_integers_are_exact(graph, machine, tmp_path):
    made = graph()
    inputs = {x.name_hint: made.inputs[x.name_hint] for x in made.mod["main"].params}
    actual = machine.build(made.mod, tmp_path)(inputs, made.expected)
    for expected, values in zip(made.expected, actual, strict=True):
        np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("name", ["tiny_resnet_f32", "tiny_kws_int8"])
def test_real_models_match_litert(name, tmp_path):
    mod, _ = tvm_ext.load(model := shared(f"models/{name}.tflite"))
    inputs = random_inputs(mod)
    _, expected = run_peer(model, inputs)
    actual = armv7("cortex-a7").build(mod, tmp_path)(inputs, expected)
    assert_close(expected, actual, rtol=1e-4, atol=1e-6)


def test_calls_into_libgcc_and_libm_pass_floats_where_they_expect_them(tmp_path):
    x = relay.var("x", shape=(5,), dtype="int64")
    real = relay.cast(x, "float32")
    mod = module(relay.Tuple([relay.sin(real), relay.cast(real * relay.const(3.0), "int64")]))
    values = np.array([0, -7, 100, 2**33, -(2**40)])
    expected = [np.sin(values.astype("float32")), 3 * values]
    actual = armv7("cortex-a7").build(mod, tmp_path)({"x": values}, expected)
    assert_close(expected, actual, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "flags",
    [
        "-mtriple=armv7l-linux-gnueabihf -mcpu=cortex-a9 -mattr=-neon",
        "-mtriple=armv6-linux-gnueabihf",
        "-mtriple=arm-none-eabi -mcpu=cortex-m55",
    ],
)
def test_without_neon_the_kernels_stay_tvms(flags):
    assert Cpu.of(Target(f"llvm {flags}")) is None
