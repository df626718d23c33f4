"""Running a user's `DFPatternCallback`s and `ExprMutator`s until none of them changes anything."""

from collections import Counter
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import TypeAlias

import tvm
from tvm import relay
from tvm.relay import dataflow_pattern as patterns

from tvm_ext.ir.graph import Graph, Kind, Node, same, with_body
from tvm_ext.ir.mutator import Mutator
from tvm_ext.ir.passes import graphs_of, open_functions, typed, with_functions
from tvm_ext.simplify.patterns import Bound, NeedsTvm, Pattern
from tvm_ext.support.errors import Error, explained

UserRule: TypeAlias = patterns.DFPatternCallback | relay.ExprMutator
MOST_ROUNDS = 100  # as in TVM's `rewrite`
# A rule that feeds itself may double the graph each round, and would never reach the last one.
_MOST_GROWTH, _SMALL_GRAPH_NODES = 50, 200
_SAFE_RECURSION_NODES = 1000  # TVM's ExprMutator overflows at depth 3,300


class UserRules:
    """The rules of one build. One with `rewrite_once` retires when it has changed something."""

    def __init__(self, rules: Iterable[UserRule] | UserRule) -> None:
        self.rules = list(rules) if isinstance(rules, Iterable | tvm.ir.Array) else [rules]
        for rule in self.rules:
            if not isinstance(rule, UserRule):
                raise Error(
                    f"rules has {rule!r}. Give instances of DFPatternCallback or relay.ExprMutator."
                )
            if isinstance(rule, patterns.DFPatternCallback) and rule.pattern is None:
                raise Error(f"the rule {_name(rule)} has no pattern. Set self.pattern in __init__.")

    def settle(
        self,
        mod: tvm.IRModule,
        counts: Counter[str],
        ours: Callable[[tvm.IRModule], tvm.IRModule] = lambda mod: mod,
    ) -> tvm.IRModule:
        """Give each rule a turn, and then `ours`, until a round changes nothing."""
        if not self.rules:
            return ours(mod)
        graphs = graphs_of(mod)  # held, so that a rule that changes nothing does not cost a reading
        most_nodes = _MOST_GROWTH * max(_size(graphs), _SMALL_GRAPH_NODES)
        for _ in range(MOST_ROUNDS):
            start, restless = mod, []
            for rule in list(self.rules):
                if (changed := _turn(rule, mod)) is not mod:
                    mod, graphs = changed, graphs_of(changed)
                    counts[_name(rule)] += 1
                    restless.append(_name(rule))
                    if getattr(rule, "rewrite_once", False):
                        self.rules.remove(rule)
            if (mod := typed(ours(mod))) is start:
                return mod
            if _size(graphs := graphs_of(mod)) > most_nodes:
                break
        raise Error(
            f"the rule {' and the rule '.join(restless)} never settles: it still changes the "
            "module round after round. Make it leave its own result alone, and what Simplify makes "
            "of that, or give it rewrite_once=True."
        )


def _name(rule: UserRule) -> str:
    return type(rule).__name__


def _size(graphs: list[Graph]) -> int:
    return sum(len(graph.nodes) for graph in graphs)


def _turn(rule: UserRule, mod: tvm.IRModule) -> tvm.IRModule:
    changed = {}
    with explained(f"the rule {_name(rule)} failed", "Mend it, or leave it out."):
        for name, function in open_functions(mod):
            is_mutator = isinstance(rule, relay.ExprMutator)
            new = _mutated(rule, function) if is_mutator else _rewritten(rule, function, mod)
            if not same(new, function) and not tvm.ir.structural_equal(new, function):
                changed[name] = new
        return relay.transform.InferType()(with_functions(mod, changed)) if changed else mod


def _mutated(rule: relay.ExprMutator, function: relay.Function) -> relay.Function:
    nodes = Graph.of(function.body).nodes
    rule.memo_map = {}
    try:
        # Visiting the inputs first fills the memo, so that no visit recurses far.
        for node in nodes if len(nodes) > _SAFE_RECURSION_NODES else ():
            rule.visit(node.expr)
        return rule.visit(function)
    finally:
        rule.memo_map = {}


def _rewritten(
    rule: patterns.DFPatternCallback, function: relay.Function, mod: tvm.IRModule
) -> relay.Function:
    """One sweep of TVM's `rewrite`: by our matcher on a flat graph, and else by TVM's own."""
    graph = Graph.of(function.body)
    try:
        matches = _matches(Pattern.of(rule.pattern), graph)
    except NeedsTvm:
        settings = {"require_type": rule.require_type, "rewrite_once": True}
        once = SimpleNamespace(pattern=rule.pattern, callback=rule.callback, **settings)
        return patterns.rewrite([once], function, mod)
    return (
        with_body(function, _Rewriter(rule, matches).mutate(graph.result)) if matches else function
    )


def _matches(pattern: Pattern, graph: Graph) -> dict[Node, Bound]:
    """From the result upwards. Matches do not overlap, and none has an inner value that escapes."""
    roots = pattern.roots()
    if roots is None or any(
        n.kind is Kind.OTHER or (n.kind is Kind.CALL and not n.op) for n in graph.nodes
    ):
        raise NeedsTvm
    order = {node: number for number, node in enumerate(graph.nodes)}
    matches: dict[Node, Bound] = {}
    taken: set[Node] = set()
    for root in reversed(graph.nodes):
        bound: Bound = {}
        if (
            root in taken
            or not (root.op in roots or root.kind in roots)
            or not pattern.match(root, bound)
        ):
            continue
        inner = _inner_nodes(root, bound)
        outside = [user for node in inner - {root} for user in node.users if user not in inner]
        if taken.isdisjoint(inner) and _leads_only_to(root, outside, order):
            matches[root] = bound
            taken |= inner
    return matches


def _inner_nodes(root: Node, bound: Bound) -> set[Node]:
    """What lies between the root and the match's inputs."""
    inputs = {subject for part, subject in bound.items() if not part.parts and not part.is_open}
    inputs |= {x for part, subject in bound.items() if part.is_open for x in subject.inputs}
    inner, waiting = set(), [root]
    while waiting:
        if (node := waiting.pop()) not in inner and node not in inputs:
            inner.add(node)
            waiting += node.inputs
    return inner


def _leads_only_to(root: Node, nodes: list[Node], order: dict[Node, int]) -> bool:
    seen = {root}
    while nodes:
        if order[node := nodes.pop()] > order[root]:
            return False
        if node not in seen:
            seen.add(node)
            nodes += node.users
    return True


class _Rewriter(Mutator[relay.Expr]):
    def __init__(self, rule: patterns.DFPatternCallback, matches: dict[Node, Bound]) -> None:
        super().__init__()
        self._rule, self._matches = rule, matches
        self._new: dict[Node, relay.Expr] = {}

    def rebuild(self, node: Node, inputs: list[relay.Expr]) -> relay.Expr:
        post = self._new[node] = _with_old_type(node, inputs)
        if (bound := self._matches.get(node)) is not None:
            node_map = {
                part.source: [relay.op.get(x) if isinstance(x, str) else self._new[x]]
                for part, x in bound.items()
            }
            post = self._new[node] = self._rule.callback(
                node.expr, post, tvm.runtime.convert(node_map)
            )
            if not isinstance(post, relay.Expr):
                raise TypeError(f"its callback returned {post!r}, which is no Relay expression")
        return post


def _with_old_type(node: Node, inputs: list[relay.Expr]) -> relay.Expr:
    """Callbacks read the types of rebuilt expressions, which TVM's rewriter copies."""
    if node.kind is Kind.CALL:
        return relay.expr.CallWithFields(node.expr, None, inputs, None, None, None, None)
    if node.kind is Kind.TUPLE:
        return relay.expr.TupleWithFields(node.expr, inputs, None, None)
    if node.kind is Kind.ITEM:
        return relay.expr.TupleGetItemWithFields(node.expr, inputs[0], None, None, None)
    return node.expr
