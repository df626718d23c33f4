"""The builder: the types that it states are TVM's, and what it folds is what would be computed."""

import numpy as np
import pytest
import tvm
from tvm import relay

from tvm_ext import Error
from tvm_ext.ir.builder import Tensor, building, elementwise, emit, round_half_even, where
from tvm_ext.ir.graph import DYNAMIC, Graph, TensorType
from tvm_ext.ir.operators import evaluate_call
from tvm_ext.ir.passes import typed

DATA = np.arange(-12, 12, dtype="float32").reshape(2, 3, 1, 4) / 2
KEEP = np.array([True, False, True, False])
# Each with what NumPy makes of the same data.
CASES = {
    "reshape": (lambda x: x.reshape(6, -1), DATA.reshape(6, 4)),
    "transpose": (lambda x: x.transpose(3, 0, 2, 1), DATA.transpose(3, 0, 2, 1)),
    "unit transpose": (lambda x: x.moveaxis(2, 0), np.moveaxis(DATA, 2, 0)),
    "sliced": (lambda x: x.sliced({1: slice(1, 3), 3: slice(None, 0, -2)}), DATA[:, 1:, :, :0:-2]),
    "flip": (lambda x: x.flip(0, -1), DATA[::-1, :, :, ::-1]),
    "resize": (
        lambda x: x.resize([2, 3, 1, 2], [0, 1, 0, 0]),
        np.pad(DATA[:, 1:, :, :2], [(0, 0), (0, 1), (0, 0), (0, 0)]),
    ),
    "masked": (lambda x: x.masked(KEEP, 7), np.where(KEEP, DATA, 7)),
    "saturated": (lambda x: (x * 40).saturated("int8"), (DATA * 40).clip(-128, 127).astype("int8")),
    "broadcast": (lambda x: 1 - x * np.ones((5, 1)), 1 - DATA * np.ones((5, 1), "float32")),
    "comparison": (lambda x: abs(x) > 2, abs(DATA) > 2),
    "where": (lambda x: where(x < 0, -x, 3), np.where(DATA < 0, -DATA, 3)),
    "halves": (round_half_even, DATA.round()),
    "inferred": (lambda x: emit(relay.sum, x, 1), DATA.sum(1)),
}


def variable(*dims):
    shape = [relay.Any() if extent == DYNAMIC else extent for extent in dims]
    return Tensor(relay.var("x", shape=shape), dims, "float32")


def graph_of(tensor):
    return Graph(typed(tvm.IRModule.from_expr(tensor.expr))["main"].body)


@pytest.mark.parametrize("name", CASES)
def test_constants_fold_and_variables_compute_the_same(name):
    build, wanted = CASES[name]
    np.testing.assert_array_equal(build(Tensor.of(DATA)).array, wanted, strict=True)

    built = build(variable(*DATA.shape))
    graph, values = graph_of(built), {}
    for node in graph.nodes:
        if node.op:
            operands = [values[source] for source in node.inputs]
            values[node] = evaluate_call(node.op, node.attrs, operands, node.type)
        else:
            values[node] = DATA if isinstance(node.expr, relay.Var) else node.value
    assert graph.result.type == TensorType(built.dims, built.dtype)
    np.testing.assert_array_equal(values[graph.result], wanted, strict=True)


def test_reshapes_collapse():
    x = variable(2, 6)
    assert x.reshape(12).reshape(3, 4).reshape(2, 6) is x
    assert len(graph_of(x.reshape(12).reshape(3, 4)).calls()) == 1


def test_arithmetic_blows_no_constant_up():
    assert (Tensor.of(np.ones((1000, 1))) + np.ones(1000)).array is None


def test_a_dynamic_extent_is_carried_along():
    x = (variable(DYNAMIC, 4) + np.ones(4)).transpose(1, 0).astype("int32")
    assert (x.dims, x.reshape(-1).dims) == ((4, DYNAMIC), (DYNAMIC,))
    with pytest.raises(Error, match="depends on the data"):
        x.flip(0)


def test_a_late_reshape_keeps_the_span_that_it_was_made_under():
    seen = []
    with building(relay.Span(tvm.ir.SourceName("layer"), 0, 0, 0, 0), seen.append):
        y = elementwise("exp", variable(2, 3)).reshape(6)
    assert [node.layer for node in graph_of(y).calls()] == ["layer", "layer"]
    assert y in seen


def test_operands_are_checked():
    x = variable(2, 3)
    with pytest.raises(Error, match=r"Incompatible shapes: \(2, 3\) and \(2,\)"):
        x + np.ones(2)
    with pytest.raises(Error, match="cannot be reshaped"):
        x.reshape(4, -1)
    with pytest.raises(Error, match="operand is missing"):
        elementwise("add", x, None)
