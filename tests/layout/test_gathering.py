"""`optimize` moves channels across blocks without unpacking them."""

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from testbed import layout_census, layout_graphs
from testbed.interpreter import interpret
from tests.support import calls, module, run
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.ir.graph import constant
from tvm_ext.layout import GatherChannels, PackLayouts
from tvm_ext.support import findings

IMAGE = (3, 5)


def conv(x, inputs, outputs, seed=0):
    weight = np.random.default_rng(seed).uniform(-0.3, 0.3, (outputs, inputs, 1, 1))
    return relay.nn.conv2d(x, constant(weight, "float32"))


def shuffled(pieces, channels, batch):
    groups = relay.reshape(relay.concatenate(pieces, 1), (batch, len(pieces), channels, *IMAGE))
    return relay.reshape(relay.transpose(groups, (0, 2, 1, 3, 4)), (batch, -1, *IMAGE))


def shuffle_net(half, units=3, batch=2):
    x = relay.var("x", shape=(batch, 3, *IMAGE))
    y = shuffled([conv(x, 3, half, seed) for seed in (1, 2)], half, batch)
    for unit in range(units):
        kept, changed = relay.split(y, 2, axis=1)
        y = shuffled([kept, relay.sigmoid(conv(changed, half, half, unit))], half, batch)
    return module(conv(y, 2 * half, 32))


def test_a_shuffle_net_stays_packed_and_still_gets_our_kernels():
    before = shuffle_net(29, units=2)
    inputs = random_inputs(before)

    after = tvm_ext.optimize(before)

    assert layout_census.census(after).transforms == 1  # of the result
    layout_graphs.check_values(before, after)
    kernels = []
    for mod in before, after:
        found = {}
        with findings.listening(found.__setitem__):
            library = tvm_ext.build(mod)
        kernels.append(len(found["nodes"]))
        assert_close(interpret(before, inputs), run(library, inputs), rtol=1e-4, atol=1e-5)
    assert kernels[0] == kernels[1]


@pytest.mark.parametrize("seed", range(6))
def test_random_joins_and_slices_keep_their_bits(seed):
    random = np.random.default_rng(seed)
    x, widths = relay.var("x", shape=(1 + seed % 2, 3, *IMAGE)), random.integers(1, 6, 3) * 2 + 3
    joined = relay.concatenate([conv(x, 3, int(n), i) for i, n in enumerate(widths)], 1)
    padded = relay.nn.pad(joined, ((0, 0), (seed % 3, 1), (0, 0), (0, 0)))
    picked = range(int(random.integers(3)), int(widths.sum()), 1 + seed // 3)
    part = relay.strided_slice(padded, [picked.start], [picked.stop], [picked.step], axes=[1])
    before = PackLayouts(4)(module(conv(part, len(picked), 8)))

    after = GatherChannels(4)(before)

    assert len(calls(after, "take")) == layout_census.census(after).transforms == 1
    inputs = random_inputs(before)
    np.testing.assert_array_equal(interpret(before, inputs), interpret(after, inputs))
    tvm.ir.assert_structural_equal(GatherChannels(4)(after), after)


def test_a_chain_that_is_needed_unpacked_anyway_stays():
    x = relay.var("x", shape=(1, 3, *IMAGE))
    y = shuffled([conv(x, 3, 7, seed) for seed in (1, 2)], 7, 1)
    before = PackLayouts(4)(module(relay.Tuple([conv(y, 14, 8), relay.cumsum(y, 1)])))
    assert not calls(GatherChannels(4)(before), "take")


def test_the_pass_can_be_turned_off():
    with tvm.transform.PassContext(disabled_pass=["tvm_ext.transform.GatherChannels"]):
        assert not calls(tvm_ext.optimize(shuffle_net(29, units=1)), "take")
