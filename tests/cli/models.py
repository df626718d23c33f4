"""Small model files for the commands to read."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

IMAGE, OFFSET = "image:0", "off/set=é"


def save(path, nodes, inputs, outputs, weights):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(*each) for each in inputs],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def write_onnx(path, *, batch=1, activation="Relu"):
    """Two inputs with awkward names, and two outputs."""
    weight = np.random.default_rng(0).normal(size=(16, 3, 3, 3)).astype("float32")
    nodes = [
        helper.make_node("Conv", [IMAGE, "w"], ["a"], name="first_conv"),
        helper.make_node(activation, ["a"], ["b"], name="activation"),
        helper.make_node("GlobalAveragePool", ["b"], ["pooled"], name="pool"),
        helper.make_node("Add", ["pooled", OFFSET], ["shifted"], name="shift"),
    ]
    inputs = [(IMAGE, TensorProto.FLOAT, (batch, 3, 8, 8)), (OFFSET, TensorProto.FLOAT, (1,))]
    return save(path, nodes, inputs, ["shifted", "b"], {"w": weight})


def write_lookup(path):
    """ONNX Runtime refuses an index outside the table's five rows."""
    table = np.arange(20, dtype="float32").reshape(5, 4)
    nodes = [helper.make_node("Gather", ["table", "ids"], ["rows"])]
    return save(path, nodes, [("ids", TensorProto.INT64, (64,))], ["rows"], {"table": table})


def write_relay(path):
    path.write_text(
        '#[version = "0.0.5"]\ndef @main(%x: Tensor[(2, 4), float32]) { nn.relu(%x) + 1f }\n'
    )
    return path


def arrays():
    image = np.random.default_rng(1).normal(size=(1, 3, 8, 8)).astype("float32")
    return {IMAGE: image, OFFSET: np.array([0.5], "float32")}
