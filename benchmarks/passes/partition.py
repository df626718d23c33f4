"""Region counts on random graphs against the minimum and stock TVM, and the time by size.

python -m benchmarks.passes.partition [--graphs 1000]
"""

import argparse
import collections
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import numpy as np
import tvm
from tvm import relay

from benchmarks.passes.timing import cpu_seconds
from testbed import partition_graphs as graphs
from tvm_ext.partition import AnnotateAndMerge, Partition


def stock_regions(steps: Any, names: list[str]) -> int:
    passes = relay.transform
    annotated = passes.MergeCompilerRegions()(passes.AnnotateTarget(names)(graphs.to_module(steps)))
    return len(graphs.regions(passes.PartitionGraph()(annotated)))


def compare_counts(total: int) -> None:
    targets = {count: graphs.targets(count) for count in (1, 2, 3)}
    tallies: dict[int, collections.Counter] = collections.defaultdict(collections.Counter)
    x = np.linspace(-1, 2, 4)
    fork = multiprocessing.get_context("fork")
    stock = ProcessPoolExecutor(1, fork)  # stock TVM can crash
    for seed in range(total):
        count = 1 + seed % 3
        steps = graphs.random_steps(seed, 10 + seed % 31, count)
        before, tally = graphs.to_module(steps), tallies[count]
        expected = graphs.interpret(before, before["main"], x)
        ours = {}
        for kind in ("ours", "connected"):
            after = Partition(targets[count], connected=kind == "connected")(before)
            np.testing.assert_array_equal(graphs.interpret(after, after["main"], x), expected)
            ours[kind] = len(graphs.regions(after))
        try:
            theirs = stock.submit(stock_regions, steps, targets[count]).result()
        except BrokenProcessPool:
            stock = ProcessPoolExecutor(1, fork)
            tally["stock crashes"] += 1
            continue
        minimum = graphs.exact_minimum(*graphs.plain_graph(steps))
        tally.update(graphs=1, minimum=minimum, stock=theirs, **ours)
        tally.update({f"{kind} above stock": int(found > theirs) for kind, found in ours.items()})
    stock.shutdown()
    for count, tally in tallies.items():
        print(f"{count} targets: {dict(tally)}", flush=True)


def time_by_size() -> None:
    names = graphs.targets(2)
    passes: dict[str, tvm.transform.Pass] = {
        "Partition": Partition(names),
        "Partition, connected": Partition(names, connected=True),
        "AnnotateAndMerge": AnnotateAndMerge(names),
    }
    modules = [graphs.to_module(graphs.random_steps(0, size, 2)) for size in (1000, 10000)]
    for name, run in passes.items():
        seconds = []
        for mod in modules:
            seconds.append(cpu_seconds(run, mod))
        small, large = seconds
        print(f"{name}: {small:.2f} s for 1,000, {large:.2f} s for 10,000 ({large / small:.1f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=1000)
    compare_counts(parser.parse_args().graphs)
    time_by_size()


if __name__ == "__main__":
    main()
