"""Operators that treat every element alike. They run in any layout, padding lanes included."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relay

from tvm_ext.ir import free_calls
from tvm_ext.ir.builder import Tensor
from tvm_ext.ir.graph import DYNAMIC, TensorType, constant
from tvm_ext.ir.index_map import Shape
from tvm_ext.ir.layouts import Layout
from tvm_ext.ir.operators import DIVISIONS, Family, evaluate_call, named
from tvm_ext.layout.dataflow import Operation, Value
from tvm_ext.layout.placed import Placed
from tvm_ext.layout.variants import (
    UNREAD,
    Axes,
    Emitted,
    Emitter,
    Refusal,
    Relation,
    framed,
    rule,
    with_attributes,
)

_ANY_LAYOUT = "runs as it is; constants are packed"


def broadcast_axes(value: Value, frame: Shape) -> Axes:
    axes = range(len(frame) - value.rank, len(frame))
    return Axes(axes, [x for x, n in zip(axes, value.shape, strict=True) if n == 1 != frame[x]])


def aligned(operand: Placed, axes: Sequence[int], frame: Layout) -> Tensor:
    """The operand with unit axes for those of the frame that it lacks, so that it broadcasts."""
    if not axes:
        return operand.tensor
    extents = iter(operand.tensor.dims)
    shape = [next(extents) if piece.axis in axes else 1 for piece in frame.pieces]
    return operand.tensor.reshape(*shape)


@rule(*named(Family.ELEMENTWISE), family="Elementwise", dynamic=True, packed=_ANY_LAYOUT)
def elementwise(op: Operation) -> Relation | Refusal:
    shape = op.results[0].shape
    if any(DYNAMIC in value.shape and value.rank < len(shape) for value in op.operands):
        return "it broadcasts a dynamic shape"
    if any(value.rank > len(shape) for value in op.operands):
        return "its operands do not broadcast to its result"
    ports = [broadcast_axes(value, shape) for value in op.ports]

    def plan(frame: Layout) -> Emitter:
        def emit(*given: Placed) -> Emitted:
            operands = list(given)
            if op.name in DIVISIONS:
                # An integer division by a zero lane would trap; a constant is mended for free.
                divisor = operands[1]
                if divisor.tensor.array is not None or "int" in divisor.tensor.dtype:
                    operands[1] = divisor.padded_with(1)
            tensors = [
                aligned(x, port.axes, frame) for x, port in zip(operands, ports, strict=False)
            ]
            if (whole := _before_splitting(op, tensors, frame)) is not None:
                return Emitted(whole)
            lanes = [_lane(x, frame.padded_axes(shape)) for x in operands]
            return Emitted(op.call([tensor.expr for tensor in tensors]), _result_lane(op, lanes))

        return emit

    return framed(op, plan, ports)


def _before_splitting(op: Operation, tensors: list[Tensor], frame: Layout) -> Tensor | None:
    """Run on the tensors that the operands are reshapes of, where a packing has dissolved."""
    physical = frame.physical(op.results[0].shape)
    shapes = {(tensor.dims, tensor.origin.dims) for tensor in tensors if tensor.dims}
    if frame.is_packed or len(op.results) > 1 or len(shapes) != 1:
        return None
    ((shape, original),) = shapes
    if shape != physical or len(original) >= len(shape):
        return None
    call = op.call([tensor.origin.expr if tensor.dims else tensor.expr for tensor in tensors])
    return Tensor(call, original, op.results[0].dtype).reshape(*physical)


def _lane(operand: Placed, padded: list[int]) -> Any:
    """The number that an operand feeds to all the result's padding lanes, if there is one."""
    if padded and len(operand.layout.padded_axes(operand.shape)) == len(padded):
        return operand.padding
    array = operand.tensor.array
    return array.flat[0] if padded and array is not None and array.size == 1 else None


def _result_lane(op: Operation, lanes: list[Any]) -> Any:
    if any(lane is None for lane in lanes):
        return None
    if op.name in ("nn.leaky_relu", "fast_tanh", "fast_erf") and lanes[0] == 0:
        return 0
    arrays = [np.asarray(x, value.dtype) for x, value in zip(lanes, op.operands, strict=True)]
    result = evaluate_call(op.name, op.attrs, arrays, TensorType((), op.results[0].dtype))
    return result[()] if isinstance(result, np.ndarray) else None


@rule(*named(Family.RETYPE), family="Elementwise", packed=_ANY_LAYOUT)
def retype(op: Operation) -> Relation | Refusal:
    result = op.results[0]
    if op.operands[0].shape != result.shape:
        return "it changes the shape"
    convert = relay.cast if op.name == "cast_like" else relay.reinterpret
    whole = Axes(range(result.rank))

    def emit(data: Placed) -> Emitted:
        zero = 0 if data.padding == 0 and op.name == "cast_like" else None
        return Emitted(op.spanned(convert(data.expr, result.dtype)), zero)

    return framed(op, lambda _: emit, [whole, *[UNREAD] * (len(op.operands) - 1), whole])


@rule(*named(Family.BROADCAST), family="Elementwise", packed=_ANY_LAYOUT)
def broadcast(op: Operation) -> Relation:
    shape = op.results[0].shape
    data, result = (broadcast_axes(value, shape) for value in (op.operands[0], op.results[0]))

    def plan(frame: Layout) -> Emitter:
        def emit(x: Placed) -> Emitted:
            source = aligned(x, data.axes, frame)
            call = free_calls.broadcast_to(source.expr, frame.physical(shape), source.dtype)
            return Emitted(op.spanned(call), _lane(x, frame.padded_axes(shape)))

        return emit

    return framed(op, plan, [data, *[UNREAD] * (len(op.operands) - 1), result])


@rule(*named(Family.PER_CHANNEL), family="Per channel", dynamic=True, packed="a broadcast operator")
def per_channel(op: Operation) -> Relation | Refusal:
    data, vector = op.operands
    axis = op.attrs["axis"] % data.rank
    if vector.shape != (data.shape[axis],):
        return "its parameter is not one number per channel"

    def plan(frame: Layout) -> Emitter:
        if not frame.block(axis):
            return with_attributes(op, axis=frame.outer(axis))

        def emit(x: Placed, parameter: Placed) -> Emitted:
            other = aligned(parameter, [axis], frame).expr
            if op.name == "nn.bias_add":
                call = relay.add(x.expr, other)
            else:
                positive = relay.greater(x.expr, constant(0, data.dtype))
                call = relay.where(positive, x.expr, relay.multiply(x.expr, other))
            zeros = all(_lane(y, frame.padded_axes(data.shape)) == 0 for y in (x, parameter))
            return Emitted(op.spanned(call), 0 if zeros else None)

        return emit

    whole = Axes(range(data.rank))
    return framed(op, plan, [whole, Axes([axis]), whole])


@rule(
    "fixed_point_multiply_per_axis", family="Per channel", packed="runs over both parts of an axis"
)
def fixed_point_per_axis(op: Operation) -> Relation | Refusal:
    data, *parameters = op.operands
    axes = [axis % data.rank for axis in op.attrs["axes"]]
    if any(value.shape != tuple(data.shape[x] for x in axes) for value in parameters):
        return "its parameters are not one number per channel"
    whole = Axes(range(data.rank))

    def plan(frame: Layout) -> Emitter:
        return with_attributes(op, axes=frame.positions(axes))

    return framed(op, plan, [whole, *[Axes(axes)] * len(parameters), whole])
