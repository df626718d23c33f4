import numpy as np
import pytest
from tvm import relay

import tvm_ext
from tests.kernels.graphs import TARGETS, kinds, select
from tests.support import module, run

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45]


@pytest.mark.parametrize("seed", range(3))
def test_top_k_is_a_stable_sort_with_nan_last(seed):
    rng, inputs, outputs, expected = np.random.default_rng(seed), {}, [], []
    for dtype, shape, axis, count in (
        ("float32", (3, 200), -1, 37),
        ("float32", (2, 19, 3), 1, 19),
        ("uint8", (300, 2), 0, 16),
        ("int16", (50,), 0, 1),
    ):
        x = rng.integers(-40, 40, shape).astype(dtype)
        if dtype == "float32":
            x.flat[rng.choice(x.size, 14, replace=False)] = SPECIAL * 2
        name, ascends = f"x{len(inputs)}", bool((seed + len(inputs)) % 2)
        inputs[name] = x
        outputs += relay.topk(
            relay.var(name, shape=shape, dtype=dtype), count, axis, "both", ascends, "int64"
        )
        keys = np.nan_to_num(x.astype("float64"), nan=2e40, posinf=1e40, neginf=-1e40)
        order = np.argsort(keys if ascends else -keys, axis, kind="stable").take(range(count), axis)
        expected += [np.take_along_axis(x, order, axis), order]
    mod, target = module(relay.Tuple(outputs)), TARGETS[seed % len(TARGETS)]
    assert kinds(select(mod, target)) == ["top"] * 8
    for got, wanted in zip(run(tvm_ext.build(mod, target), inputs), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
