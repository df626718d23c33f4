"""Rules for operators that users define."""

import numpy as np
import pytest
import tvm
from tvm import relay, te, topi

import tvm_ext
from testbed.layout_graphs import check_values
from tests.support import calls, module
from tvm_ext.ir.graph import constant
from tvm_ext.layout import SinkLayoutTransforms, register_layout_rule


def define(name, compute):
    relay.op.op.register(name)
    op = relay.op.get(name)
    op.set_num_inputs(-1)
    op.set_attrs_type_key("DictAttrs")
    op.add_type_rel(name, lambda types, attrs: types[0])
    relay.op.register_pattern(name, relay.op.OpPattern.INJECTIVE)
    relay.op.op.register_compute(name, lambda attrs, inputs, _: [compute(attrs, *inputs)])
    relay.op.op.register_injective_schedule(name)
    return lambda *args, **attrs: relay.Call(op, args, tvm.ir.make_node("DictAttrs", **attrs))


def look_up(attrs, x, table):
    return te.compute(x.shape, lambda *i: table[(x[i] > 0).astype("int32")])


def mirror(attrs, x):
    return topi.flip(x, [c for c in str(attrs["format"]) if c.isalpha()].index("W"))


hypot = define("test_layout.hypot", lambda attrs, x, y: topi.sqrt(x * x + y * y))
flip = define("test_layout.flip", lambda attrs, x: topi.flip(x, int(attrs["along"])))
table = define("test_layout.table", look_up)
mirrored = define("test_layout.mirror", mirror)


@pytest.mark.parametrize(
    "build, options, transforms_left",
    [
        (lambda x: hypot(x, constant(np.arange(8).reshape(8, 1, 1), "float32")), {}, 0),
        (lambda x: hypot(x, x), {"packed": False}, 2),
        (lambda x: flip(x, along=-1), {"axis_attrs": ["along"]}, 0),
        (lambda x: flip(x, along=1), {"axis_attrs": ["along"]}, 2),
        (lambda x: table(x, constant([3, 4], "float32")), {"plain_inputs": [1]}, 0),
        (lambda x: mirrored(x, format="NCHW"), {"layout_attr": "format"}, 0),
    ],
)
def test_a_rule_lets_the_layout_through(build, options, transforms_left):
    call = build(relay.layout_transform(relay.var("x", shape=(1, 2, 3, 5, 4)), "NCHW4c", "NCHW"))
    before = module(relay.layout_transform(call, "NCHW", "NCHW4c"))
    register_layout_rule(call.op.name, **options)

    after = SinkLayoutTransforms()(before)

    assert len(calls(after, "layout_transform")) == transforms_left
    check_values(before, after)


def test_errors_name_the_fault():
    with pytest.raises(tvm_ext.Error, match='no operator "mine"'):
        register_layout_rule("mine")
    with pytest.raises(tvm_ext.Error, match="built-in"):
        register_layout_rule("sum")
    register_layout_rule("test_layout.flip", axis_attrs=["axis"])
    with pytest.raises(tvm_ext.Error, match=r'"axis".*along'):
        SinkLayoutTransforms()(module(flip(relay.transpose(relay.var("x", shape=(2, 3))), along=0)))
