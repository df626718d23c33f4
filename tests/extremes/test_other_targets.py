"""The respelled operators compile quietly, and where stock TVM's do: to C, and for the VM."""

import numpy as np
import tvm
from tvm import relay

import tvm_ext
from tests.support import module
from tvm_ext.checking.running import run_library
from tvm_ext.checking.unoptimised import evaluate

X = np.float32([[np.nan, 1, -2], [-np.inf, -np.inf, -np.inf], [3e-4, -0.5, 7]])
CASES = [
    (relay.nn.relu, lambda x: np.maximum(x, 0)),
    (lambda x: relay.clip(x, 0, 6), lambda x: x.clip(0, 6)),
    (lambda x: relay.maximum(x, -x), abs),
    (lambda x: relay.not_equal(x, x), np.isnan),
    (lambda x: relay.max(x, 1), lambda x: x.max(1)),
    (lambda x: relay.argmax(x, 1), lambda x: x.argmax(1)),
    (relay.sign, np.sign),
    (relay.tanh, np.tanh),
    (relay.sinh, np.sinh),
]


def test_c_keeps_the_extremes(tmp_path):
    x = relay.var("x", shape=X.shape)
    mod = module(relay.Tuple([build(x) for build, _ in CASES]))
    with tvm.transform.PassContext(3, config={"tir.disable_vectorize": True}):
        tvm_ext.build(mod, "c").export_library(path := str(tmp_path / "c.so"))

    results = run_library(tvm.runtime.load_module(path), {"x": X})

    for got, (_, expected) in zip(results, CASES, strict=True):
        np.testing.assert_allclose(got, expected(X), 1e-5)


def test_dynamic_shapes_keep_tvms_operators():
    x = relay.var("x", shape=(relay.Any(), 3))

    (got,) = evaluate(module(relay.max(relay.tanh(x), 1)), {"x": X[2:]})

    np.testing.assert_allclose(got, np.tanh(X[2:]).max(1), 1e-5)


def test_a_high_power_builds_without_a_log(capfd):
    mod = module(relay.power(relay.var("x", shape=(3,)), relay.const(4.5)))

    (got,) = run_library(tvm_ext.build(mod), {"x": abs(X[2])})

    np.testing.assert_allclose(got, abs(X[2]) ** 4.5, 1e-5)
    assert capfd.readouterr().err == ""
