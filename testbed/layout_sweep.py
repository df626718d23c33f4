"""Convolution -> operator -> convolution: whether a layout gets through, with the same values."""

import numpy as np
import tvm
from tvm import relay

from testbed.interpreter import interpret
from testbed.layout_variants import Build, Image
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.running import run_library
from tvm_ext.ir.graph import Graph
from tvm_ext.ir.passes import typed
from tvm_ext.support import stock


def sandwich(image: Image, build: Build) -> tvm.IRModule:
    x = relay.var("x", shape=image.shape)
    body = image.convolve(build(image.convolve(x)))
    return typed(tvm.IRModule.from_expr(relay.Function([x], body)))


def check(before: tvm.IRModule, after: tvm.IRModule, *, compiled: bool = False) -> bool:
    """Raise if the values differ; say whether the layout holds between the convolutions."""
    inputs = {"x": np.round(random_inputs(before)["x"] * 8) / 8}
    actual = (_build_and_run if compiled else interpret)(after, inputs)
    assert_close(interpret(before, inputs), actual, rtol=1e-3, atol=1e-3)
    return _inner(after) <= _inner(before)


def _build_and_run(mod: tvm.IRModule, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    context = tvm.transform.PassContext(
        opt_level=3, disabled_pass=stock.UNSAFE_PASSES, config=stock.SAFE_CONFIG
    )
    with context, stock.quiet_and_offline():
        return run_library(relay.build(mod, "llvm"), inputs)


def _inner(mod: tvm.IRModule) -> int:
    """The transforms and transposes that lie between the first convolution and the last."""
    nodes = Graph(mod["main"].body).calls()
    first, last = (number for number, node in enumerate(nodes) if "conv2d" in str(node.op))
    return sum(node.op in ("layout_transform", "transpose") for node in nodes[first:last])
