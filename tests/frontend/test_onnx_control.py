"""Branches and loops that the data steer. All their parts run, and only the taken ones count."""

import numpy as np
import pytest

import tvm_ext
from tests.frontend.onnx_files import write, write_cases
from tests.frontend.tflite_files import compiled
from tvm_ext.checking.peers import run_onnx_runtime
from tvm_ext.checking.running import run_executor


def assert_matches_for_each(path, **series):
    executor = compiled(path)
    for values in zip(*series.values(), strict=True):
        inputs = dict(zip(series, map(np.asarray, values), strict=True))
        pairs = zip(run_executor(executor, inputs), run_onnx_runtime(path, inputs), strict=True)
        for got, want in pairs:
            np.testing.assert_array_equal(got, want, strict=True)


def test_an_untaken_branch_does_not_trap(tmp_path):
    text = """
    g (int32[4] x, int32 n) => (y) {
        positive = Greater(n, zero)
        y = If(positive) <
            then_branch=t () => (p) {
                a = Div(x, n)  b = Mod(x, n)  c = local.Divide(x, n)
                even = Equal(n, two)
                d = If(even) <then_branch=u () => (r) { k = Sub(n, one)  r = Div(x, k) },
                              else_branch=v () => (s) { s = Identity(x) }>
                p = Concat<axis=0>(a, b, c, d) },
            else_branch=f () => (q) {
                never = Greater(n, two)
                h = If(never) <then_branch=w () => (i) { o = Sub(n, n)  i = Div(x, o) },
                               else_branch=z () => (j) { j = Identity(x) }>
                q = Concat<axis=0>(h, x, x, x) }>
    }
    <domain: "local", opset_import: ["": 21]> Divide (a, b) => (c) { c = Div(a, b) }"""
    path = write(tmp_path, text, zero=np.int32(0), one=np.int32(1), two=np.int32(2))
    x = np.int32([-(2**31), 5, -6, 7])  # the first also traps on a division by -1
    assert_matches_for_each(path, x=[x] * 5, n=np.int32([3, 2, 1, 0, -1]))


def test_no_divisor_ends_the_process(tmp_path):
    """ONNX Runtime fails on these."""
    executor = compiled(write_cases(tmp_path, "int32[3] x, int32[3] n", ["Div(x, n)", "Mod(x, n)"]))
    inputs = {"x": np.int32([7, -(2**31), -7]), "n": np.int32([0, -1, 2])}
    results = [y.tolist() for y in run_executor(executor, inputs)]
    assert results == [[7, -(2**31), -3], [0, 0, 1]]


LOOP = """g (int32 x, int32 n) => ({outputs}) {{
    going = Greater(n, zero)
    {outputs} = Loop(most, going, x, n) <
      body=b (int64 i, bool c, int32 a, int32 k) => ({results}) {{
        sum = Div(a, k)  left = Sub(k, one)  again = Greater(left, zero)  each = Neg(a) }}> }}"""
CONSTANTS = {"zero": np.int32(0), "one": np.int32(1), "most": np.int64(4)}


def test_the_data_may_end_a_loop_early(tmp_path):
    path = write(tmp_path, LOOP.format(outputs="y, m", results="again, sum, left"), **CONSTANTS)
    assert_matches_for_each(path, x=np.int32([5040] * 4), n=np.int32([0, 2, 4, 7]))


def test_the_body_may_end_a_loop_that_has_no_first_condition(tmp_path):
    text = LOOP.format(outputs="y, m", results="again, sum, left").replace(
        "most, going", 'most, ""'
    )
    path = write(tmp_path, text, **CONSTANTS)
    assert_matches_for_each(path, x=np.int32([5040] * 2), n=np.int32([2, 7]))


def test_a_loop_that_may_end_early_cannot_collect(tmp_path):
    text = LOOP.format(outputs="y, m, all", results="again, sum, left, each")
    with pytest.raises(tvm_ext.Error, match="number of results"):
        tvm_ext.load(write(tmp_path, text, **CONSTANTS))
