import threading

import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.simplify.support import constants, ops
from tests.support import calls, case_module, cases, module
from tvm_ext import simplify
from tvm_ext.ir.depth import require_compilable_depth, require_rewritable_depth
from tvm_ext.ir.graph import Kind
from tvm_ext.simplify import FoldScales, Simplify
from tvm_ext.support import findings

x = relay.var("x", shape=(4, 6))


def chain(length):
    body = x
    for number in range(length):
        body = relay.cast(body, "float32") if number % 2 else relay.tanh(body)
    return tvm.IRModule({"main": relay.Function([x], body)})


@pytest.mark.parametrize("case", cases("simplify"))
def test_case(case):
    before = case_module(case)

    after = Simplify()(before)
    if case["setup"].get("optimize"):
        after = FoldScales()(after)

    weights = [node.inputs[1] for node in calls(after, "nn.conv2d")]
    counts = {
        "calls": len(ops(after)),
        "constants": len(constants(after)),
        "nonconstant_conv_weights": sum(node.kind is not Kind.CONSTANT for node in weights),
    }
    for key, bound in case["expect"].items():
        side, name = key.split("_", 1)
        assert counts[name] <= bound if side == "max" else counts[name] >= bound
    tvm_ext.assert_equivalent(before, after, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in simplify.__all__ if "Rule" not in name])
def test_a_pass_with_nothing_to_do_returns_the_same_function(name):
    before = module(relay.exp(x))

    assert tvm.get_global_func(f"tvm_ext.transform.{name}")()(before)["main"].same_as(
        before["main"]
    )


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ({"opt_level": 2}, ["tanh"]),
        ({"opt_level": 1}, ["tanh", "cast"]),
        ({"opt_level": 3, "disabled_pass": ["tvm_ext.transform.Simplify"]}, ["tanh", "cast"]),
        ({"disabled_pass": ["tvm_ext.transform.EliminateNoOps"]}, ["tanh", "cast"]),
    ],
)
def test_simplify_obeys_the_pass_context(context, expected):
    with tvm.transform.PassContext(**context):
        after = tvm.transform.Sequential([relay.transform.InferType(), Simplify()])(chain(2))

    assert ops(after) == expected


def test_simplify_reports_its_rewrites():
    heard = []
    with findings.listening(lambda *finding: heard.append(finding)):
        Simplify()(chain(4))

    assert heard == [("simplify", {"pass": "Simplify", "rewrites": {"DropIdentityCast": 2}})]


def test_a_chain_of_20000_operators_is_simplified_but_refused_for_compiling():
    before = chain(20_000)
    require_rewritable_depth(before)

    assert ops(Simplify()(before)) == ["tanh"] * 10_000
    with pytest.raises(tvm_ext.Error, match=r"20,000 levels deep.*ulimit -s"):
        require_compilable_depth(before)


def in_small_thread(work):
    """What `work` returns or raises on a stack of 512 KiB, which holds 448 levels."""
    outcome = []

    def run():
        try:
            outcome.append(work())
        except tvm_ext.Error as error:
            outcome.append(error)

    earlier = threading.stack_size(512 << 10)
    try:
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    finally:
        threading.stack_size(earlier)
    return outcome[0]


def test_depth_counts_through_calls_and_lets():
    mod = chain(250)
    callee, bound, data = (
        relay.GlobalVar("callee"),
        relay.var("bound"),
        relay.var("data", x.type_annotation),
    )
    body = relay.Let(bound, callee(data), callee(bound))
    twice = tvm.IRModule({callee: mod["main"], "main": relay.Function([data], body)})

    assert in_small_thread(lambda: require_compilable_depth(mod)) is None
    assert "only 448" in str(in_small_thread(lambda: require_compilable_depth(twice)))
