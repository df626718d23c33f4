"""Rebuilding without recursion, and reading a graph only when it has changed."""

import gc
import weakref

import numpy as np
import tvm
from tvm import relay

from tests.support import calls, module
from tvm_ext import transform
from tvm_ext.ir.graph import Graph, same
from tvm_ext.ir.mutator import Mutator


class SineForCosine(Mutator):
    def rebuild(self, node, inputs):
        return relay.sin(*inputs) if node.op == "cos" else super().rebuild(node, inputs)


def test_it_is_an_expr_mutator_that_outlasts_tvms_depth():
    y = relay.cos(relay.var("x", shape=(2,)))
    for _ in range(5000):
        y = relay.exp(y)
    mutator = SineForCosine()

    ops = [node.op for node in Graph(mutator.visit(y)).calls()]

    assert isinstance(mutator, relay.ExprMutator)
    assert ops == ["sin", *["exp"] * 5000]


def test_what_did_not_change_stays_the_same_object_and_shared():
    x = relay.var("x", shape=(2,))
    kept, changed = relay.exp(x), relay.cos(x)

    result = SineForCosine().visit(relay.Tuple([kept, changed, changed]))

    assert same(result.fields[0], kept)
    assert same(result.fields[1], result.fields[2])
    assert result.fields[1].op.name == "sin"


def graphs_read(monkeypatch):
    read, original = [], Graph.__init__

    def noting(graph, expr):
        read.append(weakref.ref(graph))
        original(graph, expr)

    monkeypatch.setattr(Graph, "__init__", noting)
    return read


def idle_passes():
    return [transform.Simplify(), transform.SinkLayoutTransforms(), transform.FoldConstants()]


def test_passes_that_change_nothing_read_the_graph_once(monkeypatch):
    mod = module(relay.exp(relay.var("x", shape=(2,)) + relay.const(np.float32([1, 2]))))
    read = graphs_read(monkeypatch)
    # A pass that another test still holds would share its last graph with these.
    monkeypatch.setattr("tvm_ext.ir.passes._LATEST", weakref.WeakValueDictionary())

    tvm.transform.Sequential(idle_passes())(mod)
    gc.collect()

    assert len(read) == 1
    assert read[0]() is None  # it would keep the module's weights alive


def test_a_change_is_read_by_the_next_pass(monkeypatch):
    mod = module(relay.exp(relay.reshape(relay.var("x", shape=(2,)), (2,))))
    read = graphs_read(monkeypatch)

    after = tvm.transform.Sequential(idle_passes())(mod)

    assert len(read) == 2
    assert [node.op for node in calls(after)] == ["exp"]
