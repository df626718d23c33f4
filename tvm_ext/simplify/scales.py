"""Moving constant scales and shifts into weights and into each other.

These rewrites round differently, so they apply to float32 and float64 only, and only where an
operator disappears. A factor that is computed at run time is no constant and never moves.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from tvm import relay
from tvm.relay.dataflow_pattern import DFPattern, is_constant, wildcard

from tvm_ext.ir.convolutions import padding_after
from tvm_ext.simplify import linear, terms
from tvm_ext.simplify.linear import Linear
from tvm_ext.simplify.rule import Rule, call_of
from tvm_ext.simplify.terms import Term

_SCALES = ("multiply", "divide")
_SHIFTS = ("add", "subtract", "nn.bias_add")
_LOOK_BACK = 4  # operators that a scale passes on its way to a weight
# Larger shifts stay in place: they round away low bits, which (x + 2**23) - 2**23 does on purpose.
_LARGEST_SHIFT = 1024.0
# Nor do extreme scales move, as a product could overflow or vanish where it did not before.
_LARGEST_SCALE = 2.0**40


@dataclass(frozen=True)
class _Step:
    """data * value or data + value, for a constant that does not broadcast the data."""

    data: Term
    value: np.ndarray


def _step(term: Term, ops: tuple[str, ...]) -> _Step | None:
    if term.op not in ops or not any(source.is_constant for source in term.inputs):
        return None
    data, operand = term.inputs
    if term.op in ("add", "multiply") and not operand.is_constant:
        data, operand = operand, data
    if not operand.is_array or operand.tensor.dtype not in ("float32", "float64"):
        return None
    if data.type != term.type or term.type is None:
        return None
    value, size = operand.value, np.abs(operand.value)
    if term.op in _SHIFTS:
        if term.op == "nn.bias_add":
            rank = len(term.shape)
            value = value.reshape(-1, *[1] * (rank - 1 - term.attrs["axis"] % rank))
        is_moderate = (size <= _LARGEST_SHIFT).all()
        return _Step(data, -value if term.op == "subtract" else value) if is_moderate else None
    moderate = (size <= _LARGEST_SCALE) & (size >= 1 / _LARGEST_SCALE)
    if term.op == "divide":
        return _Step(data, 1 / value) if moderate.all() else None
    return _Step(data, value) if (moderate | (size == 0)).all() else None


def _private_step(term: Term, ops: tuple[str, ...]) -> _Step | None:
    """A step that disappears when its one user stops using it."""
    return _step(term, ops) if term.uses <= 1 else None


def _combine(op: str, data: Term, value: np.ndarray) -> Term:
    return terms.elementwise(op, data, terms.constant(value))


def _stays_small(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether combining two constants makes no outer product of them."""
    return np.broadcast(a, b).size <= max(a.size, b.size)


def _absorb(term: Term, scale: np.ndarray, budget: int = _LOOK_BACK) -> Term | None:
    """term * scale without a further operator, if it has constants to take the scale."""
    if term.uses > 1 or not budget:
        return None
    if layer := Linear.of(term):
        return layer.with_scaled_outputs(scale)
    if (step := _step(term, _SCALES)) and _stays_small(step.value, scale):
        return _combine("multiply", step.data, step.value * scale)
    if (step := _step(term, _SHIFTS)) and _stays_small(step.value, scale):
        data = _absorb(step.data, scale, budget - 1)
        return data and _combine("add", data, step.value * scale)
    if term.op in ("add", "subtract") or (term.op == "nn.relu" and (scale > 0).all()):
        if any(source.type != term.type for source in term.inputs):
            return None
        inputs = [_absorb(source, scale, budget - 1) for source in term.inputs]
        return None if None in inputs else term.on(*filter(None, inputs))
    return None


class FoldScaleBackward(Rule):
    """(conv(x, w) + b) * s -> conv(x, w * s) + b * s, and (x * a) * s -> x * (a * s).

    A scale passes the sum of two such branches too, and a relu if it is positive. Not bit-exact.
    """

    needs_static_shapes = False

    def matches(self) -> DFPattern:
        return call_of(_SCALES)

    def replace(self, root: Term) -> Term | None:
        step = _step(root, _SCALES)
        return _absorb(step.data, step.value) if step else None


class MergeShifts(Rule):
    """(x + a) + b -> x + (a + b), and (x + a) * s + b -> x * s + (a * s + b). Not bit-exact."""

    needs_static_shapes = False

    def matches(self) -> DFPattern:
        return call_of(_SHIFTS)

    def replace(self, root: Term) -> Term | None:
        if root.inputs[0].op not in _SHIFTS + _SCALES and not root.inputs[0].is_constant:
            return None
        if (last := _step(root, _SHIFTS)) is None:
            return None
        scale = _private_step(last.data, _SCALES)
        if (first := _private_step(scale.data if scale else last.data, _SHIFTS)) is None:
            return None
        data, shift = first.data, first.value
        if scale:
            if not _stays_small(shift, scale.value):
                return None
            data, shift = _combine("multiply", data, scale.value), shift * scale.value
        if not _stays_small(shift, last.value) or (np.abs(shift) > _LARGEST_SHIFT).any():
            return None
        return _combine("add", data, shift + last.value)


class FoldScaleForward(Rule):
    """conv(x * s, w) -> conv(x, w * s); through a relu too, if s is positive. Not bit-exact."""

    def matches(self) -> DFPattern:
        scaled = call_of(_SCALES)
        return call_of(linear.OPS, scaled | call_of("nn.relu", scaled), is_constant())

    def replace(self, root: Term) -> Term | None:
        data = root.inputs[0]
        has_relu = data.op == "nn.relu"
        step = _private_step(data.inputs[0] if has_relu else data, _SCALES)
        if step is None or data.uses > 1 or (has_relu and not (step.value > 0).all()):
            return None
        if (layer := Linear.of(root)) is None:
            return None
        return layer.on_unscaled(data.on(step.data) if has_relu else step.data, step.value)


class FoldShiftForward(Rule):
    """conv(x + b, w) -> conv(x, w) + conv(b, w), when there is no padding. Not bit-exact."""

    def matches(self) -> DFPattern:
        return call_of(linear.OPS, call_of(_SHIFTS), is_constant())

    def replace(self, root: Term) -> Term | None:
        step = _private_step(root.inputs[0], _SHIFTS)
        if step is None or step.data.op in linear.OPS:  # that layer's own bias costs nothing
            return None
        layer = Linear.of(root)
        bias = layer.response_to(step.value) if layer and layer.sees_only_data else None
        if bias is None or not (np.abs(bias) <= _LARGEST_SHIFT).all():
            return None
        return _combine("add", root.on(step.data, root.inputs[1]), bias)


class MergePadIntoConvolution(Rule):
    """conv(pad(x, 0)) -> conv(x), with more padding, when only the image is padded. Bit-exact."""

    def matches(self) -> DFPattern:
        pad = call_of("nn.pad", wildcard(), is_constant())
        return call_of(linear.CONVOLUTIONS, pad, wildcard())

    def replace(self, root: Term) -> Term | None:
        pad, weight = root.inputs
        data, fill = pad.inputs
        padding = padding_after(pad, root.attrs)
        if padding is None or not pad.is_static or not fill.is_array or fill.value.any():
            return None
        attrs = {**root.attrs, "padding": padding}
        make = getattr(relay.nn, str(root.op).removeprefix("nn."))
        return terms.call(make, data, weight, result=root.type, **attrs)


RULES = (
    MergePadIntoConvolution,
    FoldScaleBackward,
    MergeShifts,
    FoldScaleForward,
    FoldShiftForward,
)
