"""`tvm_ext.build` takes what `relay.build` takes, and its result behaves the same."""

import inspect
import json
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib import cc, graph_executor
from tvm.relay.backend import Executor, Runtime
from tvm.relay.dataflow_pattern import DFPatternCallback, is_op, rewrite, wildcard

import tvm_ext
from tests.backends.networks import require_backend
from tests.customization.building import like_stock, network, weight
from tests.support import ROOT, calls, module, run
from tvm_ext import transform
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.support import stock

X = np.linspace(-1, 1, 8, dtype="float32")


def sine():
    return module(relay.sin(relay.var("x", shape=X.shape)))


def test_stocks_arguments_have_the_same_names_and_places():
    theirs, ours = (list(inspect.signature(f).parameters) for f in (relay.build, tvm_ext.build))
    assert ours[1 : len(theirs)] == theirs[1:]
    np.testing.assert_allclose(run(tvm_ext.build(ir_mod=sine()), {"x": X})[0], np.sin(X), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"target": ["llvm"]},
        {"target": {"cpu": "llvm"}},
        {"target": {tvm.cpu(): tvm.target.Target("llvm")}},
        {"target": {"kind": "llvm", "mcpu": "x86-64"}},
        {"target": "llvm", "target_host": "llvm"},
    ],
)
@pytest.mark.filterwarnings("ignore:target_host")
def test_each_spelling_of_one_cpu_gets_our_kernels(options):
    layer = module(relay.nn.dense(relay.var("x", shape=(2, 8)), weight(4, 8)))
    assert like_stock(layer, **options)[1] == {None}


def test_the_graph_executor_of_create_executor(monkeypatch):
    monkeypatch.setattr(relay.build_module, "build", tvm_ext.build)
    monkeypatch.setattr(relay, "build", tvm_ext.build)
    got = relay.create_executor("graph", sine(), target="llvm").evaluate()(X)
    np.testing.assert_allclose(got.numpy(), np.sin(X), atol=1e-6)
    assert tvm_ext.build(sine(), "llvm", executor=Executor("aot")).executor.name == "aot"


ROUTED = """
from tvm import relay
def routed(*arguments, **options):
    import tvm_ext
    return tvm_ext.build(*arguments, **options)
relay.build = relay.build_module.build = routed

import tvm_ext
from tests.backends.quantized_models import chain
mod, _ = tvm_ext.load(chain(0, "int8", ["ABS"]).save(folder))
with tvm_ext.backends.collecting_regions() as regions:
    relay.build(mod, backends=["ethos-u"])
assert len(regions) == 1
relay.build(mod, executor=relay.backend.Executor("aot"))
tvm_ext.assert_equivalent(mod, tvm_ext.optimize(mod))
"""


def test_a_script_may_route_relay_build_here_before_it_imports_us(tmp_path):
    assert str(inspect.signature(stock.build)) == str(inspect.signature(relay.build))
    require_backend("ethos-u")
    script = f"import pathlib; folder = pathlib.Path({str(tmp_path)!r})\n{ROUTED}"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", ["", "my model", "net-1.0"])
def test_any_name_that_stock_takes(name, tmp_path):
    tvm_ext.build(sine(), mod_name=name).export_library(str(tmp_path / "m.so"))
    executor = graph_executor.GraphModule(
        tvm.runtime.load_module(str(tmp_path / "m.so"))[name](tvm.cpu())
    )
    executor.run(x=X)
    np.testing.assert_allclose(executor.get_output(0).numpy(), np.sin(X), atol=1e-6)


def test_a_module_on_two_devices_goes_to_tvm_with_its_copies():
    first, second = tvm.cpu(0), tvm.cpu(1)
    x = relay.var("x", shape=X.shape)
    y = relay.device_copy(relay.exp(relay.device_copy(relay.sin(x), first, second)), second, first)
    library, reasons = like_stock(module(y + x))
    assert library.graph_json.count('"func_name": "__copy"') >= 2
    assert reasons == {"TVM does the whole last stage for several targets or devices"}


@pytest.mark.filterwarnings("ignore:target_host")
def test_several_targets_and_a_foreign_host():
    with tvm.transform.PassContext(instruments=[report := tvm_ext.Report()]):
        library = tvm_ext.build(sine(), ["llvm", "ext_dev"])
    np.testing.assert_allclose(run(library, {"x": X})[0], np.sin(X), atol=1e-6)
    assert "several targets" in report.to_dict()["kernels"][0]["reason"]
    host = "llvm -mtriple=aarch64-linux-gnu"
    assert "aarch64" in tvm_ext.build(sine(), "llvm", host).get_lib().get_source("ll")


def test_memory_pools():
    target = tvm.target.Target("c")
    small = tvm.WorkspacePoolInfo("fast", [target], tvm.PoolInfoProperties(size_hint_bytes=1500))
    options = {
        "executor": Executor("aot", {"unpacked-api": True, "interface-api": "c"}),
        "runtime": Runtime("crt"),
        "workspace_memory_pools": tvm.WorkspaceMemoryPools(
            [small, tvm.WorkspacePoolInfo("slow", [target])]
        ),
        "constant_memory_pools": tvm.ConstantMemoryPools([tvm.ConstantPoolInfo("flash", [target])]),
    }
    with tvm.transform.PassContext(
        3, config={"tir.usmp.enable": True, "tir.disable_vectorize": True}
    ):
        library = tvm_ext.build(network(), target, **options)
    pools = library.executor_codegen_metadata.pool_inputs.values()
    sizes = {str(pool.pool_info.pool_name): int(pool.allocated_size) for pool in pools}
    assert 0 < sizes["fast"] <= 1500 and sizes["slow"] > 0 and sizes["flash"] > 0


class ExpandTan(DFPatternCallback):
    def __init__(self):
        super().__init__()
        self.pattern = is_op("tan")(wildcard())

    def callback(self, pre, post, node_map):
        return relay.sin(post.args[0]) / relay.cos(post.args[0])


def test_a_partly_typed_module_is_not_dynamic():
    mod = module(relay.tanh(relay.reshape(relay.tan(relay.var("x", shape=X.shape)), X.shape)))
    mod["main"] = rewrite(ExpandTan(), mod["main"])
    like_stock(mod)
    simplified = transform.Simplify()(mod)
    assert [call.op for call in calls(simplified)] == ["sin", "cos", "divide", "tanh"]
    assert all(call.is_static for call in calls(simplified))


def test_get_lib_saves_every_kernel_in_one_object(tmp_path):
    y = relay.var("x", shape=(2, 3, 4, 5))
    for axis in range(4):
        y = relay.nn.softmax(relay.cumsum(y, axis), axis)
    library, inputs = tvm_ext.build(mod := module(y)), random_inputs(mod)
    assert library.code.imported_modules
    library.get_lib().save(str(tmp_path / "m.o"))
    cc.create_shared(str(tmp_path / "m.so"), [str(tmp_path / "m.o")])
    code = tvm.runtime.load_module(str(tmp_path / "m.so"))
    executor = graph_executor.create(library.get_graph_json(), code, tvm.cpu())
    executor.run(**inputs, **library.get_params())
    np.testing.assert_array_equal(executor.get_output(0).numpy(), run(library, inputs)[0])


def trainable():
    def w(name, *shape):
        return relay.var(name, shape=shape)

    y = relay.nn.conv2d(w("x", 1, 8, 6, 6), w("a", 16, 8, 3, 3), kernel_size=3, channels=16)
    y = relay.nn.batch_norm(y, w("gamma", 16), w("beta", 16), w("mean", 16), w("var", 16))[0]
    y = relay.nn.prelu(y, w("slope", 16)) * w("gain", 1, 1, 1, 1) + w("shift", 16, 1, 1)
    y = relay.nn.conv2d(y, w("d", 16, 1, 3, 3), kernel_size=3, channels=16, groups=16)
    y = relay.nn.conv2d(
        relay.nn.bias_add(y, w("b", 16)), w("p", 16, 16, 1, 1), kernel_size=1, channels=16
    )
    y = relay.nn.layer_norm(relay.reshape(y, (4, 16)), w("scale", 16), w("offset", 16))
    return module(relay.sigmoid(relay.nn.bias_add(relay.nn.dense(y, w("e", 1, 16)), w("c", 1))))


@pytest.mark.parametrize("initial", ["random", "zeros", "ones"])
def test_load_params_applies_every_retrained_weight(initial):
    mod = trainable()
    old, new = random_inputs(mod, seed=1), random_inputs(mod, seed=2)
    x = {"x": new.pop("x")}
    del old["x"]
    if initial != "random":
        old = {name: np.full_like(w, initial == "ones") for name, w in old.items()}
    old["var"], new["var"] = abs(old["var"]) + 1, abs(new["var"]) + 1
    disabled = [] if initial == "random" else ["tvm_ext.transform.DeduplicateConstants"]
    with tvm.transform.PassContext(opt_level=3, disabled_pass=disabled):
        deployed, retrained = (tvm_ext.build(mod, params=params) for params in (old, new))
    assert json.loads(deployed.graph_json) == json.loads(retrained.graph_json)
    executor = graph_executor.GraphModule(deployed["default"](tvm.cpu()))
    executor.load_params(relay.save_param_dict(retrained.get_params()))
    executor.run(**x)
    want = run(relay.build(mod, "llvm", params=new), x)[0]
    np.testing.assert_allclose(executor.get_output(0).numpy(), want, atol=1e-4)


@pytest.mark.parametrize("cpu", ["znver5", "znver4", "znver3"])
def test_pruned_weights_give_the_graph_of_dense_ones(cpu):
    y = relay.var("x", shape=(1, 128, 8, 8))
    for name, inputs, outputs in (("a", 128, 256), ("b", 256, 32), ("c", 32, 24)):
        weight = relay.var(name, shape=(outputs, inputs, 1, 1))
        y = relay.nn.relu(relay.nn.conv2d(y, weight, kernel_size=1, channels=outputs))
    dense = {name: w for name, w in random_inputs(module(y)).items() if name != "x"}
    pruned = {name: w * (w > np.quantile(w, 0.7)) for name, w in dense.items()}
    pruned["b"][24:] = 0
    target = f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}"
    graphs = [tvm_ext.build(module(y), target, params=p).graph_json for p in (dense, pruned)]
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize("initial", ["zeros", "identity", "float16"])
def test_load_params_takes_weights_that_no_longer_fit_a_narrow_dtype(initial):
    mod = module(relay.nn.dense(relay.var("x", shape=(3, 96)), relay.var("w", shape=(96, 96))))
    x, new = random_inputs(mod).values()
    old = {"zeros": 0 * new, "identity": np.eye(96), "float16": new.astype("float16")}[initial]
    disabled = ["tvm_ext.transform.NarrowWeights"] * (initial == "float16")
    with tvm.transform.PassContext(opt_level=3, disabled_pass=disabled):
        deployed, retrained = (
            tvm_ext.build(mod, params={"w": w.astype("float32")}) for w in (old, new)
        )
    executor = graph_executor.GraphModule(deployed["default"](tvm.cpu()))
    executor.load_params(relay.save_param_dict(retrained.get_params()))
    executor.run(x=x)
    np.testing.assert_allclose(executor.get_output(0).numpy(), x @ new.T, atol=1e-4)


def test_a_vendor_can_put_the_pipeline_together_from_names():
    seen = []

    @tvm.instrument.pass_instrument
    class Names:
        def run_before_pass(self, _, info):
            seen.append(str(info.name))

    mod, target = network(), tvm.target.Target("llvm -mcpu=haswell")
    not_in_build = ["tvm_ext.transform.GatherChannels"]
    with tvm.transform.PassContext(3, disabled_pass=not_in_build, instruments=[Names()]):
        ours = tvm_ext.optimize(mod, target)
    names = [name for name in seen if name.rpartition(".")[2] in transform.__all__]
    prefix = "tvm_ext.transform."
    assert {n for n in seen if n.startswith(prefix)} - set(names) == {
        f"{prefix}Optimize",
        f"{prefix}Release",
    }
    with target, tvm.transform.PassContext(opt_level=3):
        theirs = tvm.transform.Sequential([tvm.get_global_func(name)() for name in names])(mod)
    tvm.ir.assert_structural_equal(theirs, ours)


def test_inputs_of_one_name_are_set_by_position():
    first, second = (relay.var("x", shape=X.shape) for _ in range(2))
    library = tvm_ext.build(relay.Function([first, second], first - second))
    executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
    executor.set_input(0, X)
    executor.set_input("x", 3 * X)
    executor.run()
    np.testing.assert_array_equal(executor.get_output(0).numpy(), X - 3 * X)
