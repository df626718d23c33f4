"""What a rule says: the ways in which an operation can run, and how to write each of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import relay

from tvm_ext.ir.builder import Tensor
from tvm_ext.ir.layouts import Layout
from tvm_ext.layout.dataflow import Operation
from tvm_ext.layout.placed import Placed


class Emitted(NamedTuple):
    result: relay.Expr | Tensor
    padding: Any = None  # the number in the result's padding lanes, if it is known


@dataclass(frozen=True)
class Expansion:
    """The operator in simpler ones, on tensors as written. Their rules then place them."""

    build: Callable[..., Sequence[relay.Expr]]


Emitter = Callable[..., Emitted]  # takes a `Placed` for each operand that the variant reads
Refusal = str  # the reason


@dataclass(frozen=True)
class Variant:
    layouts: tuple[Layout | None, ...]  # for each port; None for an operand that goes unread
    emit: Emitter | Expansion | None = None  # None keeps the operation as it is written
    cost: int = 0


def as_written(op: Operation) -> Variant:
    return Variant(tuple(value.plain for value in op.ports))


# Given the layout at one port, the variant that goes with it. None if that port decides nothing.
Relation = Callable[[int, Layout], Variant | Refusal | None]


@dataclass(frozen=True)
class Rule:
    relate: Callable[[Operation], Relation | Refusal]
    family: str
    packed: str  # for the manual: what becomes of the operator on packed data
    computes: bool  # does arithmetic, rather than only move data
    dynamic: bool  # is right for dynamic extents too


RULES: dict[str, Rule] = {}


def rule(
    *names: str, family: str, packed: str, computes: bool = True, dynamic: bool = False
) -> Callable[[Callable[[Operation], Relation | Refusal]], Callable[[Operation], Any]]:
    def register(relate: Callable[[Operation], Relation | Refusal]) -> Callable[[Operation], Any]:
        RULES.update(dict.fromkeys(names, Rule(relate, family, packed, computes, dynamic)))
        return relate

    return register


def relation_of(op: Operation) -> Relation | Refusal:
    found = RULES.get(op.name)
    if found is None or not op.is_readable or op.is_constant:
        return "it has no layout rule"
    if op.is_dynamic and not found.dynamic:
        return "its shape is dynamic"
    return found.relate(op)


@dataclass(frozen=True)
class Axes:
    """Which axes of an operation's frame a port has, and which of them it only broadcasts."""

    axes: Sequence[int]
    collapsed: Sequence[int] = ()


AS_WRITTEN = Axes(())  # a port that stays plain, such as a scale
UNREAD = Axes((), ())  # an operand that lends only its shape or dtype


def framed(
    op: Operation,
    plan: Callable[[Layout], Emitter | Expansion | Refusal],
    ports: Sequence[Axes] | None = None,
) -> Relation:
    """Relate the ports through one frame of axes; by default each port has all of them.

    The layout at a port with every axis is the frame's. `plan` says how the operator runs in it.
    """
    own = ports or [Axes(range(value.rank)) for value in op.ports]
    rank = max(len(port.axes) for port in own)

    def project(frame: Layout, port: Axes, plain: Layout) -> Layout | None:
        if port is UNREAD:
            return None
        return plain if port is AS_WRITTEN else frame.select(port.axes, port.collapsed)

    def relate(number: int, layout: Layout) -> Variant | Refusal | None:
        port = own[number]
        if port is UNREAD:
            frame = Layout.plain(rank)
        elif port is AS_WRITTEN or len(port.axes) < rank or any(map(layout.block, port.collapsed)):
            return None
        else:
            frame = layout.select([port.axes.index(axis) for axis in range(rank)])
        emit = plan(frame)
        if isinstance(emit, Refusal):
            return emit
        pairs = zip(own, op.ports, strict=True)
        return Variant(tuple(project(frame, axes, value.plain) for axes, value in pairs), emit)

    return relate


def on_first_operand(op: Operation) -> list[Axes]:
    """The ports of an operator whose other operands are parameters, such as a pad value."""
    whole = Axes(range(op.operands[0].rank))
    return [whole, *[AS_WRITTEN] * (len(op.operands) - 1), *[whole] * len(op.results)]


def expressions(operands: Sequence[Placed]) -> list[relay.Expr]:
    return [operand.expr for operand in operands]


def with_attributes(op: Operation, *, keeps_padding: bool = False, **changes: Any) -> Emitter:
    """The same operator on the operands as they are held."""

    def emit(*operands: Placed) -> Emitted:
        padding = operands[0].padding if keeps_padding else None
        return Emitted(op.call(expressions(operands), **changes), padding)

    return emit
