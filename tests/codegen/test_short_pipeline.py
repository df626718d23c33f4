"""Our kernels after the few passes, beside LLVM's standard pipeline."""

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.support import module, run
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.codegen import code_of, short_pipeline


@pytest.fixture(scope="module")
def layer():
    weight = np.random.default_rng(0).uniform(-1, 1, (32, 32, 3, 3)).astype("float32")
    x = relay.var("x", shape=(1, 32, 9, 9))
    return module(relay.nn.relu(relay.nn.conv2d(x, relay.const(weight), strides=2, padding=1)))


def test_the_values_are_those_of_the_standard_pipeline(layer):
    few, standard = (tvm_ext.build(layer, target) for target in ("llvm", "llvm -opt-level=3"))
    inputs = random_inputs(layer)
    np.testing.assert_array_equal(run(few, inputs)[0], run(standard, inputs)[0])


def test_the_sums_are_in_registers_and_the_module_is_an_ordinary_one(layer):
    code = code_of(tvm_ext.build(layer, "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"))
    source = code.get_source("ll")
    assert "phi <8 x float>" in source
    assert "!dbg" not in source
    assert code["_get_target_string"]().count("-opt-level=2") == 1
    assert not code["__tvm_is_system_module"]()


def test_another_llvm_runs_its_standard_pipeline(layer, monkeypatch):
    inputs, few = random_inputs(layer), tvm_ext.build(layer, "llvm")
    monkeypatch.setattr(tvm.target.codegen, "llvm_version_major", lambda: 17)
    monkeypatch.setattr(short_pipeline, "is_available", short_pipeline.is_available.__wrapped__)
    standard = tvm_ext.build(layer, "llvm")
    assert "!dbg" in code_of(standard).get_source("ll")
    np.testing.assert_array_equal(run(few, inputs)[0], run(standard, inputs)[0])


def test_a_kernel_that_is_written_late_is_the_one_that_an_instrument_sees(layer):
    late = tvm_ext.build(layer, "llvm")
    with tvm.transform.PassContext(instruments=[tvm_ext.Report()]):
        watched = tvm_ext.build(layer, "llvm")
    assert late.graph_json == watched.graph_json
    assert code_of(late).get_source("asm") == code_of(watched).get_source("asm")
