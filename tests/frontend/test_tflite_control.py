"""Signatures, subgraphs and variables of TFLite files, against LiteRT."""

import numpy as np
import pytest

import tvm_ext
from tests.frontend.tflite_files import Writer, assert_matches_litert, compiled
from tests.frontend.tflite_models import body
from tests.support import calls
from tvm_ext.checking.peers import run_litert
from tvm_ext.cli.arguments import parse
from tvm_ext.cli.main import run_command


def signed(*keys):
    m = Writer()
    for number, (key, name) in enumerate(zip(keys, ("ADD", "SUB", "DIV"), strict=False)):
        if number:
            m.subgraph()
        m.op("NEG", [m.op(name, [m.input((2,)), m.input((2,))], options=name.title())])
        m.sign(key)
    return m


def test_the_signature_chooses_the_subgraph_for_us_and_for_litert(tmp_path):
    path = signed("encode", "serving_default", "decode").save(tmp_path)
    inputs = {"t0": np.float32([6, 8]), "t1": np.float32([2, 4])}
    for key, operator in [("encode", "add"), (None, "subtract"), ("decode", "divide")]:
        assert calls(tvm_ext.load(path, signature=key)[0])[0].op == operator
        expected = getattr(np, operator)(*inputs.values())
        found = run_litert(path.read_bytes(), inputs, signature=key)
        np.testing.assert_array_equal(found, [expected, -expected])


def test_compile_checks_the_chosen_signature(tmp_path, capfd):
    path = signed("encode", "decode").save(tmp_path)
    words = ["compile", str(path), "-o", str(tmp_path / "m.so"), "--signature", "decode"]
    assert run_command(parse(words)) == 0
    assert "Checked against LiteRT" in "".join(capfd.readouterr())


def test_a_signature_is_never_guessed(tmp_path):
    path = signed("encode", "decode").save(tmp_path)
    with pytest.raises(tvm_ext.Error, match=r'several signatures: "encode", "decode".*--signature'):
        tvm_ext.load(path)
    with pytest.raises(tvm_ext.Error, match=r'no signature "train".*"encode", "decode"'):
        tvm_ext.load(path, signature="train")
    assert calls(tvm_ext.load(signed("encode").save(tmp_path))[0])[0].op == "add"


def branches(m):
    a, b, guard = m.input((3,), "int32"), m.input((3,), "int32"), m.input((1,), "bool")
    with m.callee() as dividing:
        x, y = m.input((3,), "int32"), m.input((3,), "int32")
        for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
            m.op(name, [x, y], "int32", options="Div" if name == "DIV" else None)
        m.op("ABS", [y], "int32")
        m.op("GATHER", [x, m.graph.outputs.pop()], "int32", options="Gather")
    with m.callee() as other:
        x, y = m.input((3,), "int32"), m.input((3,), "int32")
        for name in ("Add", "Sub", "Mul", "Add"):
            m.op(name.upper(), [x, y], "int32", options=name)
    taken = {"thenSubgraphIndex": dividing, "elseSubgraphIndex": other}
    for condition in (guard, m.const([False], "bool")):
        m.op("IF", [condition, a, b], "int32", options="If", count=4, **taken)


@pytest.mark.parametrize(
    ("a", "b", "guard"),
    [([7, -7, 5], [2, -1, -2], True), ([1, -(2**31), 3], [0, -1, 10**9], False)],
)
def test_an_untaken_branch_does_not_trap(a, b, guard, tmp_path):
    branches(m := Writer())
    assert_matches_litert(m.save(tmp_path), inputs=[np.int32(a), np.int32(b), np.array([guard])])


def case(m):
    operands = [m.input((), "int32"), m.input(()), m.input(())]
    numbers = [body(m, name) for name in ("ADD", "MUL", "MAXIMUM")]
    m.op("STABLEHLO_CASE", operands, options="StablehloCase", branchSubgraphIndices=numbers)


def test_a_case_out_of_range_takes_the_last_branch(tmp_path):
    case(m := Writer())
    executor = compiled(m.save(tmp_path))
    for index, expected in [(0, 7), (1, 12), (2, 4), (-1, 4), (9, 4)]:
        executor.run(
            t0=np.array(index, "int32"), t1=np.array(3, "float32"), t2=np.array(4, "float32")
        )
        assert executor.get_output(0).numpy() == expected


def loop(m, counter=None):
    x = m.input((2, 3))
    with m.callee() as condition:
        count, _ = m.input((), "int32"), m.input((2, 3))
        m.op("LESS", [count, m.const(3)], "bool")
    with m.callee() as decomposition:
        m.op("TANH", [m.input((2, 3))])
    with m.callee() as body:
        count, state = m.input((), "int32"), m.input((2, 3))
        m.op("ADD", [count, m.const(1)], "int32", options="Add")
        m.op("MUL", [state, m.weights(3)], options="Mul")
    fields = {"options": "While", "condSubgraphIndex": condition, "bodySubgraphIndex": body}
    m.op("WHILE", [m.const(0) if counter is None else counter, x], ["int32", "float32"], **fields)
    fields = {"decompositionSubgraphIndex": decomposition, "compositeAttributes": [0, 0, 1]}
    m.op("STABLEHLO_COMPOSITE", [x], options="StableHLOComposite", **fields)
    m.graph.operators[-1].builtinOptions2.name = "example.tanh"


def variables(m, carries_state=False):
    def handle(name, container=""):
        m.op("VAR_HANDLE", [], "resource", None, "VarHandle", container=container, sharedName=name)
        return m.graph.outputs.pop()

    with m.callee() as initializer:
        m.op("ASSIGN_VARIABLE", [handle("weight"), m.weights(2, 3)], [])
    m.op("CALL_ONCE", [], [], options="CallOnce", initSubgraphIndex=initializer)
    weight = m.op("READ_VARIABLE", [handle("weight")])
    m.graph.tensors[weight].shape = [2, 3]
    total = m.op("ADD", [m.input((2, 3)), weight], options="Add")
    for scratch in handle("weight" if carries_state else "scratch"), handle("weight", "other"):
        m.op("ASSIGN_VARIABLE", [scratch, total], [])
        m.op("READ_VARIABLE", [scratch])


def test_loops_calls_and_variables(tmp_path):
    loop(m := Writer())
    variables(m)
    assert_matches_litert(m.save(tmp_path))


def test_what_a_flat_graph_cannot_do_is_refused(tmp_path):
    loop(m := Writer(), m.input((), "int32"))
    with pytest.raises(tvm_ext.Error, match="a loop whose length depends on the data"):
        tvm_ext.load(m.save(tmp_path))
    variables(m := Writer(), carries_state=True)
    with pytest.raises(tvm_ext.Error, match="carries state to the next run"):
        tvm_ext.load(m.save(tmp_path))
