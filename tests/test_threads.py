"""Builds beside other threads give the same values, and leave those threads alone."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.autotvm import tophub
from tvm.relay.backend import te_compiler

import tvm_ext
from tests.support import module, run
from tvm_ext.frontend.loading import _diagnostics_raised
from tvm_ext.ir.depth import require_compilable_depth
from tvm_ext.support import stock

X = np.random.default_rng(0).standard_normal((2, 2, 2, 2)).astype("float32")


def many_kernels_of_one_shape():
    y, wanted = relay.var("x", shape=X.shape), X
    for axis in range(X.ndim):
        y, wanted = relay.sort(y, axis), np.sort(wanted, axis)
        y, wanted = relay.cumsum(y, axis), np.cumsum(wanted, axis)
        y, wanted = relay.sort(y, axis, is_ascend=False), -np.sort(-wanted, axis)
        y, wanted = relay.reverse(y, axis), np.flip(wanted, axis)
    return module(y), wanted


def build_a_small_model(build):
    build(module(relay.sin(relay.var("z", shape=(1,)))), "llvm")


@pytest.mark.parametrize("other_build", [tvm_ext.build, relay.build], ids=["ours", "stock"])
def test_a_model_is_right_while_another_thread_builds(other_build):
    mod, wanted = many_kernels_of_one_shape()

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(tvm_ext.build, mod, "llvm")
        while not job.done():
            build_a_small_model(other_build)

    np.testing.assert_allclose(run(job.result(), {"x": X})[0], wanted, atol=1e-5)


def test_a_build_takes_nothing_from_tvms_shared_cache_and_leaves_nothing():
    ran = []
    spy = tvm.tir.transform.prim_func_pass(lambda f, *_: ran.append(f) or f, opt_level=0)
    mod = module(relay.sort(relay.var("x", shape=(4,))))
    fused = relay.transform.InferType()(relay.transform.FuseOps(2)(mod))
    target = tvm.target.Target("llvm", host="llvm")
    te_compiler.get().lower(fused["main"].body.op, target)

    with tvm.transform.PassContext(config={"tir.add_lower_pass": [(3, spy)]}):
        tvm_ext.build(mod, target)

    assert ran
    assert not te_compiler.get().items()


def test_loading_leaves_another_threads_type_errors_to_tvm():
    wrong = relay.var("a", shape=(2,)) + relay.var("b", shape=(3,))

    with _diagnostics_raised(), ThreadPoolExecutor(1) as pool:
        with pytest.raises(tvm.error.DiagnosticError):
            pool.submit(module, wrong).result()
        with pytest.raises(ValueError, match="Incompatible broadcast"):
            module(wrong)


def test_depth_is_judged_by_the_stack_that_the_thread_has():
    deep = relay.var("x", shape=(1,))
    for _ in range(1000):
        deep = relay.negative(deep)
    mod, earlier = module(deep), threading.stack_size(256 << 10)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        threading.stack_size(earlier)

        with pytest.raises(tvm_ext.Error, match="levels deep"):
            pool.submit(require_compilable_depth, mod).result()
    require_compilable_depth(mod)


def test_only_the_building_thread_is_quiet_and_offline(monkeypatch, caplog):
    monkeypatch.delenv("TOPHUB_LOCATION")
    locations = {}

    def speak(name):
        logging.getLogger("autotvm").warning(name)
        locations[name] = tophub._get_tophub_location()

    with stock.quiet_and_offline():
        other = threading.Thread(target=speak, args=["other"])
        other.start()
        other.join()
        speak("inside")
    speak("after")

    assert caplog.messages == ["other", "after"]
    stock_location = tophub.AUTOTVM_TOPHUB_DEFAULT_LOC
    assert locations == {"other": stock_location, "inside": "NONE", "after": stock_location}
