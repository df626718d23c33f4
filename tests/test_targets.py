"""Targets that are spelled oddly, or that claim more than a machine has."""

import platform

import numpy as np
import pytest
from tvm import relay
from tvm.target import Target, codegen

import tvm_ext
from tests.support import module, run
from tvm_ext.support import target as targets
from tvm_ext.support.host import probed_extensions
from tvm_ext.support.target import host_target, resolve_target

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 CPUs")
MAC = "llvm -mtriple=arm64-apple-macos"


@on_x86
@pytest.mark.parametrize("model", ["x86-64", "bdver2", "sapphirerapids"])
def test_the_default_target_has_the_machines_features_whatever_its_name(monkeypatch, model):
    monkeypatch.setattr(codegen, "llvm_get_system_cpu", lambda: model)
    x, weights = np.random.default_rng(0).random((2, 16, 16), "float32")
    mod = module(relay.nn.dense(relay.var("x", shape=x.shape), relay.const(weights)))

    features = set(codegen.llvm_get_cpu_features(resolve_target(None)))

    assert probed_extensions()["sse3"]
    assert {name: name in features for name in probed_extensions()} == probed_extensions()
    np.testing.assert_allclose(run(tvm_ext.build(mod), {"x": x})[0], x @ weights.T, rtol=1e-5)


@on_x86
def test_a_cpu_that_is_as_its_model_keeps_the_name_that_records_have(monkeypatch):
    monkeypatch.setattr(codegen, "llvm_get_system_cpu", lambda: "haswell")
    monkeypatch.setattr(targets, "probed_extensions", lambda: {"avx2": True, "avx512f": False})

    assert str(host_target()) == str(Target("llvm -mcpu=haswell"))


@pytest.mark.parametrize("make", [str, Target])
def test_a_cpu_may_go_by_llvms_other_name_for_it(make):
    target = resolve_target(make(f"{MAC} -mcpu=apple-m1"))

    assert codegen.target_has_features("dotprod", target)
    assert codegen.target_has_features("dotprod", target.host)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-mtriple=x86_64-linux-gnu -mcpu=pentium4", r"32-bit CPU.*-mtriple=i686"),
        ("-mtriple=x86_64-linux-gnu -mcpu=haswell -mattr=-sse", "turns off sse2"),
        ("-mtriple=aarch64-linux-gnu -mattr=+dotprod,-neon", "turns off neon"),
        ("-mtriple=aarch64-linux-gnu -mattr=+i8mm,dotprod", r"Write \+dotprod"),
    ],
)
def test_what_would_abort_llvm_is_refused(options, message):
    with pytest.raises(tvm_ext.Error, match=message):
        resolve_target(f"llvm {options}")


@pytest.mark.parametrize(
    "options", ["sapphirerapids -mattr=-avx512vnni", "haswell -mattr=+avx512vnni"]
)
def test_vnni_is_used_only_at_a_width_that_the_target_has(options):
    weights = relay.const(np.arange(-128, 128, dtype="int8").reshape(16, 16))
    x = relay.var("x", shape=(4, 16), dtype="uint8")
    mod = module(relay.nn.dense(x, weights, out_dtype="int32"))

    library = tvm_ext.build(mod, f"llvm -mtriple=x86_64-linux-gnu -mcpu={options}")

    assert "vpmadd" in library.get_lib().get_source("asm")
