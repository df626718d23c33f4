import numpy as np
import tvm
from tvm import relay

from tests.support import module
from tvm_ext.ir.graph import Graph, Kind, TensorType, constant, read_type, same
from tvm_ext.ir.kernel_call import KernelCall
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import graph_pass, retyped


def relu_to_abs(graph):
    return rewrite(graph, lambda node, new: relay.abs(new[0]) if node.op == "nn.relu" else None)


def test_shared_nodes_are_read_once_and_know_their_users():
    y = relay.exp(relay.var("x", shape=(2, 3)))
    graph = Graph(module(relay.sum(y + y, axis=1))["main"].body)

    assert [node.op for node in graph.nodes] == [None, "exp", "add", "sum"]
    assert graph.nodes[1].users == [graph.nodes[2]] * 2
    assert graph.result.type == TensorType((2,), "float32")
    assert graph.result.attrs["axis"] == (1,)


def test_an_idle_rewrite_returns_the_same_expression():
    body = module(relay.exp(relay.var("x", shape=(2,))))["main"].body
    assert same(rewrite(Graph(body), lambda *_: None), body)


def test_a_deep_chain_needs_no_recursion():
    y = relay.var("x", shape=(2,))
    for _ in range(5000):
        y = relay.nn.relu(y)
    assert len(Graph(relu_to_abs(Graph(y))).calls("abs")) == 5000


def test_a_pass_reaches_into_let_and_if_and_leaves_its_input_alone():
    text = """#[version = "0.0.5"]
    def @main(%x: Tensor[(2), float32], %c: bool) {
      let %y = OP(%x);
      if (%c) { OP(%y) } else { %y }
    }"""
    before = relay.fromtext(text.replace("OP", "nn.relu"))
    after = graph_pass("Test", relu_to_abs)(before)

    tvm.ir.assert_structural_equal(after, relay.fromtext(text.replace("OP", "abs")))
    tvm.ir.assert_structural_equal(before, relay.fromtext(text.replace("OP", "nn.relu")))


def test_constants_keep_their_dtype_and_rank():
    for value in (np.array(2**40), np.array([True, False]), np.eye(2).T):
        node = Graph(constant(value)).result
        assert node.kind is Kind.CONSTANT
        np.testing.assert_array_equal(node.value, value, strict=True)


def test_a_kernel_call_is_typed_and_read_back():
    function = tvm.tir.PrimFunc([], tvm.tir.Evaluate(0))
    call = KernelCall("k", function, TensorType((3,), "int8"), (0,), ("conv/1",))
    node = Graph(module(call.on([relay.var("x", shape=(2,))]))["main"].body).result
    assert KernelCall.of(node) == call


def test_types_that_are_read_again_are_told_apart():
    named_like_a_number = tvm.tir.SizeVar("7", "int32")
    for _ in range(2):
        assert read_type(relay.TensorType((7, 2), "int8")) == TensorType((7, 2), "int8")
        assert read_type(relay.TensorType((2, 7), "int8")) == TensorType((2, 7), "int8")
        assert read_type(relay.TensorType((7, 2), "uint8")) == TensorType((7, 2), "uint8")
        assert read_type(relay.TensorType((named_like_a_number, 2), "int8")) is None


def test_types_are_inferred_again_only_after_a_change():
    mod = retyped(module(relay.exp(relay.var("x", shape=(2, 3)))))
    again = retyped(mod)
    assert same(again["main"], mod["main"]) and not same(again, mod)

    mod["main"] = relay.Function(mod["main"].params, relay.sum(mod["main"].body, axis=1))
    assert read_type(retyped(mod)["main"].body.checked_type) == TensorType((2,), "float32")
