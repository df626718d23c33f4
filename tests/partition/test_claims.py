"""In `optimize`, a user's back end sees the operators that it was written for."""

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.relay.dataflow_pattern import is_op, is_tuple_get_item, wildcard
from tvm.relay.op.contrib.register import register_pattern_table

import tvm_ext
from testbed.partition_graphs import regions, target
from tests.support import calls, module
from tvm_ext.ir.composites import operators
from tvm_ext.ir.graph import Graph


def weight(*shape):
    return relay.const(np.random.default_rng(sum(shape)).uniform(1, 2, shape).astype("float32"))


def network():
    y = relay.nn.conv2d(relay.var("x", shape=(1, 4, 6, 6)), weight(4, 4, 1, 1), kernel_size=1)
    y = relay.nn.batch_norm(y, *(weight(4) * weight(1) for _ in range(4)))[0]
    return module(relay.sin(relay.nn.dropout(y)))


def offloaded(*backends, mod=None, **context):
    """The operators of each region, after checking the values."""
    mod = mod or network()
    with tvm.transform.PassContext(opt_level=3, **context):
        after = tvm_ext.optimize(mod, "llvm", backends=backends)
    tvm_ext.assert_equivalent(mod, after)
    assert all(call.op or isinstance(call.expr.op, relay.GlobalVar) for call in calls(after))
    return [[n.op for c in Graph(f.body).calls() for n in operators(c)] for f in regions(after)]


_NORMALIZED = is_op("nn.batch_norm")(is_op("nn.conv2d")(None), *(wildcard() for _ in range(4)))
register_pattern_table("conv_bn", lambda: [("conv_bn.both", is_tuple_get_item(_NORMALIZED, 0))])


def test_a_pattern_with_batch_norm():
    assert offloaded("conv_bn") == [["nn.conv2d", "nn.batch_norm"]]


def test_operators_that_we_would_remove():
    assert offloaded(target("nn.batch_norm", "nn.dropout")) == [["nn.batch_norm", "nn.dropout"]]


def test_a_lone_layer_still_takes_in_the_batch_norm_and_constants_are_folded():
    assert offloaded(target("nn.conv2d", "add", "multiply")) == [["nn.conv2d", "add"]]


def test_an_earlier_target_keeps_its_priority():
    assert offloaded(target("nn.conv2d"), "conv_bn") == [["nn.conv2d"]]


@pytest.mark.parametrize("backend", ["conv_bn", target("nn.batch_norm")])
def test_nothing_stays_claimed_without_partitioning(backend):
    assert offloaded(backend, disabled_pass=["tvm_ext.transform.Partition"]) == []
