"""What tests of several stages share."""

import json
import os

import numpy as np
import pytest
import tvm
from tvm import relay

from testbed.shared_files import ROOT, SHARED
from tvm_ext.checking.inputs import random_array
from tvm_ext.checking.running import run_library
from tvm_ext.ir.graph import Graph, read_type
from tvm_ext.ir.modules import bind

CASES = ROOT / "tests" / "cases"

run = run_library


def unavailable(reason):
    """Skip on a developer's machine; in CI everything must be there."""
    (pytest.fail if os.environ.get("TVM_EXT_TEST_EVERYTHING") else pytest.skip)(reason)


def shared(relative):
    path = SHARED / relative
    if not path.exists():
        unavailable(f"{relative} is not in ../shared. Get it with: python -m testbed.fetch")
    return path


def module(body):
    function = relay.Function(relay.analysis.free_vars(body), body)
    return relay.transform.InferType()(tvm.IRModule.from_expr(function))


def calls(mod, *ops):
    return Graph(mod["main"].body).calls(*ops)


def within(tolerance, steps=0):
    """Floats may differ by `tolerance` of the output's largest value, and integers by `steps`."""
    return lambda want: tolerance * abs(want).max() if want.dtype.kind == "f" else steps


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
