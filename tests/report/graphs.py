"""A small network whose layer names try to be markup."""

import numpy as np
import tvm
from tvm import relay

import tvm_ext
from tests.support import module
from tvm_ext.support import findings

HOSTILE = '<script>document.title="x"</script><img src=x>"[bold]\x1b[2J'
BACKEND = "report_test_npu"

tvm.ir.register_op_attr("tanh", f"target.{BACKEND}", lambda _: True)


def named(call, name):
    return relay.Call(
        call.op, call.args, call.attrs, None, relay.Span(relay.SourceName(name), 0, 0, 0, 0)
    )


def conv(x, name, seed=0):
    weight = np.random.default_rng(seed).normal(0, 0.1, (32, 32, 3, 3)).astype("float32")
    return named(
        relay.nn.conv2d(x, relay.const(weight), padding=1, channels=32, kernel_size=3), name
    )


def network():
    x = relay.var("x", shape=(1, 32, 6, 6))
    first = relay.nn.relu(relay.nn.relu(conv(x, HOSTILE)))
    return module(relay.tanh(conv(conv(first, "second", 1), "third", 2) + first))


def built_report(mod=None, **options):
    with tvm.transform.PassContext(opt_level=3, instruments=[report := tvm_ext.Report(**options)]):
        library = tvm_ext.build(network() if mod is None else mod)
    return report, library


def add_times(report):
    kernels = report.to_dict()["kernels"]
    with tvm.transform.PassContext(instruments=[report]):
        times = [{**kernel, "seconds": (1 + n) * 1e-4} for n, kernel in enumerate(kernels)]
        findings.publish("kernel_times", times)
