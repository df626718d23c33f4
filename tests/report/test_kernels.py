"""Each kernel says whose it is, and TVM's say why."""

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.support import module
from tvm_ext.ir.kernel_call import left_to_tvm

SELECT = "tvm_ext.transform.SelectKernels"


def dense():
    return relay.nn.dense(relay.var("x", shape=(4, 16)), relay.const(np.eye(16, dtype="float32")))


def report_of(body, target="llvm", *, opt_level=3, off=(), **options):
    report = tvm_ext.Report()
    with tvm.transform.PassContext(opt_level, disabled_pass=off, instruments=[report]):
        tvm_ext.build(module(body), target, **options)
    return report


def origins(report):
    return [(kernel["by"], kernel["reason"]) for kernel in report.to_dict()["kernels"]]


def test_the_data_the_text_and_the_page_say_whose_and_why():
    report = report_of(left_to_tvm(relay.sort(dense()), "a <reason>"))

    assert origins(report) == [("tvm_ext", None), ("tvm", "a <reason>")]
    assert "a <reason>" in str(report)
    assert "a &lt;reason&gt;" in report._repr_html_() and ">tvm_ext</td>" in report._repr_html_()


@pytest.mark.parametrize("executor", ["graph", "aot"])
def test_a_region_is_its_back_ends(executor):
    x, zero = relay.var("x", shape=(1, 4, 4, 8), dtype="int8"), relay.const(0, "int32")
    scale = relay.const(0.5, "float32")
    body = relay.qnn.op.add(x, x, scale, zero, scale, zero, relay.const(1.0, "float32"), zero)

    report = report_of(
        relay.sort(body), backends=["ethos-u"], executor=relay.backend.Executor(executor)
    )

    assert [by for by, _ in origins(report)] == ["ethos-u", "tvm"]


@pytest.mark.parametrize("how", [{"off": [SELECT]}, {"opt_level": 1}])
def test_without_selection_every_kernel_says_so(how):
    found = origins(report_of(relay.sort(dense()), **how))

    assert len(found) == 2
    assert all(by == "tvm" and "SelectKernels is off" in reason for by, reason in found)


def test_what_legalisation_makes_has_the_reason_of_what_it_replaced():
    x = relay.var("x", shape=(2, 4, 8))
    one = relay.const(np.ones(4, "float32"))
    body = left_to_tvm(relay.nn.instance_norm(x, one, one), "mine")

    found = origins(report_of(body, opt_level=1))

    assert found and all("legalisation" in reason and "mine" in reason for _, reason in found)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"executor": relay.backend.Executor("aot")}, "the aot executor"),
        ({"executor": relay.backend.Executor("graph", {"link-params": True})}, "link-params"),
        ({"target": "c"}, "this target"),
    ],
)
def test_where_tvm_does_the_last_stage_that_is_the_reason(options, cause):
    report = report_of(relay.cumsum(dense()), **options)

    names = [kernel["name"] for kernel in report.to_dict()["kernels"]]
    assert "dense" in names[0] and "cumsum" in names[-1]
    assert set(origins(report)) == {("tvm", f"TVM does the whole last stage for {cause}")}
    assert cause in report._repr_html_()
