"""Giving one's own operator a layout rule, in plain data."""

from collections.abc import Sequence
from typing import Any

from tvm_ext.ir.layouts import Layout
from tvm_ext.layout.dataflow import Operation, known_operator
from tvm_ext.layout.placed import Placed
from tvm_ext.layout.rules.elementwise import aligned, broadcast_axes
from tvm_ext.layout.variants import (
    AS_WRITTEN,
    RULES,
    Axes,
    Emitted,
    Emitter,
    Refusal,
    Relation,
    framed,
    rule,
)
from tvm_ext.support.errors import Error

OWN_FAMILY = "Your own"


def register_layout_rule(
    op_name: str,
    *,
    axis_attrs: Sequence[str] = (),
    layout_attr: str | None = None,
    plain_inputs: Sequence[int] = (),
    packed: bool = True,
) -> None:
    """Let the layout passes run an operator in other layouts than the one it is written in.

    With the name alone, the operator is elementwise and its inputs broadcast as NumPy's do.

    Args:
        op_name: A registered operator without a built-in rule.
        axis_attrs: Attributes that hold the axis, or axes, along which it is not elementwise. Those
            axes stay whole and in order, and the attributes are renumbered.
        layout_attr: An attribute that holds a layout such as "NHWC". It is rewritten, and only C is
            ever packed.
        plain_inputs: Positions of the inputs to leave as they are, such as a lookup table.
        packed: False if the operator can take its axes in another order, but no further axis.
    """
    known_operator(op_name)
    if op_name in RULES and RULES[op_name].family != OWN_FAMILY:
        raise Error(f"{op_name} has a built-in layout rule. Register rules for your own operators.")
    axis_attrs = [axis_attrs] if isinstance(axis_attrs, str) else list(axis_attrs)
    plain_inputs = list(plain_inputs)

    @rule(op_name, family=OWN_FAMILY, packed="as registered")
    def relate(op: Operation) -> Relation | Refusal:
        for key in [*axis_attrs, *filter(None, [layout_attr])]:
            if key not in op.attrs:
                raise Error(
                    f'the layout rule of {op_name} names the attribute "{key}", but the operator '
                    f"has {list(op.attrs)}. Correct the call of register_layout_rule."
                )
        return _relation(op, axis_attrs, layout_attr, plain_inputs, packed)


def has_own_rule(op_name: str) -> bool:
    return op_name in RULES and RULES[op_name].family == OWN_FAMILY


def _relation(
    op: Operation, axis_attrs: list[str], layout_attr: str | None, plain: list[int], packed: bool
) -> Relation | Refusal:
    shape = op.results[0].shape
    moving = [value for number, value in enumerate(op.operands) if number not in plain]
    if op.node.inputs and len(op.operands) != len(op.node.inputs):
        return "it takes a tuple"
    if any(v.rank != len(shape) for v in op.results) or any(v.rank > len(shape) for v in moving):
        return "its results lack an axis of its inputs"
    if not shape or any(op.attrs[key] is None for key in axis_attrs):
        return "it flattens the tensor"
    whole = {axis % len(shape) for key in axis_attrs for axis in _listed(op.attrs[key])}
    names = op.attrs[layout_attr] if layout_attr else ""
    if layout_attr and Layout.parse(names, names) != Layout.plain(len(shape)):
        return "it is packed already"
    ports = [
        AS_WRITTEN if number in plain else broadcast_axes(value, shape)
        for number, value in enumerate(op.operands)
    ]

    def plan(frame: Layout) -> Emitter | Refusal:
        blocked = [axis for axis, block in frame.pieces if block]
        if blocked and (not packed or (names and [names[axis] for axis in blocked] != ["C"])):
            return "its rule allows no such packing"
        if [axis for axis, _ in frame.pieces if axis in whole] != sorted(whole):
            return "it needs its axes whole and in order"
        changes: dict[str, Any] = {layout_attr: frame.spell(names)} if layout_attr else {}
        for key in axis_attrs:
            moved = [frame.outer(axis % len(shape)) for axis in _listed(op.attrs[key])]
            changes[key] = moved if isinstance(op.attrs[key], tuple) else moved[0]

        def emit(*operands: Placed) -> Emitted:
            pairs = zip(operands, ports, strict=True)
            return Emitted(op.call([aligned(x, p.axes, frame).expr for x, p in pairs], **changes))

        return emit

    return framed(op, plan, [*ports, *[Axes(range(len(shape)))] * len(op.results)])


def _listed(axes: int | tuple[int, ...]) -> tuple[int, ...]:
    return axes if isinstance(axes, tuple) else (axes,)
