"""Seeded random graphs: checks that they keep their values, and how the passes' time scales.

python -m benchmarks.layout.graphs --seeds 500
"""

import argparse

import numpy as np
import tvm
from tvm import relay

from benchmarks.passes.timing import cpu_seconds
from testbed.layout_graphs import check_packing, check_sinking, random_graph
from tvm_ext.ir.graph import constant
from tvm_ext.ir.passes import typed
from tvm_ext.layout import ConvertLayout, PackLayouts, SinkLayoutTransforms


def residual_network(operators: int, *, transposes: bool) -> tvm.IRModule:
    """Blocks of ten operators, whose residual sums tie the whole graph into one problem."""
    x = y = relay.var("x", shape=(1, 8, 8, 16))
    weight, bias = (constant(np.ones(shape), "float32") for shape in ((16, 16, 1, 1), (16,)))
    for _ in range(operators // 10):
        z = relay.transpose(y, (0, 3, 1, 2))
        z = relay.nn.conv2d(z, weight) if not transposes else relay.tanh(z)
        z = relay.nn.relu(relay.nn.bias_add(z, bias))
        z = z * relay.sigmoid(relay.mean(z, [2, 3], keepdims=True))
        y = relay.clip(y + relay.transpose(z, (0, 2, 3, 1)), 0, 6)
    return typed(tvm.IRModule.from_expr(relay.Function([x], y)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--sizes", type=int, nargs="*", default=[1000, 10000])
    options = parser.parse_args()
    for seed in range(options.seeds):
        try:
            check_sinking(random_graph(seed, convolutions=False))
            check_packing(random_graph(seed, convolutions=True))
        except Exception as error:
            raise SystemExit(f"seed {seed}: {error!r}") from error
    print(f"{2 * options.seeds} random graphs keep their values")
    passes = {
        "SinkLayoutTransforms": SinkLayoutTransforms(),
        "ConvertLayout": ConvertLayout({"nn.conv2d": ["NCHW8c", "default"]}),
        "PackLayouts": PackLayouts(8),
    }
    for name, run in passes.items():
        for size in options.sizes:
            mod = residual_network(size, transposes=name == "SinkLayoutTransforms")
            print(f"{name}, {size} operators: {cpu_seconds(run, mod):.2f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
