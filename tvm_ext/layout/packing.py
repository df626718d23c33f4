"""The pipeline's pass: every convolution packed, and as much as possible around it."""

from dataclasses import replace

import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph
from tvm_ext.ir.passes import graph_pass
from tvm_ext.layout.convolutions import CONVOLUTIONS, Packable
from tvm_ext.layout.dataflow import Dataflow, Operation
from tvm_ext.layout.planning import BYTE_COST, PREFERENCE, Goal, followers
from tvm_ext.layout.rewriting import place_layouts
from tvm_ext.layout.variants import RULES, Variant
from tvm_ext.support.errors import Error


def PackLayouts(block: int, *, late_weights: bool = False) -> tvm.transform.Pass:
    """Run all convolutions in NCHW{block}c, and choose the other layouts around them.

    conv2d(x, w) -> layout_transform(contrib_conv2d_NCHWc(reshape(x), packed w))

    Integer results keep their bits; float sums may be taken in another order.
    """
    if not isinstance(block, int) or block < 2:
        raise Error(f"cannot pack channels in blocks of {block!r}. Give the target's vector lanes.")
    return graph_pass("PackLayouts", lambda graph: pack(graph, block, late_weights=late_weights))


def pack(graph: Graph, block: int, *, late_weights: bool = False) -> relay.Expr:
    if not graph.calls(*CONVOLUTIONS):
        return graph.result.expr
    flow = Dataflow(graph)
    varying = (op for op in flow.operations if not op.is_constant)
    packable = filter(None, map(Packable.read, varying))
    convolutions = {c.op: replace(c, may_be_late=late_weights) for c in packable}
    following = followers(flow, convolutions)
    thin = (c for c in convolutions.values() if c.gains_from_thin_result(block))
    blocks = {block, *(c.found.result.channels for c in thin)}

    def unpacked_arithmetic(op: Operation, variant: Variant) -> int:
        """Scalar code on an image costs about half of what a transform does."""
        if op in convolutions or op not in following or not RULES[op.name].computes:
            return 0
        if variant.emit is None and _runs_on_rows(op):
            return 0
        value, layout = max(
            zip(op.ports, variant.layouts, strict=True), key=lambda pair: pair[0].size_bytes
        )
        if value.rank != following[op] or layout is None or layout.pieces[-1].block in blocks:
            return 0
        return BYTE_COST * value.size_bytes

    pinned = {
        op: _ways(convolution, block, op.operands[0].producer in following)
        for op, convolution in convolutions.items()
    }

    def mirrored_ways(op: Operation) -> list[Variant]:
        convolution = Packable.read(op)
        return _ways(convolution, block, True) if convolution else []

    goal = Goal(pinned, surcharge=unpacked_arithmetic, mirrored_ways=mirrored_ways)
    return place_layouts(flow, goal)


def _runs_on_rows(op: Operation) -> bool:
    """These are vectorised along a plain tensor's last axis, in a single kernel."""
    rows = ("nn.softmax", "nn.layer_norm")
    return op.name in rows and op.attrs["axis"] in (-1, op.results[0].rank - 1)


def _ways(convolution: Packable, block: int, input_can_be_packed: bool) -> list[Variant]:
    """Without groups, plain data serves too: NCHW is NCHW1c, and NHWC is one block of all C."""
    ways = [convolution.packed(block)]
    if convolution.gains_from_thin_result(block):
        ways = [replace(ways[0], cost=4 * PREFERENCE), convolution.packed(block, is_thin=True)]
    channels = convolution.found.data.channels
    if convolution.found.groups == 1 and (channels < block or not input_can_be_packed):
        views = sorted({1, channels} - {block})
        ways += [convolution.packed(block, input_block=n, cost=PREFERENCE) for n in views]
    return ways
