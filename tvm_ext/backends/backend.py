"""What the partitioner needs from each of our back ends."""

import abc
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import tvm
from tvm import relay

from tvm_ext.ir import operators
from tvm_ext.ir.convolutions import Convolution, Pool
from tvm_ext.ir.graph import Graph, Kind, Node, TensorType, address

Value = TypeVar("Value")
Windowed = TypeVar("Windowed", Convolution, Pool)
# A layer reads all its inputs, and reshape_like reads only the shape of its second.
RESHAPES = tuple(op for op in operators.RESHAPES if op != "reshape_like")


class Unsupported(Exception):
    """A back end declines an operator. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclass(frozen=True)
class Match:
    """Nodes that a back end runs as one layer. Only `results` are used elsewhere."""

    kind: str
    nodes: tuple[Node, ...]
    several_results: tuple[Node, ...] = ()  # if not just the last node
    attrs: Mapping[str, Any] = field(default_factory=dict)  # for its composite function

    @property
    def results(self) -> tuple[Node, ...]:
        return self.several_results or self.nodes[-1:]


class Estimate(NamedTuple):
    cycles: int
    memory_bytes: int  # for working, and not for weights


class Backend(abc.ABC):
    compiler: str  # its code generator is registered as relay.ext.<compiler>
    minor_kinds: frozenset[str] = frozenset()  # layers that are not worth a region of their own

    def __init__(self, **options: str) -> None:
        # TVM does not tell a code generator which CPU it builds for, so the partitioner notes it.
        self.options = {"host": _current_cpu(), **options}

    @abc.abstractmethod
    def match(self, node: Node, taken: Collection[Node]) -> Match:
        """The layer that starts at this operator and avoids `taken`, or raise `Unsupported`."""

    def source_layers(self, function: relay.Function, graph: Graph) -> list[Match]:
        """The layers of a function, whose graph this is, that it takes as the file had them."""
        return []

    def review(self, region: Callable[[], relay.Function]) -> dict[int, str]:
        """Which of a finished region's calls, by position, must go back to the host, and why."""
        return {}

    def estimate(self, region: Callable[[], relay.Function]) -> Estimate | None:
        """What a region that passed the review costs, if the back end can tell."""
        return None


class Chain:
    """A layer as it is being matched: an operator, and then the only user of each result."""

    def __init__(self, first: Node, taken: Collection[Node]) -> None:
        self.nodes = [first]
        self.taken = taken

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    def next(self, *ops: str) -> Node | None:
        """The operator that could join, if it is one of these. It is not added."""
        users = self.last.users
        fits = len(users) == 1 and users[0].op in ops and users[0] not in self.taken
        return users[0] if fits else None

    def other_operand(self, user: Node) -> Node:
        return next(source for source in user.inputs if source is not self.last)

    def is_bias(self, add: Node, axis: int) -> bool:
        """Whether an `add` or `nn.bias_add` gives the result one value for each index of `axis`."""
        shape, other = self.last.shape, self.other_operand(add)
        if add.type != self.last.type:
            return False
        if add.op == "nn.bias_add":
            return add.attrs["axis"] % len(shape) == axis and other is add.inputs[1]
        padded = (1,) * (len(shape) - len(other.shape)) + other.shape
        return padded == tuple(e if i == axis else 1 for i, e in enumerate(shape))


def static_tensor(node: Node, dtype: str, *, ranks: range) -> TensorType:
    tensor = node.type
    if not isinstance(tensor, TensorType) or tensor.is_free:
        raise Unsupported("a shape is not fixed")
    require(tensor.dtype == dtype, f"a tensor is {tensor.dtype}, not {dtype}")
    require(len(tensor.shape) in ranks, f"a tensor has {len(tensor.shape)} axes")
    require(tensor.elements, "a tensor is empty")
    return tensor


def in_layout(found: Windowed | None, *layouts: str) -> Windowed:
    """A convolution or pool as read, if it stays in one of these layouts and crops nothing."""
    if found is None:
        raise Unsupported("its layout is not of the usual form")
    layout = found.data.layout
    require(layout in layouts, f"its layout is {layout}, not {' or '.join(layouts)}")
    require(found.result.layout == layout, "it changes the layout")
    require(min(found.window.padding) >= 0, "its padding is negative")
    if isinstance(found, Convolution):
        require(not found.weight.is_packed, f"its weights are in {found.weight.layout}")
    return found


def walk_region(
    region: relay.Function,
    parameters: Sequence[Value],
    layer: Callable[[Node, Node, dict[Node, Value]], Any],
    constant: Callable[[Node], Value] | None = None,
) -> list[Value]:
    """Evaluate a region of our composites on a back end's own kind of values.

    `layer` gets each call, the first operator in its body, and the values of its parameters.
    It returns a value, or a sequence for a call with several results. `constant` gives the value
    of an argument that was folded after the composite was made.
    """
    bound = dict(zip(map(address, region.params), parameters, strict=True))
    graph = Graph(region.body)
    values: dict[Node, Any] = {}
    for node in graph.nodes:
        if node.kind is Kind.VAR:
            values[node] = bound[address(node.expr)]
        elif node.kind is Kind.CONSTANT and constant:
            values[node] = constant(node)
        elif node.kind is Kind.ITEM:
            values[node] = values[node.inputs[0]][node.index]
        elif node.kind is Kind.CALL:
            body = Graph(node.expr.op.body)
            variables = {address(inner.expr): inner for inner in body.nodes}
            pairs = zip(node.expr.op.params, node.inputs, strict=True)
            operands = {variables[address(var)]: values[argument] for var, argument in pairs}
            values[node] = layer(node, body.calls()[0], operands)
    results = graph.result.inputs if graph.result.kind is Kind.TUPLE else [graph.result]
    return [values[node] for node in results]


@functools.cache  # while TVM replaces a function, another thread finds it empty
def register_generator(
    compiler: str, generate: Callable[[relay.Function], tvm.runtime.Module]
) -> None:
    """Make TVM call `generate` for each region. The module that it returns holds the constants."""
    tvm.register_func(f"relay.ext.{compiler}", generate, override=True)
    tvm.register_func(f"relay.ext.{compiler}.constant_updater", lambda *_: {}, override=True)


def region_option(region: relay.Function, key: str) -> str:
    """One of `Backend.options`. They sit on the composites, as `PartitionGraph` keeps those."""
    return str(Graph(region.body).calls()[0].expr.op.attrs[key])


@dataclass(frozen=True)
class Caller:
    """The code that calls a region."""

    host: tvm.target.Target
    is_unpacked: bool = False  # it passes bare pointers, and not DLTensors


_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


@contextlib.contextmanager
def generating_for(
    target: tvm.target.Target, executor: relay.backend.Executor | None = None
) -> Iterator[None]:
    """Tell the code generators that run in the block what TVM does not."""
    is_unpacked = executor is not None and "unpacked-api" in executor and executor["unpacked-api"]
    with target:
        token = _caller.set(Caller(tvm.target.Target(_current_cpu()), bool(is_unpacked)))
    try:
        yield
    finally:
        _caller.reset(token)


def caller_of(region: relay.Function) -> Caller:
    """Under stock `relay.build`, only the target of the partitioning is known."""
    return _caller.get() or Caller(tvm.target.Target(region_option(region, "host")))


def _current_cpu() -> str:
    current = tvm.target.Target.current(allow_none=True)
    for target in (current, None if current is None else current.host):
        if target is not None and target.kind.name in ("llvm", "c"):
            return str(target)
    return "llvm"
