"""Turning a module of functions and `let`s into one flat graph, as far as that is possible."""

import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, Node, address, is_sealed, same
from tvm_ext.ir.lets import LetSubstitution, let_values
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.operators import is_stateful
from tvm_ext.ir.passes import open_functions, rewrite_functions

_with_fresh_variables = tvm.get_global_func("relay._transform.dedup")


def flatten(mod: tvm.IRModule) -> tvm.IRModule:
    """Inline the calls of plain functions that do not recurse, and substitute `let`s.

    A module with references or stateful operators stays: its `let`s fix the order of effects.
    """
    functions = open_functions(mod)
    nodes = [node for _, function in functions for node in Graph.of(function.body).nodes]
    if not any(isinstance(node.expr, relay.Let) or _callee(node) for node in nodes):
        return mod
    if any(_has_effects(function) for _, function in functions):
        return mod
    mentions = _mentions(mod)
    inlinable = {
        name.name_hint: function
        for name, function in functions
        if name.name_hint not in _reachable(mentions, mentions[name.name_hint])
    }

    def step(graph: Graph) -> relay.Expr:
        body = _inline_calls(graph, inlinable)
        return _substitute_lets(graph) if same(body, graph.result.expr) else body

    while (flatter := rewrite_functions(mod, step)) is not mod:
        mod = flatter
    return _without_inlined_functions(mod, mentions)


def _without_inlined_functions(mod: tvm.IRModule, earlier: dict[str, set[str]]) -> tvm.IRModule:
    """Drop the functions that an entry point used to reach, and that nothing reaches now."""
    entries = earlier.keys() - (set().union(*earlier.values()) - {"main"})
    helpers = _reachable(earlier, entries) - entries
    mod = mod.clone()
    for name in sorted(helpers - _reachable(_mentions(mod), earlier.keys() - helpers)):
        del mod[name]
    return mod


def used_by_callees(graph: Graph) -> set[int]:
    """The addresses of the variables that callees use, where a `Graph` does not look."""
    callees = filter(None, map(_callee, graph.nodes))
    return {address(var) for callee in callees for var in relay.analysis.free_vars(callee)}


def _callee(node: Node) -> relay.Expr | None:
    if node.kind is not Kind.CALL or node.op is not None:
        return None
    callee = node.expr.op
    return None if isinstance(callee, relay.Function) and is_sealed(callee) else callee


def _inline_calls(graph: Graph, global_functions: dict[str, relay.Function]) -> relay.Expr:
    bound = let_values(graph)

    def inline(node: Node, arguments: list[relay.Expr]) -> relay.Expr | None:
        callee = _callee(node)
        if isinstance(callee, relay.Var) and address(callee) in bound:
            var, callee = callee, bound[address(callee)].expr
            if any(same(var, free) for free in relay.analysis.free_vars(callee)):
                return None
            is_closed = isinstance(callee, relay.Function) and is_sealed(callee)
            if is_closed or isinstance(callee, relay.Var | relay.GlobalVar):
                return relay.Call(callee, arguments, node.expr.attrs, None, node.expr.span)
        if isinstance(callee, relay.GlobalVar):
            callee = global_functions.get(callee.name_hint)
        if not isinstance(callee, relay.Function) or len(callee.type_params):
            return None
        copy = _with_fresh_variables(callee)
        return relay.bind(copy.body, dict(zip(copy.params, arguments, strict=True)))

    return rewrite(graph, inline)


def _substitute_lets(graph: Graph) -> relay.Expr:
    pinned = used_by_callees(graph)
    mentioned = {address(node.expr) for node in graph.nodes if node.kind is Kind.VAR}
    values = {
        var: value
        for var, value in let_values(graph).items()
        # A closure may refer to itself, so it goes only once nothing refers to it.
        if var not in pinned and not (isinstance(value.expr, relay.Function) and var in mentioned)
    }
    return LetSubstitution(values).mutate(graph.result)


def _parts(function: tvm.ir.BaseFunc) -> list[relay.Expr]:
    found: list[relay.Expr] = []
    if isinstance(function, relay.Function):
        relay.analysis.post_order_visit(function, found.append)
    return found


def _has_effects(function: relay.Function) -> bool:
    return any(
        isinstance(part, relay.RefCreate | relay.RefRead | relay.RefWrite)
        or (isinstance(part, tvm.ir.Op) and part.name != "nn.dropout" and is_stateful(part.name))
        for part in _parts(function)
    )


def _mentions(mod: tvm.IRModule) -> dict[str, set[str]]:
    """The global names that each function uses."""
    return {
        name.name_hint: {p.name_hint for p in _parts(function) if isinstance(p, relay.GlobalVar)}
        for name, function in mod.functions.items()
    }


def _reachable(mentions: dict[str, set[str]], start: set[str]) -> set[str]:
    found, stack = set(start), list(start)
    while stack:
        new = mentions.get(stack.pop(), set()) - found
        found |= new
        stack.extend(new)
    return found
