"""Each operator that is left to TVM carries the reason."""

import numpy as np
import pytest
import tvm
from tvm import relay

from tests.kernels.graphs import Maker, kinds, select
from tests.support import module
from tvm_ext.ir.graph import Graph, constant
from tvm_ext.ir.kernel_call import OP, reason_for_tvm
from tvm_ext.kernels import Cpu, SelectKernels

MUSL = "llvm -mtriple=x86_64-linux-musl -mcpu=haswell"
x = Maker().input


def reasons(mod):
    calls = Graph(mod["main"].body).calls()
    return {node.op: reason_for_tvm(node.expr) for node in calls if node.op != OP}


def integer_dense(data, weight):
    return relay.nn.dense(data, weight, out_dtype="int32")


def packed_pool(pool, dtype="float32", **attrs):
    return pool(x(1, 2, 9, 9, 8, dtype=dtype), (2, 2), layout="NCHW8c", **attrs)


CASES = {
    "topk on int32 has no kernel of ours": relay.topk(x(9, dtype="int32"), 2, ret_type="values"),
    "its integer weights are computed": integer_dense(x(4, 8, dtype="int8"), x(4, 8, dtype="int8")),
    "its inputs or weights do not fit int16": integer_dense(
        x(4, 8, dtype="int32"), constant(np.ones((4, 8)), "int32")
    ),
    "float64 has no kernel of ours": relay.exp(x(4, dtype="float64")),
    "float16 has no kernel of ours": packed_pool(relay.nn.max_pool2d, "float16"),
    "sort has no kernel of ours": relay.sort(x(4)),
    "divide on int32 has no kernel of ours": x(4, dtype="int32") / x(4, dtype="int32"),
    "nn.max_pool2d into int16 has no kernel of ours": packed_pool(relay.nn.max_pool2d, "int16"),
    "power with these operands has no kernel of ours": relay.power(x(4), x(4)),
    "its condition is neither a comparison nor a constant": relay.where(
        x(4, dtype="bool"), x(4), x(4)
    ),
    "its channels are not packed in blocks of 8": relay.nn.max_pool2d(x(1, 3, 8, 8), (2, 2)),
    "it averages a dilated window": packed_pool(relay.nn.avg_pool2d, dilation=(2, 2)),
    "its windows differ in size": relay.nn.adaptive_avg_pool2d(x(1, 3, 7, 7), (3, 3)),
    "it leaves its elements in order": relay.split(x(4, 4), 2)[1],
    "strides cannot describe the order in which it reads its input": relay.take(
        x(4, 4), constant([3, 0, 1], "int32"), axis=0
    ),
    "it has an empty tensor": relay.exp(x(0, 4)),
    "its shapes are not fixed": relay.exp(x(relay.Any(), 4)),
    "its scratch does not fit 64 KiB of stack": relay.nn.dense(x(2, 4096), x(8, 4096)),
}


@pytest.mark.parametrize("reason", CASES)
def test_the_reason_names_the_obstacle(reason):
    selected = SelectKernels(Cpu.of(tvm.target.Target(MUSL)))(module(CASES[reason]))

    ((op, found),) = reasons(selected).items()
    assert found.startswith(op) and found.removeprefix(f"{op}: ") == reason


def test_only_what_is_left_has_a_reason():
    make = Maker()
    selected = select(module(relay.sort(relay.nn.dense(make.input(4, 8), make.weight(8, 8)))))

    assert kinds(selected) == ["dense"]
    assert reasons(selected) == {"sort": "sort has no kernel of ours"}
