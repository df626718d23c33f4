"""Counts the transforms that `optimize` leaves: python -m benchmarks.layout_models MODEL..."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import tvm

import tvm_ext
from tvm_ext.ir.graph import Graph, Kind


@dataclass(frozen=True)
class Census:
    transforms: int  # every layout_transform and transpose, the model's own included
    packed: int  # convolutions
    unpacked: int
    computed_weights: int


def census(mod: tvm.IRModule) -> Census:
    graph = Graph(mod["main"].body)
    convolutions = [node for node in graph.calls() if "conv" in str(node.op)]
    packed = sum(str(node.op).endswith("NCHWc") for node in convolutions)
    return Census(
        transforms=len(graph.calls("layout_transform", "transpose")),
        packed=packed,
        unpacked=len(convolutions) - packed,
        computed_weights=sum(node.inputs[1].kind is not Kind.CONSTANT for node in convolutions),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="llvm -mcpu=core-avx2")
    options = parser.parse_args()
    for path in options.models:
        mod, params = tvm_ext.load(path)
        print(path.stem, census(tvm_ext.optimize(mod, options.target, params=params)), flush=True)


if __name__ == "__main__":
    main()
