"""Reductions. Reducing C in NCHW16c reduces both C and c, once the padding cannot count."""

import math
from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.ir.graph import constant
from tvm_ext.ir.layouts import Layout
from tvm_ext.ir.operators.axes import reduced_axes
from tvm_ext.layout.dataflow import Operation
from tvm_ext.layout.placed import Placed
from tvm_ext.layout.variants import (
    Axes,
    Emitted,
    Emitter,
    Expansion,
    Refusal,
    Relation,
    framed,
    rule,
    with_attributes,
)

_BOTH_PARTS = "reduces blocks and lanes; padding is masked"


def _axes(op: Operation) -> tuple[int, ...]:
    return reduced_axes(op.attrs, op.operands[0].rank) or ()


def _ports(op: Operation, reduced: tuple[int, ...]) -> list[Axes]:
    every = range(op.operands[0].rank)
    kept = Axes(every, reduced)
    result = kept if op.attrs["keepdims"] else Axes([x for x in every if x not in reduced])
    return [Axes(every), *[kept] * (len(op.operands) - 1), result]


def _pads(frame: Layout, op: Operation, reduced: tuple[int, ...]) -> bool:
    return any(axis in reduced for axis in frame.padded_axes(op.operands[0].shape))


def _neutral(name: str, dtype: str) -> Any:
    if name not in ("max", "min"):
        return int(name in ("prod", "all"))
    if "int" in dtype:
        return np.iinfo(dtype).min if name == "max" else np.iinfo(dtype).max
    return (name == "min") if dtype == "bool" else -np.inf if name == "max" else np.inf


@rule(
    *("sum", "mean", "max", "min", "prod", "all", "any"),
    family="Reductions",
    dynamic=True,
    packed=_BOTH_PARTS,
)
def reduction(op: Operation) -> Relation | Refusal:
    data, reduced = op.operands[0], _axes(op)
    if not reduced:
        return "it reduces no axis"

    def mean(x: relay.Expr) -> list[relay.Expr]:
        count = constant(math.prod(data.shape[axis] for axis in reduced), data.dtype)
        return [relay.sum(x, list(reduced), bool(op.attrs["keepdims"])) / count]

    def plan(frame: Layout) -> Emitter | Expansion | Refusal:
        masks = _pads(frame, op, reduced)
        if masks and op.name == "mean":
            return (
                Expansion(mean) if "float" in data.dtype else "padding would enter an integer mean"
            )

        def emit(x: Placed) -> Emitted:
            x = x.padded_with(_neutral(op.name, data.dtype)) if masks else x
            call = op.call([x.expr], axis=frame.positions(reduced), exclude=False)
            return Emitted(call, 0 if x.padding == 0 else None)

        return emit

    return framed(op, plan, _ports(op, reduced))


@rule("variance", family="Reductions", packed=_BOTH_PARTS)
def variance(op: Operation) -> Relation | Refusal:
    (data, mean), reduced = op.operands, _axes(op)
    kept = tuple(1 if axis in reduced else extent for axis, extent in enumerate(data.shape))
    if not reduced or mean.shape != kept:
        return "its mean is not taken over the same axes"

    def spelled_out(x: relay.Expr, centre: relay.Expr) -> list[relay.Expr]:
        count = math.prod(data.shape[axis] for axis in reduced) - bool(op.attrs["unbiased"])
        gap = x - centre
        total = relay.sum(gap * gap, list(reduced), bool(op.attrs["keepdims"]))
        return [total / constant(count, data.dtype)]

    def plan(frame: Layout) -> Emitter | Expansion | Refusal:
        if not _pads(frame, op, reduced):
            return with_attributes(op, axis=frame.positions(reduced), exclude=False)
        return Expansion(spelled_out) if "float" in data.dtype else "padding would enter the result"

    return framed(op, plan, _ports(op, reduced))


@rule(
    "argmax", "argmin", family="Index reductions", packed="while its axes stay whole and in order"
)
def index_reduction(op: Operation) -> Relation | Refusal:
    reduced = _axes(op)
    if not reduced:
        return "it reduces no axis"

    def plan(frame: Layout) -> Emitter | Refusal:
        if tuple(piece.axis for piece in frame.pieces if piece.axis in reduced) != reduced:
            return "the index would change"
        return with_attributes(op, axis=frame.positions(reduced), exclude=False)

    return framed(op, plan, _ports(op, reduced))
