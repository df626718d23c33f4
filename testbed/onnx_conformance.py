"""Judging one of ONNX's own operator tests, run through `tvm_ext.load` and `tvm_ext.build`."""

import enum
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

import tvm_ext
from tvm_ext.checking.comparison import difference
from tvm_ext.checking.running import run_library
from tvm_ext.ir.operators import NUMPY_DTYPES
from tvm_ext.support.errors import summarize

# The operands that say a shape or an axis, by their names in the operators' schemas.
SHAPE_OPERANDS = {
    *("axes", "axis", "block_shape", "depth", "ends", "image_shape", "K", "output_shape", "pads"),
    *("repeats", "roi", "scales", "shape", "size", "sizes", "split", "starts", "steps"),
}
RANDOM = re.compile(r"bernoulli|random|multinomial|training_dropout(?!_zero)")


class Outcome(enum.Enum):
    PASSED = "passed"
    REFUSED = "refused with tvm_ext.Error"
    WRONG = "wrong value"
    RAISED = "foreign error"
    DIED = "dead process"


def all_cases() -> list[TestCase]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return sorted(collect_testcases(), key=lambda case: case.name)


def is_ordinary(case: TestCase) -> bool:
    """Not random, not an expanded function, and with booleans, integers and IEEE floats only."""
    assert case.model
    graph = case.model.graph
    types = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
    plain = all(t and onnx.helper.tensor_dtype_to_np_dtype(t).name in NUMPY_DTYPES for t in types)
    return plain and "_expanded" not in case.name and not RANDOM.search(case.name)


def _array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def _shape_inputs(graph: onnx.GraphProto) -> set[str]:
    names = set()
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            names.update(node.input)
        elif onnx.defs.has(node.op_type, node.domain):
            formals = onnx.defs.get_schema(node.op_type, node.domain).inputs
            pairs = zip(formals, node.input, strict=False)
            names.update(name for formal, name in pairs if formal.name in SHAPE_OPERANDS)
    return names


def prepared(case: TestCase) -> tuple[onnx.ModelProto, dict[str, Any], list[Any]]:
    """The model with its shape, axis and scalar inputs constant; its other inputs; its results."""
    assert case.model and case.data_sets
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    given, expected = case.data_sets[0]
    fixed, inputs = _shape_inputs(model.graph), {}
    for info, value in zip(model.graph.input, map(_array, given), strict=True):
        if isinstance(value, np.ndarray) and (info.name in fixed or not value.ndim):
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
        else:
            inputs[info.name] = value
    return model, inputs, list(map(_array, expected))


def compute(model: onnx.ModelProto, inputs: dict[str, Any]) -> list[np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "case.onnx"))
        shapes = {name: x.shape for name, x in inputs.items() if getattr(x, "size", 0)}
        mod, params = tvm_ext.load(path, shapes=shapes)
    return run_library(tvm_ext.build(mod, params=params), inputs)


def judge(case: TestCase) -> tuple[Outcome, str]:
    model, inputs, expected = prepared(case)
    try:
        actual = compute(model, inputs)
    except tvm_ext.Error as error:
        return Outcome.REFUSED, str(error).partition("case.onnx: ")[2] or str(error)
    except Exception as error:
        return Outcome.RAISED, summarize(error)

    def tolerance(want: np.ndarray) -> np.ndarray | float:
        if want.dtype.kind != "f":
            return 0.0
        # The suite's results for float16 carry the rounding of every intermediate step.
        slack = 4 * float(np.finfo(want.dtype).eps)
        return max(case.atol, slack) + max(case.rtol, slack) * np.abs(want.astype(float))

    found = difference(expected, actual, tolerance)
    return (Outcome.WRONG, found) if found else (Outcome.PASSED, "")
