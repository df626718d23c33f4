"""Counting a module's layout transforms and its packed convolutions."""

from dataclasses import dataclass

import tvm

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
