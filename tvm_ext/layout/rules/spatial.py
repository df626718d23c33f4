"""Operators over images that treat channels alike and name their layout in an attribute."""

import re

from tvm_ext.layout.dataflow import Operation
from tvm_ext.layout.layouts import Layout
from tvm_ext.layout.terms import Placed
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

POOLS = (
    *(
        f"nn.{a}{kind}_pool{n}d"
        for a in ("", "adaptive_")
        for kind in ("max", "avg")
        for n in "123"
    ),
    "nn.global_max_pool2d",
    "nn.global_avg_pool2d",
)
RESIZES = ("image.resize1d", "image.resize2d", "image.resize3d", "nn.upsampling", "nn.upsampling3d")


@rule(*POOLS, family="Pools", dynamic=True, packed="takes the layout")
@rule(*RESIZES, family="Resizing", packed="takes the layout")
@rule("qnn.avg_pool2d", family="Pools", packed="takes the layout")
def spatial(op: Operation) -> Relation | Refusal:
    names = op.attrs["layout"]
    if not names.isalpha() or not names.isupper() or len(names) != op.operands[0].rank:
        return "it is packed already"
    if op.attrs.get("out_layout", "") not in ("", names):
        return "it changes the layout itself"
    image = "DHW"[5 - len(names) :]
    # TVM resizes packed data only in two dimensions.
    lanes = "" if op.name in RESIZES and image != "HW" else r"(\d+c)?"
    supported = re.compile(f"NC{image}{lanes}|N{image}C")

    def plan(frame: Layout) -> Emitter | Refusal:
        text = frame.spell(names)
        if not supported.fullmatch(text):
            return f"TVM cannot run it in {text}"
        changes = {key: text for key in ("layout", "out_layout") if op.attrs.get(key)}

        def emit(*operands: Placed) -> Emitted:
            stays_zero = op.name != "qnn.avg_pool2d" and not op.attrs.get("extrapolation_value")
            if "max" in op.name:  # a window that lies wholly outside gives the lowest number
                reach = op.attrs.get("pool_size", (1,))
                stays_zero = max(op.attrs.get("padding", (0,))) < min(reach)
                stays_zero &= max(op.attrs.get("dilation", (1,))) == 1
            if op.attrs.get("ceil_mode"):
                stays_zero &= max(op.attrs["strides"]) + max(op.attrs["padding"]) <= min(
                    op.attrs["pool_size"]
                )
            padding = 0 if stays_zero and operands[0].padding == 0 else None
            return Emitted(op.call(expressions(operands), **changes), padding)

        return emit

    return framed(op, plan, on_first_operand(op))
