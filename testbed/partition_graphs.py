"""Random graphs, targets that support some of their operators, and independent checks."""

import functools
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, Node

Steps = list[tuple[str, list[int]]]

UNARY: dict[str, np.ufunc] = {"negative": np.negative, "abs": np.abs, "sin": np.sin, "cos": np.cos}
BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "subtract": np.subtract,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
SUPPORT = {"A": ("negative", "add"), "B": ("abs", "subtract"), "C": ("sin", "maximum")}


@functools.cache
def target(*ops: str, check: Callable[[relay.Call], bool] | None = None) -> str:
    """The name of a new target that says yes to these operators."""
    name = f"test{target.cache_info().currsize}"
    for op in ops:
        tvm.ir.register_op_attr(op, f"target.{name}", check or (lambda _: True))
    return name


def targets(count: int) -> list[str]:
    return [target(*ops) for ops in list(SUPPORT.values())[:count]]


def random_steps(seed: int, size: int, count: int, reach: int = 6) -> Steps:
    """(operator, inputs) pairs, where -1 is the graph's input; `count` targets share the work."""
    rng = random.Random(seed)
    pool = [op for ops in list(SUPPORT.values())[:count] for op in ops] * 2 + ["cos", "minimum"]
    steps = []
    for index in range(size):
        op = rng.choice(pool)
        sources = [rng.randrange(max(-1, index - reach), index) for _ in range(1 + (op in BINARY))]
        steps.append((op, sources))
    return steps


def plain_graph(steps: Steps) -> tuple[list[list[int]], list[str | None]]:
    """The inputs and the target of each step, as the solvers take them."""
    owner = {op: name for name, supported in SUPPORT.items() for op in supported}
    return [sorted(set(sources) - {-1}) for _, sources in steps], [owner.get(op) for op, _ in steps]


def to_module(steps: Steps) -> tvm.IRModule:
    x = relay.var("x", shape=(4,))
    values = {-1: x}
    for index, (op, sources) in enumerate(steps):
        values[index] = getattr(relay, op)(*(values[source] for source in sources))
    used = {source for _, sources in steps for source in sources}
    body = relay.Tuple([values[index] for index in range(len(steps)) if index not in used])
    return relay.transform.InferType()(tvm.IRModule.from_expr(relay.Function([x], body)))


def interpret(mod: tvm.IRModule, function: relay.Function, *arguments: Any) -> Any:
    """Run a partitioned random graph in NumPy, each external function as one step."""
    values: dict[Node, Any] = {}
    bound = dict(zip(function.params, arguments, strict=True))
    for node in Graph(function.body).nodes:
        inputs = [values[source] for source in node.inputs]
        if node.kind is Kind.VAR:
            values[node] = bound[node.expr]
        elif node.kind is Kind.TUPLE:
            values[node] = inputs
        elif node.kind is Kind.ITEM:
            values[node] = inputs[0][node.index]
        elif node.op:
            values[node] = (UNARY | BINARY)[node.op](*inputs)
        else:
            values[node] = interpret(mod, mod[node.expr.op], *inputs)
    return values[node]


def regions(mod: tvm.IRModule) -> list[relay.Function]:
    found = [
        (var.name_hint, f) for var, f in mod.functions.items() if "Compiler" in (f.attrs or {})
    ]
    return [function for _, function in sorted(found, key=lambda pair: pair[0])]


def ops(function: relay.Function) -> list[str]:
    return [node.op for node in Graph(function.body).calls() if node.op]


def is_acyclic(inputs: Sequence[Iterable[int]], groups: Iterable[Iterable[int]]) -> bool:
    """Whether the graph can still be run when each group is one step."""
    step = {node: ("group", number) for number, group in enumerate(groups) for node in group}
    needs: dict[object, set[object]] = {}
    for node, sources in enumerate(inputs):
        own = step.get(node, node)
        needs.setdefault(own, set()).update({step.get(s, s) for s in sources} - {own})
    while runnable := {own for own, sources in needs.items() if not sources}:
        needs = {own: sources - runnable for own, sources in needs.items() if own not in runnable}
    return not needs


def exact_minimum(inputs: Sequence[Collection[int]], labels: Sequence[str | None]) -> int:
    """The fewest regions, by a breadth-first search over all orders of the targets."""

    def closure(start: Iterable[int], label: str | None) -> frozenset[int]:
        done = set(start)
        for node, sources in enumerate(inputs):
            if labels[node] == label and done.issuperset(sources):
                done.add(node)
        return frozenset(done)

    states, count = {closure((), None)}, 0
    while all(len(state) < len(inputs) for state in states):
        names = set(labels) - {None}
        states = {
            closure(closure(state, name), None) for state in states for name in names
        } - states
        count += 1
    return count
