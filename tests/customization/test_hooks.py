"""The user's hooks, strategies and TIR passes do what they do under `relay.build`."""

import gc
import mmap
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relay, te, tir, topi
from tvm.relay.op import strategy
from tvm.relay.testing.temp_op_attr import TempOpAttr

import tvm_ext
from tests.customization.building import like_stock, network, weight, yours
from tests.support import calls, module, run
from tvm_ext import transform
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.customization.hooks import users_hooks


def doubled(op):
    """A hook that shows in the values, and would show differently if it ran twice."""

    def hook(attrs, inputs, *_):
        return relay.Call(relay.op.get(op), inputs, attrs) * relay.const(2.0)

    return hook


def test_none_of_tvms_hooks_is_taken_for_the_users():
    ours = [op for op in map(str, tvm.ir.Op.list_op_names()) if op.startswith(("nn.", "qnn."))]
    for target in ("llvm", "llvm -device=arm_cpu -mtriple=aarch64-linux-gnu"):
        found = [users_hooks(op, tvm.target.Target(target), alters_layouts=True) for op in ours]
        assert not any(found)


def test_what_the_garbage_collector_calls_is_no_hook():
    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: None)
    gc.set_threshold(1)
    try:
        assert not users_hooks("nn.conv2d", tvm.target.Target("llvm"), alters_layouts=True)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()


def test_a_build_takes_no_backtrace_and_later_errors_still_arrive():
    """Only the first backtrace reads TVM's symbols, which shows in the resident memory."""
    script = """
import numpy, tvm, tvm_ext
from tvm import relay
pages = lambda: int(open("/proc/self/statm").read().split()[1])
weight = relay.const(numpy.random.default_rng(0).random((256, 256), "float32"))
tvm_ext.build(relay.nn.dense(relay.var("x", shape=(64, 256)), weight), "llvm")
before = pages()
try:
    tvm.runtime.convert(lambda: 1 / 0)()
except ZeroDivisionError:
    print(pages() - before)
"""
    pages = int(subprocess.check_output([sys.executable, "-c", script]))
    assert pages * mmap.PAGESIZE > 10 << 20


@pytest.mark.parametrize(
    ("op", "hook"),
    [
        ("nn.conv2d", "FTVMLegalize"),
        ("nn.bias_add", "FTVMLegalize"),
        ("transpose", "FTVMLegalize"),  # of a weight
        ("nn.dense", "FTVMAlterOpLayout"),
    ],
)
def test_a_hook_applies_once_and_only_its_operator_goes_to_tvm(op, hook):
    mod = network()
    plain = run(tvm_ext.build(mod, "llvm"), inputs := random_inputs(mod))[0]
    with TempOpAttr(op, hook, doubled(op)):
        library, reasons = like_stock(mod)
    assert not np.allclose(run(library, inputs)[0], plain, atol=1e-3)
    assert None in reasons
    assert yours(reasons) == ([f"{op}: your {hook} of {op}"] if op != "transpose" else [])


def test_a_hook_on_an_operator_that_we_would_remove():
    def with_a_large_epsilon(attrs, inputs, types):
        return relay.nn.batch_norm(*inputs, epsilon=3.0).astuple()

    with TempOpAttr("nn.batch_norm", "FTVMLegalize", with_a_large_epsilon):
        like_stock(network())


def test_a_layout_hook_waits_for_the_level_at_which_tvm_calls_it():
    with TempOpAttr("nn.dense", "FTVMAlterOpLayout", doubled("nn.dense")):
        assert like_stock(network(), level=2)[1] == {None}


@pytest.mark.parametrize("hook", ["FTVMLegalize", "FTVMAlterOpLayout"])
def test_hooks_reach_the_stock_builds_too(hook):
    mod = network()
    inputs = random_inputs(mod)
    with TempOpAttr("nn.dense", hook, doubled("nn.dense")):
        with tvm.transform.PassContext(opt_level=3):
            want = run(relay.build(mod, "llvm"), inputs)[0]
            optimized = tvm_ext.optimize(mod, "llvm")
        assert all(call.op for call in calls(optimized))
        with tvm.transform.PassContext(opt_level=3, disabled_pass=transform.UNSAFE_STOCK_PASSES):
            got = run(relay.build(optimized, "llvm"), inputs)[0]
    np.testing.assert_allclose(got, want, atol=1e-5)


def quantized_layer():
    x, zero, scale = relay.var("x", shape=(3, 64), dtype="uint8"), relay.const(0), relay.const(0.1)
    w = relay.const(np.full((16, 64), 127, "int8"))
    return module(relay.qnn.op.dense(x + relay.const(55, "uint8"), w, zero, zero, scale, scale, 16))


def test_a_qnn_hook():
    def negated(attrs, inputs, types):
        x, w = (relay.cast(value, "int32") for value in inputs[:2])
        return relay.negative(relay.nn.dense(x, w))

    with TempOpAttr("qnn.dense", "FTVMQnnLegalize", negated):
        assert "qnn.dense: your FTVMQnnLegalize of qnn.dense" in like_stock(quantized_layer())[1]


def test_a_hook_that_declines_does_not_bring_back_tvms_saturating_product():
    x = relay.var("x", shape=(1, 16, 4, 4), dtype="uint8")
    w = relay.const(np.full((16, 16, 1, 1), 127, "int8"))
    mod = module(relay.nn.conv2d(x, w, kernel_size=1, channels=16, out_dtype="int32"))
    with TempOpAttr("nn.conv2d", "FTVMLegalize", lambda *_: None), tvm.transform.PassContext(3):
        library = tvm_ext.build(mod, "llvm -mcpu=core-avx2")
    (got,) = run(library, {"x": np.full((1, 16, 4, 4), 255, "uint8")})
    assert (got == 16 * 255 * 127).all()


@strategy.dense_strategy.register("test_board")
def _dense_plus_one(attrs, inputs, out_type, target):
    chosen = relay.op.OpStrategy()
    chosen.add_implementation(
        lambda _, tensors, __: [topi.add(topi.nn.dense(*tensors), 1.0)],
        lambda _, results, __: te.create_schedule(results[0].op),
    )
    return chosen


def test_a_strategy_applies_on_its_target_alone():
    reason = "nn.dense: your FTVMStrategy of nn.dense"
    assert like_stock(network(), "llvm -keys=test_board,cpu")[1] == {None, reason}
    assert like_stock(network(), "llvm")[1] == {None}


def test_a_lower_pass_sees_every_kernel_in_each_phase_and_its_changes_count():
    seen = []

    def in_phase(phase):
        def store_twice_as_much(store):
            is_result = store.buffer.data.same_as(result[0])
            return (
                tir.BufferStore(store.buffer, store.value * 2, store.indices) if is_result else None
            )

        def visit(function, *_):
            seen.append(phase)
            if phase != 2:
                return function
            result[:] = [function.buffer_map[function.params[-1]].data]
            return function.with_body(
                tir.stmt_functor.ir_transform(
                    function.body, None, store_twice_as_much, ["tir.BufferStore"]
                )
            )

        result = []
        return phase, tir.transform.prim_func_pass(visit, opt_level=0)

    x, w = relay.var("x", shape=(4, 32)), weight(32, 32)
    config = {"tir.add_lower_pass": [in_phase(phase) for phase in (3, 0, 2, 1)]}
    with tvm.transform.PassContext(opt_level=3, config=config):
        library = tvm_ext.build(module(relay.reverse(relay.nn.dense(x, w), 0)))
    data = np.random.default_rng(0).normal(size=(4, 32)).astype("float32")
    kernels = library.graph_json.count('"tvm_op"')
    assert seen == [0, 1, 2, 3] * kernels
    want = 2**kernels * (data @ w.data.numpy().T)[::-1]
    np.testing.assert_allclose(run(library, {"x": data})[0], want, atol=1e-4)
