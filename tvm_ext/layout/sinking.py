"""Moving, merging and cancelling the transforms that a module already has."""

from functools import partial

import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph
from tvm_ext.ir.operators import TRANSFORMS
from tvm_ext.ir.passes import module_pass, open_functions, rewrite_functions, typed
from tvm_ext.layout.dataflow import Dataflow
from tvm_ext.layout.planning import Goal, modelled_cost, written_transforms
from tvm_ext.layout.rewriting import place_layouts
from tvm_ext.layout.rules.quantized import has_foreign_rounding


def SinkLayoutTransforms() -> tvm.transform.Pass:
    """Move `layout_transform` and `transpose` up or down, to where they cost least or cancel.

    sum(layout_transform(x, "NCHW16c", "NCHW"), axis=1) -> sum(x, axis=[1, 4])

    Convolutions keep their layouts. Integer results keep their bits; float reductions may be
    taken in another order. The modelled cost never rises, and a second run changes nothing.
    """
    return module_pass("SinkLayoutTransforms", _sink)


def _sink(mod: tvm.IRModule) -> tvm.IRModule:
    # The limit on variants can hide a move until others are done, so repeat while it pays.
    cost = _cost(mod)
    step = partial(_sink_once, may_expand=not has_foreign_rounding(mod))
    while any(cost):
        moved = typed(rewrite_functions(mod, step))
        if moved is mod or (new_cost := _cost(moved)) >= cost:
            break
        mod, cost = moved, new_cost
    return mod


def _cost(mod: tvm.IRModule) -> tuple[int, int]:
    """The transforms' run time; then their number, so that those of constants count too."""
    flows = [Dataflow(Graph.of(function.body)) for _, function in open_functions(mod)]
    return sum(map(modelled_cost, flows)), sum(len(written_transforms(flow)) for flow in flows)


def _sink_once(graph: Graph, may_expand: bool) -> relay.Expr:
    if not graph.calls(*TRANSFORMS):
        return graph.result.expr
    flow = Dataflow(graph)
    goal = Goal(dissolve=written_transforms(flow), may_pad=False, may_expand=may_expand)
    return place_layouts(flow, goal)
