"""One walk over a graph that folds, rewrites and merges until nothing is left to do.

Nodes are settled inputs first, and whatever a rule makes is settled at once. A rule only ever
looks upstream, at settled terms, so a single walk reaches the fixed point.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm import relay

from tvm_ext.ir import free_calls
from tvm_ext.ir.graph import Graph, Kind, Node, address, is_static
from tvm_ext.ir.lets import let_values
from tvm_ext.ir.mutator import Mutator
from tvm_ext.ir.passes import rewrite_functions
from tvm_ext.ir.sizes import FreeExtent
from tvm_ext.simplify import terms
from tvm_ext.simplify.folding import Folder
from tvm_ext.simplify.inlining import used_by_callees
from tvm_ext.simplify.rule import Rule, by_root
from tvm_ext.simplify.sharing import ConstantPool, Subexpressions, scopes
from tvm_ext.simplify.terms import Term


@dataclass(frozen=True, kw_only=True)
class Rewrites:
    """What a pass does."""

    rules: tuple[Callable[[], Rule], ...] = ()
    fold_constants: bool = False
    share_constants: bool = False
    share_subexpressions: bool = False

    def run(self, mod: tvm.IRModule, counts: Counter[str]) -> tvm.IRModule:
        """Rewrite every open function, and add to `counts` how often each rewrite applied."""
        pool = ConstantPool() if self.share_constants else None
        return rewrite_functions(
            mod, lambda graph: _Walk(self, graph, pool, counts).mutate(graph.result)
        )


class _Walk(Mutator[Term]):
    def __init__(
        self, rewrites: Rewrites, graph: Graph, pool: ConstantPool | None, counts: Counter[str]
    ) -> None:
        super().__init__()
        self._graph, self._pool, self._counts = graph, pool, counts
        self._earlier_count = counts.total()
        self._rules = by_root(rewrites.rules)
        self._folder = Folder(graph) if rewrites.fold_constants else None
        self._subexpressions = Subexpressions() if rewrites.share_subexpressions else None
        self._scopes = scopes(graph) if rewrites.share_subexpressions else {}
        self._let_values = let_values(graph) if rewrites.fold_constants else {}
        self._pinned = used_by_callees(graph) if self._let_values else set()
        self._now_static: set[Node] = set()  # nodes whose recorded type is out of date

    def finish(self, result: Term) -> relay.Expr:
        result = self._with_shared_constants(result)
        changed = self._counts.total() > self._earlier_count
        return terms.to_relay(result) if changed else self._graph.result.expr

    def rebuild(self, node: Node, inputs: list[Term]) -> Term:
        term = Term.of(node, inputs)
        has_new_input_types = not self._now_static.isdisjoint(node.inputs)
        if has_new_input_types and node.kind is not Kind.OTHER and not is_static(node.type):
            term.type = terms.inferred_type(term) or node.type
        result = self._without_constant_let(term, node) or self._settle(term, node)
        if (has_new_input_types or result is not term) and result.type != node.type:
            self._now_static.add(node)
        result.uses += len(node.users) - (result in term.inputs)
        return result

    def _without_constant_let(self, term: Term, node: Node) -> Term | None:
        """let v = constant in body -> body, with the constant for v."""
        if not self._let_values:
            return None
        if node.kind is Kind.VAR:
            bound = self._let_values.get(address(node.expr))
            value = replacement = self.made.get(bound)
        elif isinstance(node.expr, relay.Let) and address(node.expr.var) not in self._pinned:
            value, replacement = term.inputs
        else:
            return None
        if value is None or not value.is_constant:
            return None
        self._counts["FoldConstants"] += 1
        return replacement

    def _settle(self, term: Term, node: Node) -> Term:
        if term.settled:
            return term
        if term.node is None:
            term.replaces = term.replaces or node
            for source in term.inputs:
                source.uses += not source.settled
            term.inputs = tuple(self._settle(source, node) for source in term.inputs)
        if (replacement := self._replacement(term, node)) is not None:
            return self._settle(replacement, node)
        term.settled = True
        if term.is_constant:
            return term  # shared only once it is used: most values in a folded chain never are
        term.inputs = tuple(map(self._with_shared_constants, term.inputs))
        if self._subexpressions is None:
            return term
        first = self._subexpressions.shared(term, self._scopes.get(node, ()))
        if first is not term:
            self._counts["EliminateCommonSubexpressions"] += 1
        return first

    def _replacement(self, term: Term, node: Node) -> Term | None:
        folder = None if term.op in free_calls.OPS else self._folder  # those depend on lengths
        if folder and (value := folder.folded(term, node)) is not None:
            self._counts["FoldConstants"] += 1
            return value
        for rule in self._rules.get(term.op or term.kind, ()):
            try:
                replacement = rule.apply(term)
            except FreeExtent:  # whether it holds depends on the lengths
                continue
            if replacement is not None:
                self._counts[type(rule).__name__] += 1
                return replacement
        return None

    def _with_shared_constants(self, term: Term) -> Term:
        if self._pool is None or not term.is_constant:
            return term
        if term.kind is Kind.TUPLE:
            term.inputs = tuple(map(self._with_shared_constants, term.inputs))
            return self._subexpressions.shared(term, ()) if self._subexpressions else term
        first = self._pool.shared(term)
        if first is not term:
            self._counts["DeduplicateConstants"] += 1
        return first
