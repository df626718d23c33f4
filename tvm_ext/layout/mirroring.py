"""Running a convolution, pool or resize on an image whose rows and columns are swapped.

    transpose(conv2d(x, w)) = conv2d(transpose(x), transpose(w)), with paired attributes swapped

So a transpose of H and W can cross them, to where it merges with another transform.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind
from tvm_ext.ir.layouts import Layout
from tvm_ext.ir.passes import typed
from tvm_ext.layout.dataflow import Dataflow, Operation
from tvm_ext.layout.placed import Placed
from tvm_ext.layout.variants import Emitted, Expansion, Variant

Ways = Callable[[Operation], Sequence[Variant]]
MIRRORED = {
    *(f"{dialect}nn.conv2d{kind}" for dialect in ("", "q") for kind in ("", "_transpose")),
    *(
        f"nn.{reach}{kind}_pool2d"
        for reach in ("", "global_", "adaptive_")
        for kind in ("max", "avg")
    ),
    "image.resize2d",
    "nn.upsampling",
}
_BY_AXIS = (
    *("kernel_size", "pool_size", "strides", "dilation", "padding"),
    *("output_padding", "output_size", "size", "roi"),
)


def flipped(op: Operation, port: int, layout: Layout) -> Layout | None:
    """The layout in which the same bytes are the mirror image of the tensor at a port."""
    swaps = _swaps(op)
    return layout.select(swaps[port]) if swaps else None


@dataclass(frozen=True)
class Mirror:
    op: Operation
    image: Operation  # the same on mirrored tensors, in a graph of its own
    swaps: Sequence[Sequence[int]]  # the order of each port's axes in the image

    @staticmethod
    def of(op: Operation) -> Mirror | None:
        if not (swaps := _swaps(op)):
            return None
        arguments = []
        for source, value, swap in zip(op.node.inputs, op.operands, swaps, strict=False):
            is_parameter = source.kind is Kind.CONSTANT and list(swap) == sorted(swap)
            stand_in = relay.var("operand", shape=_seen(value.shape, swap), dtype=value.dtype)
            arguments.append(source.expr if is_parameter else stand_in)
        changes = {key: _swapped(op.attrs[key]) for key in _BY_AXIS if op.attrs.get(key)}
        if "scale_h" in op.attrs:
            changes = {"scale_h": op.attrs["scale_w"], "scale_w": op.attrs["scale_h"]}
        body = typed(tvm.IRModule.from_expr(op.call(arguments, **changes)))["main"].body
        return Mirror(op, Dataflow(Graph(body)).operations[-2], swaps)

    def reflected(self, variant: Variant, *, cost: int) -> Variant:
        """A variant of the image, as one of the operation."""
        emit_image = variant.emit
        assert not isinstance(emit_image, Expansion)

        def emit(*operands: Placed) -> Emitted:
            seen = [
                replace(x, shape=_seen(x.shape, swap), layout=x.layout.select(swap))
                for x, swap in zip(operands, self.swaps, strict=False)
            ]
            if emit_image is None:
                return Emitted(self.image.call([x.expr for x in seen]))
            return emit_image(*seen)

        pairs = zip(variant.layouts, self.swaps, strict=True)
        layouts = tuple(layout and layout.select(swap) for layout, swap in pairs)
        return Variant(layouts, emit, variant.cost + cost)


def _swaps(op: Operation) -> list[list[int]] | None:
    """None where mirroring could change a result, or would shorten the rows that kernels run on."""
    if not op.is_readable or op.is_dynamic or op.node.is_free:
        return None
    attrs, result = op.attrs, op.results[0]
    data = attrs.get("data_layout") or attrs["layout"]
    names = {0: data, len(op.operands): attrs.get("out_layout") or data}
    if "kernel_layout" in attrs:
        names[1] = attrs["kernel_layout"]
    if not all(len(text) == 4 and {"H", "W"} < {*text} for text in names.values()):
        return None
    if "method" in attrs and "float" not in result.dtype:  # it rounds what it interpolates
        return None
    rows, columns = (result.shape[names[len(op.operands)].index(axis)] for axis in "HW")
    if rows < columns:
        return None
    swaps = [list(range(value.rank)) for value in op.ports]
    for port, text in names.items():
        h, w = text.index("H"), text.index("W")
        swaps[port][h], swaps[port][w] = w, h
    return swaps


def _seen(shape: Sequence[int], swap: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in swap)


def _swapped(values: Sequence[float]) -> list[float]:
    """Of one value for both axes, a pair, or a pair for each side."""
    return [values[at ^ 1] for at in range(len(values))] if values[1:] else list(values)
