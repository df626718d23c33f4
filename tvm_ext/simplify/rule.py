"""Our local rewrites, as `DFPatternCallback`s.

TVM's rewriter walks the graph and infers its types once per callback. A rule works there too, but
our passes look it up by the operator at its root, and match its pattern against terms.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from functools import cached_property

import tvm
from tvm import relay
from tvm.relay import dataflow_pattern as patterns

from tvm_ext.ir.graph import Graph, Node
from tvm_ext.simplify.patterns import Pattern, Root
from tvm_ext.simplify.terms import Term, to_relay


class Rule(patterns.DFPatternCallback):
    """One identity. A subclass gives `matches` and `replace`."""

    needs_static_shapes = True  # at the root and its inputs

    def __init__(self) -> None:
        super().__init__(require_type=True)
        self.pattern = self.matches()

    def matches(self) -> patterns.DFPattern:
        raise NotImplementedError

    def replace(self, root: Term) -> Term | None:
        """What a match becomes; None declines."""
        raise NotImplementedError

    def apply(self, term: Term) -> Term | None:
        if not self.compiled.match(term, {}) or (self.needs_static_shapes and not term.is_static):
            return None
        return self.replace(term)

    def callback(self, pre: relay.Expr, post: relay.Expr, node_map: tvm.ir.Map) -> relay.Expr:
        terms: dict[Node, Term] = {}
        for node in Graph(post).nodes:
            if node.expr._checked_type_ is None:
                relay.transform.InferTypeLocal(node.expr)
            terms[node] = root = Term.of(node, [terms[source] for source in node.inputs])
            root.uses = len(node.users)
        return to_relay(self.apply(root) or root)

    @cached_property
    def compiled(self) -> Pattern:
        return Pattern.of(self.pattern)


def call_of(ops: str | Iterable[str], *arguments: patterns.DFPattern) -> patterns.DFPattern:
    """A call of one of these operators; on any arguments, if none are given."""
    names = [ops] if isinstance(ops, str) else ops
    either = functools.reduce(operator.or_, map(patterns.is_op, names))
    return patterns.CallPattern(either, list(arguments) or None)


@functools.cache
def by_root(rule_types: tuple[Callable[[], Rule], ...]) -> dict[Root, list[Rule]]:
    """The rules that can match at each root, in their given order."""
    index: dict[Root, list[Rule]] = {}
    for rule_type in rule_types:
        rule = rule_type()
        for root in dict.fromkeys(rule.compiled.roots() or ()):
            index.setdefault(root, []).append(rule)
    return index
