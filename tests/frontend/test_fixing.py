"""Inputs that are made constants as a model is read."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import tvm_ext
from tests.cli.models import save, write_relay
from tests.frontend.tflite_files import Writer
from tvm_ext.checking.inputs import input_types
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.frontend.fixing import parse_value
from tvm_ext.ir.fixed_inputs import models_inputs


def write_steered(path):
    """A flag chooses between results of different shapes, and an input gives one of those."""

    def branch(node):
        result = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)
        return helper.make_graph([node], "branch", [], [result])

    reshaped = branch(helper.make_node("Reshape", ["x", "to"], ["a"]))
    scaled = branch(helper.make_node("Mul", ["x", "gain"], ["b"]))
    nodes = [helper.make_node("If", ["flag"], ["y"], then_branch=reshaped, else_branch=scaled)]
    inputs = [
        ("flag", TensorProto.BOOL, (1,)),
        ("x", TensorProto.FLOAT, (2, 3)),
        ("to", TensorProto.INT64, ("rank",)),
        ("gain", TensorProto.FLOAT, (3,)),
    ]
    return save(path, nodes, inputs, ["y"], {})


def test_fixed_inputs_choose_branches_and_shapes(tmp_path):
    path, x = write_steered(tmp_path / "m.onnx"), np.arange(6, dtype="float32").reshape(2, 3)
    for flag, expected in ((True, x.reshape(3, 1, 2)), (0, x * 0.5)):
        mod, _ = tvm_ext.load(path, fix={"flag": flag, "to": [3, 1, 2], "gain": 0.5})

        assert list(input_types(mod)) == ["x"]
        np.testing.assert_array_equal(evaluate(mod, {"x": x})[0], expected, strict=True)
        whole = models_inputs(mod["main"], {"x": x})
        assert [(name, a.dtype.name, a.shape) for name, a in whole.items()] == [
            *(("flag", "bool", (1,)), ("x", "float32", (2, 3))),
            *(("to", "int64", (3,)), ("gain", "float32", (3,))),
        ]


def test_a_flat_list_fills_an_input_of_relay_text(tmp_path):
    mod, _ = tvm_ext.load(write_relay(tmp_path / "m.rly"), fix={"x": range(-4, 4)})
    assert evaluate(mod, {})[0].tolist() == [[1, 1, 1, 1], [1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("fix", "words"),
    [
        ({"flags": 1}, 'no input "flags" to fix'),
        ({"flag": 2}, "bool, which cannot hold 2"),
        ({"to": [1.5, 4]}, "int64, which cannot hold 1.5"),
        ({"gain": 1e300}, "float32, which cannot hold"),
        ({"gain": [1, 2]}, r"shape \[3\], and its value \[2\]"),
        ({"gain": "loud"}, "cannot be 'loud'"),
        ({"to": 6}, "has free dimensions"),
    ],
)
def test_a_wrong_value_is_named(tmp_path, fix, words):
    with pytest.raises(tvm_ext.Error, match=words):
        tvm_ext.load(write_steered(tmp_path / "m.onnx"), fix={"flag": 1, "to": [6], **fix})


def test_values_on_the_command_line():
    texts = {"16000": 16000, " True": True, "-1e-3": -0.001, "1, 2": [1, 2], "[7]": [7], "[]": []}
    texts[str(2**62 + 1)] = 2**62 + 1
    assert [repr(parse_value(text)) for text in texts] == list(map(repr, texts.values()))
    for wrong in ("", "yes", "1;2", "[1"):
        with pytest.raises(tvm_ext.Error, match="is no value"):
            parse_value(wrong)


def test_a_tflite_input_becomes_a_constant(tmp_path):
    m = Writer()
    x, axes = m.input((2, 3), name="x"), m.input((2,), "int32", name="axes")
    m.op("TRANSPOSE", [x, axes])
    mod, _ = tvm_ext.load(m.save(tmp_path), fix={"axes": [1, 0]})

    values = np.arange(6, dtype="float32").reshape(2, 3)
    assert list(input_types(mod)) == ["x"]
    np.testing.assert_array_equal(evaluate(mod, {"x": values})[0], values.T)
