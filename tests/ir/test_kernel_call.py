import pytest
import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph
from tvm_ext.ir.kernel_call import left_to_tvm, reason_for_tvm


def fused(expr):
    mod = relay.transform.InferType()(tvm.IRModule.from_expr(expr))
    return relay.transform.FuseOps(3)(mod)


@pytest.mark.parametrize("layer", ["", "conv/1"])
def test_a_reason_survives_fusion_and_changes_nothing_else(layer):
    span = tvm.ir.Span(tvm.ir.SourceName(layer), 0, 0, 0, 0) if layer else None
    plain = relay.Call(relay.op.get("sin"), [relay.var("x", shape=(4,))], span=span)

    mod = fused(relay.cos(left_to_tvm(plain, "no kernel")))

    tvm.ir.assert_structural_equal(mod, fused(relay.cos(plain)))
    sin, cos = Graph(mod["main"].body.op.body).calls()
    assert (sin.layer, reason_for_tvm(sin.expr)) == (layer, "no kernel")
    assert reason_for_tvm(cos.expr) is None


def test_the_first_reason_stays():
    call = left_to_tvm(relay.sin(relay.var("x", shape=(4,))), "first")

    assert reason_for_tvm(left_to_tvm(call, "second")) == "first"
