"""Convolution -> operator -> convolution, for every family of rules and every pair of layouts.

    python -m benchmarks.layout_sweep [--channels 32] [--to NCHW8c ...]

Checks the values against the untouched module and counts the variants with an inner transform.
"""

import argparse
from itertools import product

import numpy as np
import tvm
from tvm import relay

from benchmarks.layout_interpreter import interpret
from benchmarks.layout_variants import FAMILIES, Build, Image
from tvm_ext.checking.equivalence import assert_close
from tvm_ext.ir.graph import Graph
from tvm_ext.ir.modules import random_inputs
from tvm_ext.ir.passes import typed
from tvm_ext.layout import ConvertLayout
from tvm_ext.support import stock
from tvm_ext.support.errors import summarize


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
        return [relay.create_executor("graph", mod).evaluate()(**inputs).numpy()]


def _inner(mod: tvm.IRModule) -> int:
    """The transforms and transposes that lie between the first convolution and the last."""
    nodes = Graph(mod["main"].body).calls()
    first, last = (number for number, node in enumerate(nodes) if "conv2d" in str(node.op))
    return sum(node.op in ("layout_transform", "transpose") for node in nodes[first:last])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, default=32, help="a multiple of 4, above 16")
    parser.add_argument("--written", nargs="+", default=["NHWC", "NCHW"])
    parser.add_argument("--to", nargs="+", default=["plain", "NCHW4c", "NCHW8c", "NCHW16c"])
    parser.add_argument("--compile", action="store_true", help="build each result with stock TVM")
    options = parser.parse_args()
    failed = False
    for written, target in product(options.written, options.to):
        image = Image(written, options.channels)
        target = {"NHWC": "NCHW", "NCHW": "NHWC"}[written] if target == "plain" else target
        convert = ConvertLayout({"nn.conv2d": [target, "default"]})
        variants = [variant for family in FAMILIES for variant in family(image)]
        broken, faults = [], 0
        for name, build in variants:
            before = sandwich(image, build)
            try:
                if not check(before, convert(before), compiled=options.compile):
                    broken.append(name)
            except Exception as error:
                print(f"  {name}: {summarize(error)}")
                faults += 1
        kept = 1 - (len(broken) + faults) / len(variants)
        print(f"{written} -> {target}: {len(variants)} variants, {faults} wrong or crashed")
        print(f"  {kept:.0%} without an inner transform; the rest: {', '.join(broken)}", flush=True)
        failed = failed or faults > 0
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
