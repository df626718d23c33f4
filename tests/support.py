"""What tests of several stages share."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib import graph_executor

from tvm_ext.ir.graph import Graph, read_type
from tvm_ext.ir.modules import bind, random_array

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
CASES = ROOT / "tests" / "cases"


def unavailable(reason):
    """Skip on a developer's machine; in CI everything must be there."""
    (pytest.fail if os.environ.get("TVM_EXT_TEST_EVERYTHING") else pytest.skip)(reason)


def shared(relative):
    path = SHARED / relative
    if not path.exists():
        unavailable(f"{relative} is not in the folder 'shared' beside the checkout")
    return path


def module(body):
    function = relay.Function(relay.analysis.free_vars(body), body)
    return relay.transform.InferType()(tvm.IRModule.from_expr(function))


def calls(mod, *ops):
    return Graph(mod["main"].body).calls(*ops)


def run(library, inputs):
    executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
    executor.run(**inputs)
    return [executor.get_output(i).numpy() for i in range(executor.get_num_outputs())]


def cases(area=None):
    listed = json.loads((CASES / "cases.json").read_text())
    return [pytest.param(case, id=case["name"]) for case in listed if area in (None, case["area"])]


def case_module(case):
    """The case's program, with its weights bound."""
    mod = relay.transform.InferType()(relay.fromtext((CASES / f"{case['name']}.rly").read_text()))
    rng = np.random.default_rng(0)
    types = {var.name_hint: read_type(var.checked_type) for var in mod["main"].params}
    weights = {name: random_array(types[name], rng) for name in case["weights"]}
    for first, *others in case["setup"].get("equal_weights", []):
        for name in others:
            weights[name] = weights[first].view(types[name].dtype).reshape(types[name].shape)
    for name in case["setup"].get("positive_weights", []):
        weights[name] = np.abs(weights[name])
    return relay.transform.InferType()(bind(mod, weights))
