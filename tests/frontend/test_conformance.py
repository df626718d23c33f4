"""ONNX's own operator tests and schemas. benchmarks.conformance.onnx_nodes runs all the tests."""

import contextlib
import random
from collections import defaultdict

import numpy as np
import onnx
import pytest

import tvm_ext
from testbed.interpreter import interpret
from testbed.onnx_conformance import Outcome, all_cases, is_ordinary, judge, prepared
from tests.frontend.onnx_classical import ESTIMATORS, FEATURES, INPUTS
from tests.frontend.onnx_files import floats, write, write_lines
from tests.support import within
from tvm_ext.checking.comparison import difference
from tvm_ext.checking.peers import run_onnx_runtime
from tvm_ext.frontend.from_onnx import operators
from tvm_ext.frontend.from_onnx.inert import is_inert
from tvm_ext.frontend.from_onnx.node import Node

X = floats(1, 2, 2, 3) + np.float32([0, 0, 2])  # each row has a positive sum
SUMMING = "body=b (float[3] s, float[3] r) => (t, u) { t = Add(s, r)  u = Identity(t) }"
# Attributes that ONNX's tests do not have, most in versions that no runtime reads any more.
UNTESTED_BY_ONNX = [
    *(
        (6, f"{op}<broadcast=1, axis=1>(x, two)", function(X, np.float32([[[1]], [[2]]])))
        for op, function in {
            "Add": np.add,
            "Div": np.divide,
            "Equal": np.equal,
            "Greater": np.greater,
            "Less": np.less,
            "Mul": np.multiply,
            "Pow": np.power,
            "Sub": np.subtract,
        }.items()
    ),
    *(
        (6, f"{op}<broadcast=1, axis=1>(signs, flags)", function(X > 0, [[[True]], [[False]]]))
        for op, function in {
            "And": np.logical_and,
            "Or": np.logical_or,
            "Xor": np.logical_xor,
        }.items()
    ),
    (1, "Pad<paddings=[0, 0, 0, 1, 0, 0, 0, 0], value=2.0>(x)", np.insert(X, 0, 2, 3)),
    (1, "Reshape<shape=[0, -1]>(x)", X.reshape(1, -1)),
    (1, "Upsample<height_scale=2.0, width_scale=1.0>(x)", X.repeat(2, 2)),
    (1, "GlobalLpPool<p=1.0>(x)", abs(X).sum((2, 3), keepdims=True)),
    (6, "Dropout<is_test=1, ratio=0.3>(x)", X),
    (
        6,
        "BatchNormalization<is_test=1, epsilon=0.0>(x, two, zeros, zeros, ones)",
        X * [[[1]], [[2]]],
    ),
    (7, "Upsample<scales=[1.0, 1.0, 1.0, 2.0]>(x)", X.repeat(2, 3)),
    (
        8,
        f'2:Scan<num_scan_inputs=1, directions=[1], {SUMMING}>("", start, rows)',
        X[:, 0, ::-1].cumsum(1),
    ),
    (9, "Slice<starts=[1], ends=[2], axes=[3]>(x)", X[..., 1:2]),
    *(
        (11, f"Reduce{kind}<axes=[3], keepdims=0>(x)", expected)
        for kind, expected in {
            "L1": abs(X).sum(3),
            "L2": np.linalg.norm(X, axis=3),
            "LogSum": np.log(X.sum(3)),
            "LogSumExp": np.log(np.exp(X).sum(3)),
            "Mean": X.mean(3),
            "Sum": X.sum(3),
            "SumSquare": (X * X).sum(3),
        }.items()
    ),
    (9, "2:TopK<k=3>(x)", np.argsort(-X)),
    (10, "Clip<min=0.1, max=0.2>(x)", X.clip(0.1, 0.2)),
]
KNOWN_TO_THE_RUNTIME = """g (float[1,2,2,3] x, bool flag) => (a, b, c, d, e, f, g, h, i) {
    a = Constant<value=float[1,5] {0, 0, 0, 2, 1}>()
    b = MaxRoiPool<pooled_shape=[1, 2], spatial_scale=0.5>(x, a)
    c = If(flag) <then_branch=t () => (p) { p = Neg(x) }, else_branch=e () => (q) { q = Abs(x) }>
    d = Squeeze<axes=[0]>(x)
    s = SplitToSequence<axis=1, keepdims=0>(x)
    e = ConcatFromSequence<axis=3, new_axis=1>(s)
    m = Flatten(x)
    f = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(m)
    g = ai.onnx.ml.Normalizer<norm="L1">(m)
    h = ai.onnx.ml.Imputer<replaced_value_float=0.0, imputed_value_floats=[7.0]>(a)
    n = Cast<to=7>(a)
    i = ai.onnx.ml.Imputer<replaced_value_int64=2, imputed_value_int64s=[7]>(n) }"""


@pytest.fixture(scope="module")
def ordinary():
    return [case for case in all_cases() if is_ordinary(case)]


def test_a_sample_passes_or_is_refused(ordinary):
    cases = random.Random(0).sample(ordinary, 40)
    verdicts = {case.name: judge(case) for case in cases}
    failed = {name: v for name, v in verdicts.items() if v[0] is not Outcome.PASSED}
    assert all(outcome is Outcome.REFUSED for outcome, _ in failed.values()), failed
    assert len(failed) <= 0.1 * len(cases), failed


def converted_attributes():
    """By operator, of all versions. The standard's own definitions read theirs."""
    attributes = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        found = operators.find(schema.domain, schema.name, {schema.domain: schema.since_version})
        if not isinstance(found, str) and found.converter:
            attributes[schema.name] |= {
                a for a in schema.attributes if not is_inert(schema.name, a)
            }
    return attributes


def test_each_attribute_of_the_standard_is_read(ordinary, tmp_path, monkeypatch):
    """A converter that reads one honours or refuses it. `load` itself checks other domains."""
    unread = converted_attributes()

    def noting(method):
        def read(node, name, *default):
            unread[node.op].discard(name)
            return method(node, name, *default)

        return read

    for name in ("get", "__getitem__"):
        monkeypatch.setattr(Node, name, noting(getattr(Node, name)))

    inputs = {"x": X, "signs": X > 0, "rows": X[:, 0], "start": np.zeros((1, 3), "float32")}
    weights = {"two": np.float32([1, 2]), "flags": [True, False]}
    weights |= {"zeros": np.float32([0, 0]), "ones": np.float32([1, 1])}
    for opset, line, expected in UNTESTED_BY_ONNX:
        mod, _ = tvm_ext.load(write_lines(tmp_path, [line], inputs, opset, **weights)[0])
        np.testing.assert_allclose(interpret(mod, inputs)[-1], expected, 1e-5, err_msg=line)
    path, inputs = write(tmp_path, KNOWN_TO_THE_RUNTIME, 11), {"x": X, "flag": np.array(False)}
    results = interpret(tvm_ext.load(path)[0], inputs)
    assert not difference(run_onnx_runtime(path, inputs), results, within(1e-5))
    tvm_ext.load(write_lines(tmp_path, ESTIMATORS + FEATURES, INPUTS, ml=4)[0])
    for case in ordinary:
        if any(unread[node.op_type] for node in case.model.graph.node):
            onnx.save(prepared(case)[0], path := tmp_path / "case.onnx")
            with contextlib.suppress(tvm_ext.Error):
                tvm_ext.load(path)
    left = sorted(f"{op}.{name}" for op, names in unread.items() for name in names)
    assert not left, " ".join(left)
