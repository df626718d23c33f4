"""Our ConvertLayout on every graph of TVM's own tests for its pass.

    python -m benchmarks.layout.tvm_tests TVM/tests/python/relay/test_pass_convert_op_layout.py

The tests run unchanged on TVM's pass, which shows that its result is the graph that they expect.
Ours gets the same module. It must keep the values, and leave no more transforms.
"""

import argparse
import copy
import os
from collections.abc import Mapping, Sequence
from unittest import mock

import numpy as np
import pytest
import tvm
from tvm import relay

from testbed.interpreter import interpret
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.ir.graph import Graph, Node
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import rewrite_functions, typed
from tvm_ext.layout import ConvertLayout
from tvm_ext.support.errors import summarize

_STOCK = relay.transform.ConvertLayout


def transforms(mod: tvm.IRModule) -> int:
    return len(Graph(mod["main"].body).calls("layout_transform", "transpose"))


def runnable(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
    """TVM's CPU kernels lack some of the layouts that its tests ask for; wrap those in NCHW."""
    if node.op == "relay.op.annotation.simulated_quantize":
        return relay.clip(inputs[0], -1, 1)  # its own kernel needs calibrated scales
    if node.op == "vision.roi_pool":
        x = relay.layout_transform(inputs[0], node.attrs["layout"], "NCHW")
        pooled = relay.vision.roi_pool(x, inputs[1], **node.attrs | {"layout": "NCHW"})
        return relay.layout_transform(pooled, "NCHW", node.attrs["layout"])
    if node.op not in ("nn.conv2d", "qnn.conv2d", "nn.conv2d_transpose", "qnn.conv2d_transpose"):
        return None
    attrs, transposed = node.attrs, "transpose" in node.op
    kernel = "IOHW" if transposed else "OIHW"
    x = relay.layout_transform(inputs[0], attrs["data_layout"], "NCHW")
    weight = relay.layout_transform(inputs[1], attrs["kernel_layout"], kernel)
    if node.op.startswith("qnn."):
        x, weight = (
            relay.cast(y, "int32") - zero for y, zero in zip((x, weight), inputs[2:4], strict=True)
        )
    changed = {"data_layout": "NCHW", "kernel_layout": kernel, "out_layout": ""}
    result = (relay.nn.conv2d_transpose if transposed else relay.nn.conv2d)(
        x, weight, **attrs | changed
    )
    return relay.layout_transform(result, "NCHW", attrs["out_layout"] or attrs["data_layout"])


def check_values(before: tvm.IRModule, after: tvm.IRModule) -> None:
    if tvm.ir.structural_equal(before, after):
        return
    # Small multiples of 1/4 add up exactly, and are positive as a variance or a box must be.
    inputs = {
        name: np.asarray(np.round(np.abs(x) * 4) / 4 if x.dtype.kind == "f" else x, x.dtype)
        for name, x in random_inputs(before).items()
    }
    if "rois" in inputs:
        inputs["rois"][:, 0] = 0
    want, got = (
        interpret(rewrite_functions(mod, lambda graph: rewrite(graph, runnable)), inputs)
        for mod in (before, after)
    )
    assert_close(want, got, rtol=1e-3, atol=1e-3 * max(float(np.abs(x).max()) for x in want))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test_file")
    path = parser.parse_args().test_file
    graphs: list[tuple[str, tvm.IRModule, tvm.IRModule, int]] = []

    def both(desired: Mapping[str, Sequence[str]]) -> tvm.transform.Pass:
        def run(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
            config = relay.transform.LayoutConfig
            with copy.copy(config.current) or config():
                ours = ConvertLayout(desired)(mod)
            theirs = tvm.transform.Sequential([_STOCK(desired)])(mod)
            name = os.environ["PYTEST_CURRENT_TEST"].split("::")[1].split()[0]
            graphs.append((name, typed(mod), ours, transforms(theirs)))
            return theirs

        return tvm.transform.module_pass(run, opt_level=0)

    with mock.patch.object(relay.transform, "ConvertLayout", both):
        status = pytest.main(
            [path, "-q", "--noconftest", "-p", "no:cacheprovider", "-p", "tvm.testing.plugin"]
        )
    passed = 0
    for name, before, after, expected in graphs:
        try:
            if transforms(after) > expected:
                raise ValueError(f"{transforms(after)} transforms, expected {expected}")
            check_values(before, after)
            passed += 1
        except Exception as error:
            print(f"{name}: {summarize(error)}", flush=True)
    ours, theirs = sum(transforms(graph[2]) for graph in graphs), sum(graph[3] for graph in graphs)
    print(f"{passed} of {len(graphs)} graphs pass; {ours} transforms where TVM leaves {theirs}")
    raise SystemExit(status or passed < len(graphs))


if __name__ == "__main__":
    main()
