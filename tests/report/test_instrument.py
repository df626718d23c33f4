import gc
import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.ir.transform import PassContext, Sequential

import tvm_ext
from tests.report import graphs
from tests.support import calls, module, run
from tvm_ext import transform as T
from tvm_ext.report import page, tables

FIXTURE = Path(__file__).with_name("report_v1.json")


@pytest.fixture(scope="module")
def built():
    return graphs.built_report()


def recorded(passes, mod, **options):
    with PassContext(opt_level=3, instruments=[report := tvm_ext.Report(**options)]):
        result = Sequential(passes)(mod)
    return report, result


def replacing_pass(name, old, new):
    def replace(mod, _):
        return relay.fromtext(mod.astext().replace(old, new))

    return tvm.transform.module_pass(replace, opt_level=0, name=name)


def small():
    x = relay.var("x", shape=(4,))
    return module(relay.exp(relay.reshape(x, (4,))) + (relay.const(1.0) + relay.const(2.0)))


def test_a_build_reports_its_passes_graph_and_plan(built):
    data, optimized = built[0].to_dict(), tvm_ext.optimize(graphs.network())

    passes = {entry["name"].removeprefix("tvm_ext.transform."): entry for entry in data["passes"]}
    assert all(entry["name"].startswith("tvm_ext.") for entry in data["passes"])
    assert passes["Optimize"]["before"] == {"operators": 7, "constants": 3, "transforms": 0}
    assert passes["PackLayouts"]["depth"] == 1
    assert 0 < passes["PackLayouts"]["seconds"] < passes["Optimize"]["seconds"]
    assert len(data["transforms"]) == len(calls(optimized, "layout_transform")) > 0
    assert all(entry["reason"] for entry in data["transforms"])
    assert len(data["graph"]) == 1 + len(calls(optimized))
    assert data["memory"]["arena_bytes"] >= data["memory"]["lower_bound_bytes"] > 0
    assert any(graphs.HOSTILE in kernel["layers"] for kernel in data["kernels"])


def test_a_report_does_not_change_the_library(built):
    with PassContext(opt_level=3):
        plain = tvm_ext.build(graphs.network())
    assert plain.graph_json == built[1].graph_json


def test_stock_passes_are_counted_and_their_transforms_explained():
    x = relay.var("x", shape=(1, 32, 6, 6))
    mod = module(graphs.conv(graphs.named(relay.cumsum(graphs.conv(x, "a"), axis=1), "sums"), "b"))
    convert = relay.transform.ConvertLayout({"nn.conv2d": ["NHWC", "HWIO"]})

    report, result = recorded([convert, relay.transform.FoldConstant()], mod)

    data = report.to_dict()
    counts = {
        p["name"]: (p["before"]["transforms"], p["after"]["transforms"]) for p in data["passes"]
    }
    assert counts["ConvertLayout"] == (0, 6) and counts["FoldConstant"] == (6, 4)
    assert len(data["transforms"]) == len(calls(result, "layout_transform"))
    assert data["transforms"][1] == {
        "layer": "sums", "from": "NHWC", "to": "NCHW", "size_bytes": 4608,
        "reason": "nn.conv2d gives NHWC, and cumsum takes NCHW",
    }  # fmt: skip


def test_it_verifies_a_whole_stock_build():
    with PassContext(opt_level=3, instruments=[report := tvm_ext.Report(verify=True)]):
        library = relay.build(small(), "llvm")

    data = report.to_dict()
    assert {p["values"] for p in data["passes"] if p["name"] == "FoldConstant"} == {"same"}
    assert data["verification"] == {"first_change": None}
    assert not any(entry["name"].startswith("tir.") for entry in data["passes"])
    assert [entry["op"] for entry in data["graph"]] == ["input", "reshape", "exp", "add"]
    np.testing.assert_allclose(run(library, {"x": np.zeros(4, "float32")})[0], 4)


def test_regions_and_the_reasons_of_host_operators():
    report, _ = recorded([T.Partition([graphs.BACKEND])], graphs.network())

    data = report.to_dict()
    assert [region["target"] for region in data["regions"]] == [graphs.BACKEND]
    assert data["graph"][-1]["backend"] == graphs.BACKEND
    assert len(data["host_operators"]) == 6
    assert "Operators that stay on the host" in str(report)


def test_verify_names_the_first_pass_that_changes_values():
    passes = [
        T.Simplify(),
        replacing_pass("Bad", "exp", "tanh"),
        replacing_pass("Worse", "3f", "9f"),
    ]

    with pytest.warns(UserWarning, match="the pass Bad changes") as warned:
        report, _ = recorded(passes, small(), verify=True)

    data = report.to_dict()
    assert len(warned) == 1 and data["verification"]["first_change"]["pass"] == "Bad"
    assert [p["values"] for p in data["passes"][1:3]] == ["same", "changed"]
    assert "The first pass that changes values is Bad" in str(report)


def test_verify_says_what_it_could_not_check():
    report, _ = graphs.built_report(small(), verify=True)

    values = {entry["name"].split(".")[-1]: entry["values"] for entry in report.to_dict()["passes"]}
    assert values["Optimize"] == "same"
    assert values["SelectKernels"].startswith("not checked")

    nan = module(relay.log(relay.const(-2.0) + relay.reshape(relay.var("x", shape=(4,)), (4,))))
    report, _ = recorded([T.Simplify()], nan, verify=True)
    assert "NaN" in report.to_dict()["passes"][1]["values"]


def test_a_pass_that_raises_is_shown_and_listening_ends():
    def fail(mod, _):
        raise ValueError("no")

    report = tvm_ext.Report()
    with pytest.raises(ValueError, match="no"), PassContext(instruments=[report]):
        tvm.transform.module_pass(fail, opt_level=0, name="Failing")(small())
    T.Partition([graphs.BACKEND])(graphs.network())

    assert "raised" in str(report)
    assert report.to_dict()["regions"] == []


def test_passes_after_a_build_are_recorded():
    with PassContext(instruments=[report := tvm_ext.Report()]):
        tvm_ext.build(small())
        relay.transform.FoldConstant()(small())
    assert report.to_dict()["passes"][-1]["name"] == "FoldConstant"


def test_a_dropped_report_frees_its_modules():
    report, _ = recorded([T.Simplify()], small())
    recorder = weakref.ref(report._recorder)
    del report
    gc.collect()
    assert recorder() is None


def test_names_stay_text_in_a_terminal(built):
    graphs.add_times(built[0])
    text = str(built[0])
    assert "\x1b" not in text and "[bold]" in text


def test_an_empty_report_prints_and_saves(tmp_path):
    report = tvm_ext.Report()
    report.save(tmp_path / "r.HTML")
    assert "No pass has run" in str(report)
    with pytest.raises(tvm_ext.Error, match=r"\.html or \.json"):
        report.save(tmp_path / "r.txt")
    with pytest.raises(tvm_ext.Error, match="cannot write"):
        report.save(tmp_path / "missing" / "r.json")


def fields(data, path=""):
    if isinstance(data, dict):
        return {
            f
            for key, value in data.items()
            for f in {f"{path}.{key}"} | fields(value, f"{path}.{key}")
        }
    return {f for member in data for f in fields(member, path)} if isinstance(data, list) else set()


def test_version_1_still_renders_and_today_keeps_its_fields(built, tmp_path):
    old = json.loads(FIXTURE.read_text())
    built[0].save(tmp_path / "r.json")
    new = json.loads((tmp_path / "r.json").read_text())

    assert new == built[0].to_dict()
    assert new["version"] == old["version"] == 1
    assert fields(old) <= fields(new)
    assert page.document(old).count("<svg") == 3
    assert tables.kernel_table(old).rows[0][2].endswith(" ms")
