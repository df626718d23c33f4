"""`optimize` and `build` as a whole, in the place of `relay.build`."""

import functools
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.relay.backend import Executor, Runtime

import tvm_ext
from tests.kernels.graphs import Maker
from tests.support import ROOT, calls, case_module, cases, module, run
from tvm_ext import transform
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.unoptimised import evaluate


def network():
    make = Maker()
    y = relay.nn.relu(make.conv(make.input(1, 3, 12, 12), 3, 20, 3, padding=1))
    y = y * relay.sigmoid(relay.mean(y, axis=(2, 3), keepdims=True))
    y = relay.nn.layer_norm(make.conv(y, 20, 16), make.weight(16), make.weight(16), axis=1)
    return module(relay.nn.dense(relay.nn.batch_flatten(y), make.weight(5, 16 * 144)))


@functools.cache
def reference():
    inputs = random_inputs(network())
    return inputs, evaluate(network(), inputs)


def check(results):
    """Against what `network()` gives."""
    inputs, expected = reference()
    assert_close(expected, results(inputs), rtol=1e-3, atol=1e-3)


@tvm.instrument.pass_instrument
class Names:
    def __init__(self):
        self.seen = []

    def run_before_pass(self, _, info):
        self.seen.append(info.name.removeprefix("tvm_ext.transform."))


@pytest.mark.parametrize("case", cases())
def test_every_case_builds_to_the_right_values(case):
    mod = case_module(case)
    with tvm.transform.PassContext(opt_level=3):
        library = tvm_ext.build(mod, "llvm -mcpu=core-avx2")
    inputs = random_inputs(mod)
    assert_close(evaluate(mod, inputs), run(library, inputs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("context", "absent"),
    [
        ({}, set()),
        ({"opt_level": 0}, {"Simplify", "PackLayouts", "SelectKernels", "PlanArena"}),
        ({"disabled_pass": ["tvm_ext.transform.SelectKernels"]}, {"SelectKernels"}),
        ({"disabled_pass": ["tvm_ext.transform.PackLayouts"]}, {"PackLayouts"}),
        (
            {"opt_level": 1, "required_pass": ["tvm_ext.transform.Simplify"]},
            {"PackLayouts", "SelectKernels", "PlanArena"},
        ),
    ],
)
def test_build_obeys_the_context(context, absent):
    mod, names, timing = network(), Names(), tvm.ir.instrument.PassTimingInstrument()
    with tvm.transform.PassContext(instruments=[names, timing], **context):
        library = tvm_ext.build(mod)
        assert "tvm_ext.transform.Optimize" in timing.render()
    assert {"Simplify", "PackLayouts", "SelectKernels", "PlanArena"} - set(names.seen) == absent
    check(lambda inputs: run(library, inputs))


def test_our_passes_run_among_stock_ones_and_can_be_required():
    @tvm.transform.module_pass(opt_level=0, required=["tvm_ext.transform.EliminateNoOps"])
    def needy(mod, _):
        return mod

    mod, names = network(), Names()
    with tvm.transform.PassContext(instruments=[names]):
        result = tvm.transform.Sequential(
            [
                relay.transform.SimplifyInference(),
                transform.Simplify(),
                needy,
                transform.ConvertLayout({"nn.conv2d": ["NCHW4c", "default"]}),
                relay.transform.FoldConstant(),
                transform.SinkLayoutTransforms(),
            ]
        )(mod)
    assert {"Simplify", "EliminateNoOps", "ConvertLayout", "SinkLayoutTransforms"} <= set(
        names.seen
    )
    tvm_ext.assert_equivalent(mod, result)


def test_stock_build_and_the_vm_compile_what_optimize_gives():
    mod = network()
    optimized = tvm_ext.optimize(mod, "llvm")
    with tvm.transform.PassContext(opt_level=3, disabled_pass=transform.UNSAFE_STOCK_PASSES):
        library = relay.build(optimized, "llvm")
        machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(optimized, "llvm"), tvm.cpu())
    check(lambda inputs: run(library, inputs))
    check(lambda inputs: [machine.run(**inputs).numpy()])


def test_params_are_bound_and_the_callers_module_is_untouched():
    x, w = relay.var("x", shape=(2, 8)), relay.var("w", shape=(4, 8))
    mod, weights = module(relay.nn.dense(x, w)), np.arange(32, dtype="float32").reshape(4, 8)
    before, data = mod.astext(), np.ones((2, 8), "float32")
    library = tvm_ext.build(mod, params={"w": weights}, mod_name="tiny")
    executor = tvm.contrib.graph_executor.GraphModule(library["tiny"](tvm.cpu()))
    executor.run(x=data)
    np.testing.assert_array_equal(executor.get_output(0).numpy(), data @ weights.T)
    assert mod.astext() == before


def test_the_aot_executor():
    mod = network()
    executor = tvm.runtime.executor.AotModule(
        tvm_ext.build(mod, executor=Executor("aot"))["default"](tvm.cpu())
    )

    def results(inputs):
        executor.run(**inputs)
        return [executor.get_output(0).numpy()]

    check(results)


def test_a_system_library():
    library = tvm_ext.build(network(), runtime=Runtime("cpp", {"system-lib": True}))
    assert "TVMBackendRegisterSystemLibSymbol" in library.get_lib().get_source("ll")


def test_a_target_without_our_kernels_keeps_stocks():
    mod = network()
    assert len(calls(tvm_ext.optimize(mod, "c"), "nn.conv2d")) == 2
    assert "armv7" in tvm_ext.build(
        mod, "llvm -mtriple=armv7l-linux-gnueabihf"
    ).get_lib().get_source("ll")


def test_the_current_target_is_the_default():
    with tvm.target.Target("llvm -mcpu=haswell -mtriple=x86_64-linux-gnu"):
        (first, _) = calls(tvm_ext.optimize(network()), "nn.contrib_conv2d_NCHWc")
    assert first.attrs["out_layout"] == "NCHW8c"


def test_dynamic_shapes_are_sent_to_the_vm():
    x = relay.var("x", shape=(relay.Any(), 4))
    mod, data = module(relay.exp(x) + x), np.ones((3, 4), "float32")
    with pytest.raises(tvm_ext.Error, match=r"optimize.*VM"):
        tvm_ext.build(mod)
    tvm_ext.assert_equivalent(mod, tvm_ext.optimize(mod), inputs={"x": data})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "llvm -mcpu=haswel"}, 'unknown CPU "haswel".*haswell'),
        ({"target": "lvm"}, 'cannot use the target "lvm"'),
        ({"target": "llvm -mtriple=z80-none"}, "cannot generate code.*aarch64"),
        ({"mod_name": 3}, "mod_name"),
        ({"target": []}, "list of targets is empty"),
        ({"target": ["llvm", "llvm -mcpu=haswel"]}, 'unknown CPU "haswel"'),
        ({"ir_mod": tvm.IRModule()}, "two names for one argument"),
        ({"mod": "model.onnx"}, "tvm_ext.load"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.build(**{"mod": network(), **arguments})


def in_new_process(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def test_stock_builds_the_same_after_an_import_and_after_a_failed_build():
    assert (
        in_new_process("""
        import os, tvm
        from tvm import relay

        def stock():
            x, w = relay.var("x", shape=(1, 8, 6, 6)), relay.var("w", shape=(8, 8, 3, 3))
            y = relay.nn.conv2d(x, w, kernel_size=3, channels=8)
            mod = tvm.IRModule.from_expr(relay.nn.softmax(y, axis=1))
            with tvm.transform.PassContext(opt_level=3):
                library = relay.build(mod, "llvm")
            return mod, (library.graph_json, library.get_lib().get_source("asm"), dict(os.environ))

        mod, before = stock()
        import tvm_ext
        assert stock()[1] == before
        try:
            tvm_ext.build(mod, memory_limit_bytes=1)
        except tvm_ext.Error:
            print(stock()[1] == before)
    """)
        == "True\n"
    )


def test_two_builds_agree_and_run_where_only_tvm_is_imported(tmp_path):
    script = """
        import sys, tvm_ext
        from tests.test_pipeline import network
        library = tvm_ext.build(network())
        library.export_library(sys.argv[1])
        print(library.graph_json)
    """
    (library := tvm_ext.build(network())).export_library(tmp_path / "a.so")
    assert in_new_process(script, tmp_path / "b.so") == library.graph_json + "\n"
    bits = in_new_process(
        """
        import sys, numpy, tvm
        for path in sys.argv[1:]:
            executor = tvm.runtime.load_module(path)["default"](tvm.cpu())
            executor["set_input"]("x1", tvm.nd.array(numpy.ones((1, 3, 12, 12), "float32")))
            executor["run"]()
            print(executor["get_output"](0).numpy().tobytes().hex())
        assert "tvm_ext" not in sys.modules
        """,
        *sorted(tmp_path.glob("*.so")),
    ).split()
    assert bits[0] == bits[1]
    expected = evaluate(network(), {"x1": np.ones((1, 3, 12, 12), "float32")})[0]
    np.testing.assert_allclose(
        np.frombuffer(bytes.fromhex(bits[0]), "float32"), expected[0], atol=1e-4
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", [None, "c"])
def test_a_long_chain_that_reads_each_value_twice_builds(dtype, target):
    """Inlined whole, it would have more than 2**40 terms."""
    x = y = relay.var("x", shape=(33,), dtype=dtype)
    values = expected = np.linspace(-1, 1, 33, dtype=dtype)
    for _ in range(40):
        y = relay.where(relay.less(y, relay.const(0, dtype)), relay.cos(y), relay.sin(y))
        expected = np.where(expected < 0, np.cos(expected), np.sin(expected))

    library = tvm_ext.build(module(y), target)

    if target == "c":
        assert "cos" in library.lib.get_source()
    else:
        np.testing.assert_allclose(run(library, {x.name_hint: values})[0], expected, atol=1e-5)
