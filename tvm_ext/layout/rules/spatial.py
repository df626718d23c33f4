"""Operators over images that treat channels alike and name their layout in an attribute."""

import re

from tvm_ext.ir.builder import Tensor
from tvm_ext.ir.convolutions import read_pool
from tvm_ext.ir.layouts import Layout, letters_of
from tvm_ext.ir.operators import Family, named
from tvm_ext.layout.dataflow import Operation
from tvm_ext.layout.placed import Placed
from tvm_ext.layout.variants import (
    Emitted,
    Emitter,
    Refusal,
    Relation,
    expressions,
    framed,
    on_first_operand,
    rule,
)

RESIZES = ("image.resize1d", "image.resize2d", "image.resize3d", "nn.upsampling", "nn.upsampling3d")


@rule(*named(Family.POOL), family="Pools", dynamic=True, packed="takes the layout")
@rule(*RESIZES, family="Resizing", packed="takes the layout")
@rule("qnn.avg_pool2d", family="Pools", packed="takes the layout")
def spatial(op: Operation) -> Relation | Refusal:
    names = letters_of(op.attrs["layout"])
    written = Layout.parse(op.attrs["layout"], names)
    if written is None or len(written.pieces) != op.operands[0].rank:
        return "its layout is not of the usual form"
    if op.attrs.get("out_layout", "") not in ("", op.attrs["layout"]):
        return "it changes the layout itself"
    if written.is_packed and op.is_dynamic:
        return "its shape is dynamic"
    old, new = written.logical(op.operands[0].shape), written.logical(op.results[0].shape)
    image = "DHW"[5 - len(names) :]
    # TVM resizes packed data only in two dimensions.
    lanes = "" if op.name in RESIZES and image != "HW" else r"(\d+c)?"
    supported = re.compile(f"NC{image}{lanes}|N{image}C")

    def plan(frame: Layout) -> Emitter | Refusal:
        layout = frame.beneath(written, old)
        if layout is None or layout != frame.beneath(written, new):
            return "it is written for other blocks"
        text = layout.spell(names)
        if not supported.fullmatch(text):
            return f"TVM cannot run it in {text}"
        changes = {key: text for key in ("layout", "out_layout") if op.attrs.get(key)}

        def emit(x: Placed, *parameters: Placed) -> Emitted:
            data = x.tensor.reshape(*layout.physical(old))
            call = op.call([data.expr, *expressions(parameters)], **changes)
            result = Tensor(call, layout.physical(new), op.results[0].dtype)
            padding = 0 if x.padding == 0 and _keeps_zeros(op) else None
            return Emitted(result.reshape(*frame.physical(op.results[0].shape)), padding)

        return emit

    return framed(op, plan, on_first_operand(op))


def _keeps_zeros(op: Operation) -> bool:
    if "max" not in op.name or "pool_size" not in op.attrs:
        return op.name != "qnn.avg_pool2d" and not op.attrs.get("extrapolation_value")
    # The maximum of a window that lies wholly outside the image is the lowest number.
    pool = read_pool(op.node)
    return pool is not None and all(
        axis.dilation == 1 and max(axis.before, axis.overhang) < axis.taps for axis in pool.window
    )
