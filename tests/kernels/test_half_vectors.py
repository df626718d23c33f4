import numpy as np
import pytest
from tvm import relay

import tvm_ext
from tests.kernels.graphs import HOST, Checked, Maker, select
from tests.support import module, run
from tvm_ext.kernels.kernel import schedules_of

AVX512 = "llvm -mcpu=skylake-avx512"
needs_avx512 = pytest.mark.skipif(HOST.lanes != 16, reason="only AVX-512 folds a vector")


def layers(make):
    image = relay.transpose(make.input(1, 13, 21, 3), (0, 3, 1, 2))
    x = relay.nn.relu(make.conv(image, 3, 24, 3, padding=1))
    odd = relay.sigmoid(make.conv(x, 24, 37, (1, 3), padding=(0, 1)))
    return [make.conv(odd, 37, 72), relay.nn.dense(make.input(9, 35), make.weight(21, 35))]


def folding(outputs):
    found = []
    select(
        module(relay.Tuple(outputs)), AVX512, lambda k: found.append(getattr(k, "contraction", 0))
    )
    return [c.product.folds for c in found if c]


def test_results_fold_that_end_in_half_a_vector():
    make = Maker()
    assert folding(layers(make)) == [True] * 4
    full = relay.nn.dense(make.input(9, 35), make.weight(25, 35))
    planar = make.conv(make.input(1, 3, 9, 9), 3, 24, 3)
    assert folding([full, planar]) == [False, False]


def test_outputs_whose_weights_happen_to_be_zero_are_not_taken_for_padding():
    weight = np.ones((32, 16, 3, 1), "float32") * (np.arange(32) < 24)[:, None, None, None]
    x = relay.transpose(Maker().input(1, 5, 5, 16), (0, 3, 1, 2))
    assert folding([relay.nn.conv2d(x, relay.const(weight))]) == [False]


@needs_avx512
@pytest.mark.parametrize("seed", range(2))
def test_any_schedule_gives_the_same_values(seed):
    make = Maker(seed)
    Checked(layers(make)).on(None, lambda k: make.choose(*schedules_of(k)[: 1 + 20 * seed]))


@needs_avx512
def test_an_infinity_stays_one_in_a_step_without_a_partner():
    x, weight = np.ones((4, 17), "float32"), np.full((8, 17), 0.3, "float32")
    x[1, 16], x[2, 3] = np.inf, -np.inf
    y = relay.nn.dense(relay.var("x", shape=x.shape), relay.const(weight))
    np.testing.assert_allclose(run(tvm_ext.build(module(y)), {"x": x})[0], x @ weight.T, rtol=1e-6)
