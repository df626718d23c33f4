"""Checking many small rewrites against one compiled reference."""

import functools

import numpy as np
import tvm
from tvm import relay

from tests.support import calls, module
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.graph import Graph, Kind
from tvm_ext.ir.operators import evaluate_call


def ops(mod):
    return [node.op for node in calls(mod)]


def constants(mod, name="main"):
    return [node for node in Graph(mod[name].body).nodes if node.kind is Kind.CONSTANT]


def interpret(mod, inputs):
    """The flattened results by `evaluate_call`, which test_numpy_ops holds to TVM's."""
    values = {}
    for node in Graph(mod["main"].body).nodes:
        arguments = [values[source] for source in node.inputs]
        if node.kind is Kind.VAR:
            values[node] = inputs[node.expr.name_hint]
        elif node.kind is Kind.CONSTANT:
            values[node] = node.value
        elif node.kind is Kind.TUPLE:
            values[node] = tuple(arguments)
        elif node.kind is Kind.ITEM:
            values[node] = arguments[0][node.index]
        else:
            values[node] = evaluate_call(node.op, node.attrs, arguments, node.type)
            assert values[node] is not None, node
    return list(_flatten(values[node]))


def _flatten(value):
    if isinstance(value, tuple):
        for member in value:
            yield from _flatten(member)
    else:
        yield value


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_array_equal(got, want)
    if want.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(want) & (want == 0))


class Examples:
    """Named tensor expressions, each with the operators that a pass should leave of it."""

    def __init__(self, transform, table):
        self.transform, self.table = transform, table
        self.names = list(table)

    def before(self, name):
        return module(self.table[name][0])

    def check_structure(self, name):
        before = self.before(name)
        text = before.astext()
        after = self.transform(before)
        expected = self.table[name][1]
        assert ops(after) == (ops(before) if expected is STAYS else expected)
        assert before.astext() == text
        tvm.ir.assert_structural_equal(self.transform(after), after)

    def values(self, name):
        """One example's result before and after, both computed by TVM."""
        return [results[self.names.index(name)] for results in self._results]

    @functools.cached_property
    def _results(self):
        parts = [self.before(name)["main"] for name in self.names]
        inputs = {var.name_hint: var for part in parts for var in part.params}

        def run(functions):
            bodies = [
                relay.bind(f.body, {var: inputs[var.name_hint] for var in f.params})
                for f in functions
            ]
            main = relay.Function(list(inputs.values()), relay.Tuple(bodies))
            mod = tvm.IRModule.from_expr(main)
            return evaluate(mod, random_inputs(mod))

        return run(parts), run(self.transform(self.before(name))["main"] for name in self.names)


STAYS = object()  # a near miss
