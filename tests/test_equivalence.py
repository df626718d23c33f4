import contextlib

import numpy as np
import pytest
from tvm import relay

from tests.support import case_module, cases, module
from tvm_ext import Error, assert_equivalent
from tvm_ext.checking.comparison import assert_close, difference
from tvm_ext.checking.unoptimised import evaluate

X = relay.var("x", shape=(2, 3))


def test_equal_functions_pass():
    assert_equivalent(module(X + X), module(X * relay.const(2.0)))


def test_the_first_differing_output_is_named():
    with pytest.raises(Error, match="output 1 differs"):
        assert_equivalent(module(relay.Tuple([X, X])), module(relay.Tuple([X, relay.abs(X)])))


def test_an_all_nan_reference_is_refused():
    nan = module(relay.sqrt(X - relay.const(5.0)))
    with pytest.raises(Error, match="all NaN"):
        assert_equivalent(nan, nan)


def test_integers_must_be_equal():
    large = relay.var("x", shape=(4,), dtype="int32") + relay.const(10**6)
    with pytest.raises(Error, match="differs"):
        assert_equivalent(module(large), module(large + relay.const(1)))


def test_a_wrong_input_name_or_weight_is_an_error():
    with pytest.raises(Error, match="takes \\['x'\\]"):
        assert_equivalent(module(X), module(X), inputs={"y": np.zeros((2, 3), "float32")})
    with pytest.raises(Error, match="float64"):
        assert_equivalent(module(X), module(X), params={"x": np.zeros((2, 3))})


def test_the_reference_does_not_inherit_stock_miscompiles():
    (case,) = [c.values[0] for c in cases() if c.id == "simp_cast_int8_uint8_int32"]
    x = np.arange(-4, 4, dtype="int8")
    (result,) = evaluate(case_module(case), {"x": x})
    np.testing.assert_array_equal(result, x.astype("uint8").astype("int32"))


@pytest.mark.parametrize(
    ("want", "got", "same"),
    [
        ([100.0, 0.0], [100.0, 0.09], True),
        ([100.0, 0.0], [100.0, 0.11], False),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], True),
        ([np.inf, 1.0], [np.inf, 2.0], False),
        ([np.inf, 1.0], [-np.inf, 1.0], False),
        ([np.nan, 1.0], [0.0, 1.0], False),
        ([0.0, 1.0], [np.nan, 1.0], False),
        ([2**62], [2**62 + 1], False),
        (2**62, 2**62 + 1, False),
        ([True], [False], False),
        ([1.0], [[1.0]], False),
        ([1.0], [1], False),
        ([], [], True),
    ],
)
def test_what_reordering_explains(want, got, same):
    assert (difference([np.array(want)], [np.array(got)]) is None) == same


def test_closeness_is_numpys():
    rng = np.random.default_rng(0)
    values = [0, 1e-4, 2e-4, 1, 1.0005, 1.002, -1, 3e38, -3e38, np.inf, -np.inf, np.nan]
    for pair in rng.choice(np.float32(values), (500, 2)):
        want, got = (np.float32([x, 1]) for x in pair)
        close = np.allclose(got.astype(float), want, rtol=1e-3, atol=1.5e-4, equal_nan=True)
        with contextlib.nullcontext() if close else pytest.raises(Error):
            assert_close([want], [got], rtol=1e-3, atol=1.5e-4)
