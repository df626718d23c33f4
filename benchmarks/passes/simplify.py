"""What simplifying does to a model, and how its cost grows.

    python -m benchmarks.passes.simplify effect MODEL [--shape NAME=1,128 ...]
    python -m benchmarks.passes.simplify scaling

Times are CPU seconds. Each row is measured in a new process, so no row finds another's caches.
"""

import argparse
import itertools
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relay
from tvm.relay.dataflow_pattern import DFPatternCallback, is_op, wildcard

import tvm_ext
from tvm_ext.frontend import parse_shape
from tvm_ext.ir.graph import Graph, Kind, constant
from tvm_ext.ir.passes import PREFIX
from tvm_ext.simplify import DeduplicateConstants, Simplify

Shapes = dict[str, tuple[int, ...]]

# The pass that a row runs first, and those that it turns off inside `build`.
VARIANTS: dict[str, tuple[Callable[[], tvm.transform.Pass], list[str]]] = {
    "as imported": (relay.transform.InferType, ["Simplify"]),
    "DeduplicateConstants alone": (DeduplicateConstants, ["Simplify"]),
    "Simplify without it": (Simplify, ["DeduplicateConstants"]),
    "Simplify": (Simplify, []),
}


def effect(model: Path, shapes: Shapes, variant: str) -> str:
    first, disabled = VARIANTS[variant]
    start = time.process_time()
    mod, params = tvm_ext.load(model, shapes=shapes or None)
    with tvm.transform.PassContext(3, disabled_pass=[PREFIX + name for name in disabled]):
        mod = first()(mod)
        library = tvm_ext.build(mod, params=params)
    seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as folder:
        library.export_library(path := f"{folder}/model.so")
        library_bytes = Path(path).stat().st_size
    graph = Graph(mod["main"].body)
    sizes = [node.tensor.size_bytes for node in graph.nodes if node.kind is Kind.CONSTANT]
    counts = (len(graph.calls()), len(sizes), sum(sizes), library_bytes)
    return f"| {variant} | {' | '.join(f'{count:,}' for count in counts)} | {seconds:.1f} |"


def chain(operators: int) -> tvm.IRModule:
    """Residual blocks of five operators: one repeats another, and two cancel."""
    body = data = relay.var("data", shape=(8, 16))
    for _ in range(operators // 5):
        body = relay.tanh(relay.transpose(relay.transpose(body))) + relay.tanh(body)
    return tvm.IRModule({"main": relay.Function([data], body)})


class Rename(DFPatternCallback):
    """One unary operator for another, where its input is a sum."""

    def __init__(self, old: str, new: str) -> None:
        super().__init__(require_type=True)
        self.pattern, self._new = is_op(old)(wildcard() + wildcard()), relay.op.get(new)

    def callback(self, pre: relay.Call, post: relay.Call, node_map: tvm.ir.Map) -> relay.Expr:
        return relay.Call(self._new, post.args)


def with_ten_rules(mod: tvm.IRModule) -> tvm.IRModule:
    """Each rule matches in every block, on what the rule before it has made."""
    names = ["tanh", "sin", "cos", "exp", "erf", "sigmoid", "atan", "sinh", "cosh", "floor", "ceil"]
    return Simplify(rules=[Rename(*pair) for pair in itertools.pairwise(names)])(mod)


WORK: dict[str, Callable[[tvm.IRModule], object]] = {
    "Simplify": lambda mod: Simplify()(mod),
    "Simplify, ten rules of the user's": with_ten_rules,
    "build": tvm_ext.build,
}


def layers(weight_mib: int) -> tvm.IRModule:
    """Sixteen scaled 1x1 convolutions, whose width gives the weights that size."""
    width = round((weight_mib * 2**20 / 16 / 4) ** 0.5 / 16) * 16
    rng = np.random.default_rng(0)
    body = data = relay.var("data", shape=(1, width, 4, 4))
    for _ in range(16):
        weight, scale = (rng.random((width, *rest), "float32") for rest in ((width, 1, 1), (1, 1)))
        body = relay.nn.relu(relay.nn.conv2d(body, constant(weight)) * constant(scale))
    return tvm.IRModule({"main": relay.Function([data], body)})


def cost(make: Callable[[int], tvm.IRModule], size: int, work: str) -> tuple[float, float]:
    """CPU seconds, and the peak of this process in MiB, the module included."""
    mod = make(size)
    start = time.process_time()
    WORK[work](mod)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_scaling() -> None:
    print("| Work | Size | Seconds | Ratio | Peak MiB |\n|---|---|---|---|---|")
    for work, make, size, unit in (
        ("Simplify", chain, 2_000, "operators"),
        ("Simplify, ten rules of the user's", chain, 1_000, "operators"),
        ("build", chain, 500, "operators"),
        ("Simplify", layers, 40, "MiB of weights"),
        ("build", layers, 40, "MiB of weights"),
    ):
        small, large = (in_new_process(cost, make, n, work) for n in (size, 10 * size))
        print(
            f"| {work} | {size:,} and {10 * size:,} {unit} "
            f"| {small[0]:.2f} and {large[0]:.2f} | {large[0] / small[0]:.1f} "
            f"| {small[1]:.0f} and {large[1]:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the simplifying passes.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("scaling")
    on_model = commands.add_parser("effect")
    on_model.add_argument("model", type=Path)
    on_model.add_argument("--shape", type=parse_shape, action="append", default=[])
    options = parser.parse_args()
    if options.command == "scaling":
        print_scaling()
        return
    print("| Graph | Operators | Constants | Constant bytes | Library bytes | Seconds |")
    print("|---|---|---|---|---|---|")
    for variant in VARIANTS:
        print(in_new_process(effect, options.model, dict(options.shape), variant), flush=True)


if __name__ == "__main__":
    main()
