"""qnn operators: elementwise, except that scales and zero points may follow one axis."""

from collections.abc import Sequence

import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph
from tvm_ext.ir.layouts import Layout
from tvm_ext.ir.passes import open_functions
from tvm_ext.ir.quantization import Arithmetic, arithmetic_of
from tvm_ext.layout.dataflow import Operation, Value
from tvm_ext.layout.placed import Placed
from tvm_ext.layout.rules.elementwise import aligned, broadcast_axes
from tvm_ext.layout.rules.indexing import CUTS_A_BLOCK, cuts_block
from tvm_ext.layout.variants import (
    AS_WRITTEN,
    Axes,
    Emitted,
    Emitter,
    Expansion,
    Refusal,
    Relation,
    expressions,
    framed,
    on_first_operand,
    rule,
    with_attributes,
)

_PER_TENSOR = "runs as it is, with one scale per tensor"
_TABLES = "abs erf exp hardswish leaky_relu log rsqrt sigmoid sqrt tanh"


def has_foreign_rounding(mod: tvm.IRModule) -> bool:
    """Whether qnn operators round as LiteRT or ONNX does, which an expansion would not keep."""
    return any(
        str(node.op).startswith("qnn.")
        for _, function in open_functions(mod)
        if arithmetic_of(function) is not Arithmetic.TVM
        for node in Graph.of(function.body).calls()
    )


def _per_tensor(parameters: Sequence[Value]) -> bool:
    return all(value.shape in ((), (1,)) for value in parameters)


@rule(
    *("qnn.quantize", "qnn.dequantize", "qnn.requantize"),
    family="Quantizing",
    packed="runs as it is; with scales along the packed axis, lowered as TVM would",
)
def quantize(op: Operation) -> Relation | Refusal:
    data, *parameters = op.operands
    if not data.rank:
        return "it has no axis"
    axis = op.attrs["axis"] % data.rank

    def lowered(*arguments: relay.Expr) -> list[relay.Expr]:
        call = op.node.expr
        types = [*(argument.checked_type for argument in call.args), call.checked_type]
        return [call.op.get_attr("FTVMQnnCanonicalize")(call.attrs, list(arguments), types)]

    def plan(frame: Layout) -> Emitter | Expansion | Refusal:
        if all(not value.rank for value in parameters):
            return with_attributes(op, axis=frame.outer(axis))
        if not frame.block(axis) and not frame.padded_axes(data.shape):
            return with_attributes(op, axis=frame.outer(axis))
        if any(value.array is None for value in parameters):
            return "its scales follow the packed axis and are not constant"
        return Expansion(lowered)

    return framed(op, plan, on_first_operand(op))


@rule(
    *(f"qnn.{name}" for name in _TABLES.split()), family="Quantized arithmetic", packed=_PER_TENSOR
)
def unary(op: Operation) -> Relation | Refusal:
    if not _per_tensor(op.operands[1:]):
        return "it has scales per channel"
    return framed(op, lambda _: with_attributes(op), on_first_operand(op))


@rule("qnn.add", "qnn.subtract", "qnn.mul", family="Quantized arithmetic", packed=_PER_TENSOR)
def binary(op: Operation) -> Relation | Refusal:
    shape = op.results[0].shape
    parameters = op.operands[2:]
    left, right, result = (broadcast_axes(v, shape) for v in (*op.operands[:2], op.results[0]))
    per_channel = any(value.rank for value in parameters)
    if not shape or (per_channel and any(value.rank < len(shape) for value in op.operands[:2])):
        return "it broadcasts scales per channel"
    axes = {key: op.attrs[key] % len(shape) for key in ("lhs_axis", "rhs_axis") if per_channel}

    def plan(frame: Layout) -> Emitter | Refusal:
        if any(map(frame.block, axes.values())):
            return "its scales follow the packed axis"
        changes = {key: frame.outer(axis) for key, axis in axes.items()}

        def emit(a: Placed, b: Placed, *rest: Placed) -> Emitted:
            data = [aligned(a, left.axes, frame).expr, aligned(b, right.axes, frame).expr]
            return Emitted(op.call([*data, *expressions(rest)], **changes))

        return emit

    return framed(op, plan, [left, right, *[AS_WRITTEN] * len(parameters), result])


@rule("qnn.concatenate", family="Joining", packed="on a packed axis, where it moves whole blocks")
def concatenate(op: Operation) -> Relation | Refusal:
    count = (len(op.operands) - 2) // 3  # data, scales and zero points, then the result's two
    rank = op.results[0].rank
    axis = op.attrs["axis"] % rank
    if any(value.rank for value in op.operands[count:]):
        return "it has scales per channel"

    def plan(frame: Layout) -> Emitter | Refusal:
        if cuts_block(frame, axis, [value.shape[axis] for value in op.operands[: count - 1]]):
            return CUTS_A_BLOCK

        def emit(*operands: Placed) -> Emitted:
            flat = expressions(operands)
            tuples = [relay.Tuple(flat[i * count : (i + 1) * count]) for i in range(3)]
            return Emitted(op.call([*tuples, *flat[-2:]], axis=frame.outer(axis)))

        return emit

    whole = Axes(range(rank))
    return framed(op, plan, [*[whole] * count, *[AS_WRITTEN] * (2 * count + 2), whole])
