"""A library with oneDNN regions, as users ship and run it."""

import importlib.metadata
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib import graph_executor

import tvm_ext
from tests.backends.networks import build, needs_dnnl, require_backend, weight
from tests.support import module, run, shared
from tvm_ext.backends.dnnl import library as onednn
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.peers import run_litert
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.partition import AnnotateAndMerge, Partition

pytestmark = needs_dnnl

RUN_WITH_TVM_ALONE = """
import sys, numpy, tvm
from tvm.contrib.graph_executor import GraphModule
executor = GraphModule(tvm.runtime.load_module("m.so")["default"](tvm.cpu()))
for _ in range(2):
    print("a run starts", flush=True)
    executor.run(x=numpy.load("x.npy"))
numpy.save("y.npy", executor.get_output(0).numpy())
assert "tvm_ext" not in sys.modules
"""


@pytest.fixture(scope="module")
def network():
    """Three convolutions, a host operator, and a fourth."""
    x = relay.var("x", shape=(1, 16, 20, 20))
    for _ in range(3):
        x = relay.tanh(relay.nn.conv2d(x, weight(16, 16, 3, 3), padding=1) * relay.const(0.3))
    return module(relay.nn.conv2d(relay.erf(x), weight(16, 16, 1, 1)))


@pytest.fixture(scope="module")
def library(network):
    require_backend("dnnl")
    return tvm_ext.build(network, backends=["dnnl"])


def assert_right(network, inputs, results):
    assert_close(evaluate(network, inputs), results, rtol=1e-3, atol=1e-4)


def test_an_exported_library_runs_in_a_fresh_process(network, library, tmp_path):
    inputs = random_inputs(network)
    library.export_library(tmp_path / "m.so")
    np.save(tmp_path / "x.npy", inputs["x"])
    settings = {"ONEDNN_VERBOSE": "1", "TVM_NUM_THREADS": "2", "OMP_NUM_THREADS": "5"}

    log = subprocess.check_output(
        [sys.executable, "-c", RUN_WITH_TVM_ALONE],
        cwd=tmp_path,
        env=os.environ | settings,
        text=True,
    )

    assert_right(network, inputs, [np.load(tmp_path / "y.npy")])
    assert "nthr:2" in log
    _, first, second = log.split("a run starts")
    assert second.count(",convolution,") == 4
    # Weights are packed in the first run only; after that, only each region's ends are reordered.
    assert first.count(",reorder,") == second.count(",reorder,") + 4 <= 8


def test_two_executors_run_at_once(network, tmp_path):
    build(Partition("dnnl")(network)).export_library(tmp_path / "m.so")
    loaded = tvm.runtime.load_module(str(tmp_path / "m.so"))  # not set up yet, so that races too
    inputs = [random_inputs(network, seed=seed) for seed in range(2)]

    def repeat(values):
        executor = graph_executor.GraphModule(loaded["default"](tvm.cpu()))
        results = []
        for _ in range(200):
            executor.run(**values)
            results.append(executor.get_output(0).numpy())
        return results

    with ThreadPoolExecutor(2) as pool:
        for values, results in zip(inputs, pool.map(repeat, inputs), strict=True):
            assert_right(network, values, results[:1])
            assert all(np.array_equal(result, results[0]) for result in results)


def test_stock_partition_graph_and_the_vm_work_too(network):
    mod = relay.transform.PartitionGraph()(AnnotateAndMerge("dnnl")(network))
    machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(mod, "llvm"), tvm.cpu())
    inputs = random_inputs(network)
    assert_right(network, inputs, [machine.run(**inputs).numpy()])


def test_a_real_model_matches_litert():
    path = shared("models/tiny_vww_f32.tflite")
    mod, params = tvm_ext.load(path)
    inputs = random_inputs(mod)
    expected = run_litert(path.read_bytes(), inputs)
    results = run(tvm_ext.build(mod, params=params, backends=["dnnl"]), inputs)
    assert_close(expected, results, rtol=1e-3, atol=1e-5)


def test_a_library_that_cannot_find_onednn_says_so(network, monkeypatch, tmp_path):
    mod = Partition("dnnl")(network)
    monkeypatch.setattr(onednn, "installed_path", lambda: tmp_path / "moved.so")
    monkeypatch.setattr(onednn, "_SONAME", "libdnnl.so.0")
    with pytest.raises(tvm.TVMError, match=r"cannot load .*moved\.so.*LD_LIBRARY_PATH"):
        run(build(mod), random_inputs(network))


def test_a_missing_extra_is_named(network, monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "files", absent)
    with pytest.raises(tvm_ext.Error, match=r"onednn-cpu-gomp.*\[dnnl\]"):
        tvm_ext.build(network, backends=["dnnl"])


def test_another_architecture_is_refused(network):
    with pytest.raises(tvm_ext.Error, match="x86-64 Linux, not on aarch64"):
        tvm_ext.build(network, "llvm -mtriple=aarch64-linux-gnu", backends=["dnnl"])
