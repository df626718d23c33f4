"""Softmax and the norms. Across a packed axis they are spelled out as reductions."""

from collections.abc import Callable

from tvm import relay

from tvm_ext.ir.graph import constant
from tvm_ext.ir.layouts import Layout
from tvm_ext.layout.dataflow import Operation
from tvm_ext.layout.variants import (
    AS_WRITTEN,
    Axes,
    Emitter,
    Expansion,
    Refusal,
    Relation,
    framed,
    rule,
    with_attributes,
)

_SPELLED_OUT = "spelled out as reductions and broadcast operators"


@rule("nn.softmax", "nn.fast_softmax", "nn.log_softmax", family="Softmax", packed=_SPELLED_OUT)
def softmax(op: Operation) -> Relation:
    axis = op.attrs["axis"] % op.operands[0].rank

    def spelled_out(x: relay.Expr) -> list[relay.Expr]:
        shifted = x - relay.max(x, axis, keepdims=True)
        powers = relay.exp(shifted)
        total = relay.sum(powers, axis, keepdims=True)
        return [shifted - relay.log(total) if op.name == "nn.log_softmax" else powers / total]

    def plan(frame: Layout) -> Emitter | Expansion:
        if frame.block(axis):
            return Expansion(spelled_out)
        return with_attributes(op, axis=frame.outer(axis))

    return framed(op, plan)


@rule("nn.l2_normalize", family="Norms", packed=_SPELLED_OUT)
def l2_normalize(op: Operation) -> Relation | Refusal:
    data = op.operands[0]
    if not op.attrs["axis"]:
        return "it names no axis"
    axes = [axis % data.rank for axis in op.attrs["axis"]]

    def spelled_out(x: relay.Expr) -> list[relay.Expr]:
        squares = relay.sum(x * x, axes, keepdims=True)
        return [x / relay.sqrt(relay.maximum(squares, constant(op.attrs["eps"], data.dtype)))]

    def plan(frame: Layout) -> Emitter | Expansion:
        if any(axis in axes for axis in frame.padded_axes(data.shape)):
            return Expansion(spelled_out)
        return with_attributes(op, axis=frame.positions(axes))

    return framed(op, plan)


@rule("nn.lrn", family="Local response norm", packed="no; it runs in NCHW and NHWC")
def local_response_norm(op: Operation) -> Relation:
    axis = op.attrs["axis"] % op.operands[0].rank

    def plan(frame: Layout) -> Emitter | Refusal:
        if frame.is_packed or frame.outer(axis) not in (1, 3):
            return "TVM runs it only on four axes, along the second or the last"
        return with_attributes(op, axis=frame.outer(axis))

    return framed(op, plan)


class _Norm:
    """The parts that the norms with a scale and a shift per channel share."""

    def __init__(self, op: Operation) -> None:
        self.op, self.data = op, op.operands[0]
        self.axis = op.attrs["axis"] % self.data.rank

    def relation(
        self, runs_in: Callable[[Layout], bool], build: Callable[..., list[relay.Expr]]
    ) -> Relation:
        def plan(frame: Layout) -> Emitter | Expansion:
            if not frame.block(self.axis) and runs_in(frame):
                return with_attributes(self.op, axis=frame.outer(self.axis))
            return Expansion(build)

        whole = Axes(range(self.data.rank))
        parameters = [AS_WRITTEN] * (len(self.op.operands) - 1)
        statistics = [AS_WRITTEN] * (len(self.op.results) - 1)
        return framed(self.op, plan, [whole, *parameters, whole, *statistics])

    def along_axis(self, vector: relay.Expr) -> relay.Expr:
        trailing = self.data.rank - 1 - self.axis
        return relay.reshape(vector, [self.data.shape[self.axis], *[1] * trailing])

    def deviation(self, variance: relay.Expr) -> relay.Expr:
        return relay.sqrt(variance + constant(self.op.attrs["epsilon"], self.data.dtype))

    def standardizer(
        self, mean: Callable[[relay.Expr], relay.Expr]
    ) -> Callable[..., list[relay.Expr]]:
        def build(x: relay.Expr, gamma: relay.Expr, beta: relay.Expr) -> list[relay.Expr]:
            gap = x - mean(x)
            y = gap / self.deviation(mean(gap * gap))
            y = y * self.along_axis(gamma) if self.op.attrs["scale"] else y
            return [y + self.along_axis(beta) if self.op.attrs["center"] else y]

        return build


@rule("nn.batch_norm", family="Per channel", dynamic=True, packed="a broadcast operator")
def batch_norm(op: Operation) -> Relation:
    norm = _Norm(op)

    def scale_and_shift(x: relay.Expr, *parameters: relay.Expr) -> list[relay.Expr]:
        gamma, beta, mean, variance = parameters
        scale = constant(1, norm.data.dtype) / norm.deviation(variance)
        scale = scale * gamma if op.attrs["scale"] else scale
        shift = beta - mean * scale if op.attrs["center"] else relay.negative(mean) * scale
        return [x * norm.along_axis(scale) + norm.along_axis(shift), mean, variance]

    return norm.relation(lambda _: True, scale_and_shift)


@rule("nn.layer_norm", family="Norms", packed=_SPELLED_OUT)
def layer_norm(op: Operation) -> Relation:
    norm = _Norm(op)
    build = norm.standardizer(lambda x: relay.mean(x, norm.axis, keepdims=True))
    return norm.relation(lambda _: True, build)


@rule("nn.instance_norm", family="Norms", packed=_SPELLED_OUT)
def instance_norm(op: Operation) -> Relation | Refusal:
    norm = _Norm(op)
    axes = [axis for axis in range(1, norm.data.rank) if axis != norm.axis]
    if not axes:
        return "it reduces no axis"
    build = norm.standardizer(lambda x: relay.mean(x, axes, keepdims=True))
    return norm.relation(lambda frame: not frame.is_packed and frame.outer(0) == 0, build)


@rule("nn.group_norm", family="Norms", packed=_SPELLED_OUT)
def group_norm(op: Operation) -> Relation:
    norm = _Norm(op)
    shape, axis, groups = norm.data.shape, norm.axis, op.attrs["num_groups"]
    after = list(range(axis + 1, len(shape)))  # TVM reduces only the axes after the channels
    grouped = [*shape[:axis], groups, shape[axis] // groups]

    def group_mean(x: relay.Expr) -> relay.Expr:
        by_channel = relay.mean(x, after, keepdims=True) if after else x
        by_group = relay.mean(relay.reshape(by_channel, grouped), -1, keepdims=True)
        spread = relay.broadcast_to(by_group, grouped)
        return relay.reshape(spread, [*shape[: axis + 1], *[1] * len(after)])

    return norm.relation(lambda _: False, norm.standardizer(group_mean))
