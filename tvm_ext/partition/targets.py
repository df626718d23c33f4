"""What each target supports: by TVM's attributes and pattern tables, or by our own back ends."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tvm
from tvm import relay
from tvm.relay.op.contrib.register import get_pattern_table

from tvm_ext import backends
from tvm_ext.backends.backend import Backend, Estimate, Match, Unsupported
from tvm_ext.ir.composites import Composite, composite_name, hidden, merged, revealed
from tvm_ext.ir.graph import Graph, Node, same, with_body
from tvm_ext.ir.passes import open_functions, rewrite_functions, typed, with_functions
from tvm_ext.partition.dataflow import already_annotated
from tvm_ext.support.errors import Error, explained

_CHECK_REMEDY = "Make the check return False for what the back end cannot run."


class Target:
    """A back end that TVM knows by its `target.<name>` attributes and its pattern table."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.compiler = name  # the functions' Compiler attribute, and the composites' prefix
        self._checks: dict[str, Callable[[relay.Call], Any] | None] = {}

    @property
    def has_composites(self) -> bool:
        return bool(get_pattern_table(self.name))

    @property
    def has_checks(self) -> bool:
        return bool(relay.op.get("add").has_attr(f"target.{self.name}"))

    def merge_composites(self, mod: tvm.IRModule) -> tvm.IRModule:
        # Stock MergeComposite overwrites `main` with each function that it visits.
        for entry in get_pattern_table(self.name) or ():
            mod = self._merge_pattern(mod, *entry)
        return mod

    def _merge_pattern(
        self, mod: tvm.IRModule, name: str, pattern: Any, check: Callable = lambda _: True
    ) -> tvm.IRModule:
        changed = {}
        for var, function in open_functions(mod):
            with explained(f'the pattern "{name}" of "{self.name}" raised', _CHECK_REMEDY):
                body = pattern.partition(
                    function.body, {"Composite": name}, lambda root: bool(check(root))
                )
            if not same(body, function.body):
                changed[var] = with_body(function, body)
        return typed(with_functions(mod, changed)) if changed else mod

    def refusal(self, node: Node) -> str | None:
        """Why this target does not take a call; None if it does."""
        if node.op is None:
            prefix, dot, _ = (composite_name(node) or "").partition(".")
            return None if dot and prefix == self.compiler else "not one of its composites"
        return self._operator_refusal(node, node.op)

    def _operator_refusal(self, node: Node, op: str) -> str | None:
        if op not in self._checks:
            attribute = f"target.{self.name}"
            self._checks[op] = relay.op.get(op).get_attr(attribute) if self.has_checks else None
        if (check := self._checks[op]) is None:
            return "unsupported operator"
        with explained(f'the support check of "{self.name}" for {op} raised', _CHECK_REMEDY):
            return None if check(node.expr) else "its support check declined"

    def is_worthwhile(self, node: Node) -> bool:
        """Whether a call that this target takes is reason enough for a region."""
        return True

    def review(self, region: Callable[[], relay.Function]) -> dict[int, str]:
        """Which of a finished region's calls, by position, must go back to the host, and why."""
        return {}

    def estimate(self, region: Callable[[], relay.Function]) -> Estimate | None:
        return None


class OwnTarget(Target):
    """One of the back ends in `tvm_ext.backends`. All that it takes becomes a composite."""

    has_composites = True
    has_checks = False

    def __init__(self, name: str, backend: Backend) -> None:
        super().__init__(name.split()[0])  # its options follow
        self.compiler = backend.compiler
        self._backend = backend

    def merge_composites(self, mod: tvm.IRModule) -> tvm.IRModule:
        return typed(rewrite_functions(self.merge_source_layers(mod), self._merge_matches))

    def merge_source_layers(self, mod: tvm.IRModule) -> tvm.IRModule:
        changed = {}
        for var, function in open_functions(mod):
            graph = Graph.of(function.body)
            if matches := self._backend.source_layers(function, graph):
                changed[var] = with_body(function, self._merged(graph, matches))
        return typed(with_functions(mod, changed)) if changed else mod

    def _merge_matches(self, graph: Graph) -> relay.Expr:
        matches = []
        taken: set[Node] = set()
        for node in graph.calls():
            if node.op and node not in taken:
                try:
                    matches.append(self._backend.match(node, taken))
                except Unsupported:
                    continue
                taken.update(matches[-1].nodes)
        return self._merged(graph, matches)

    def _merged(self, graph: Graph, matches: Sequence[Match]) -> relay.Expr:
        def composite(match: Match) -> Composite:
            name = {"Composite": f"{self.compiler}.{match.kind}"}
            attrs = {**name, **self._backend.options, **match.attrs}
            return Composite.of(match.nodes, attrs, results=match.results, holds_constants=True)

        return merged(graph, [composite(match) for match in matches])

    def _operator_refusal(self, node: Node, op: str) -> str | None:
        try:
            self._backend.match(node, set())
        except Unsupported as refusal:
            return str(refusal)
        return "it overlaps a group of operators that was matched first"

    def is_worthwhile(self, node: Node) -> bool:
        return (composite_name(node) or "").partition(".")[2] not in self._backend.minor_kinds

    def review(self, region: Callable[[], relay.Function]) -> dict[int, str]:
        return self._backend.review(region)

    def estimate(self, region: Callable[[], relay.Function]) -> Estimate | None:
        return self._backend.estimate(region)


def resolve(names: Sequence[str], mod: tvm.IRModule) -> list[Target]:
    targets: dict[str, Target] = {}
    for name in dict.fromkeys(names):
        has_generator = tvm.get_global_func(f"relay.ext.{name}", allow_missing=True) is not None
        backend = None if has_generator else backends.find(name)
        target = Target(name) if backend is None else OwnTarget(name, backend)
        if not (has_generator or target.has_composites or target.has_checks or _used(target, mod)):
            raise Error(
                f'unknown back end "{name}". Use "dnnl" or "ethos-u", or import the package that '
                f'registers its "target.{name}" attributes or its pattern table.'
            )
        if (other := targets.setdefault(target.compiler, target)) is not target:
            raise Error(f'"{other.name}" and "{name}" are the same back end. Name it once.')
    return list(targets.values())


def _used(target: Target, mod: tvm.IRModule) -> bool:
    calls = (call for _, f in open_functions(mod) for call in Graph.of(f.body).calls())
    return any(target.refusal(call) is None for call in calls)


def with_composites(mod: tvm.IRModule, targets: Sequence[Target]) -> tvm.IRModule:
    """Merge each target's composites. None swallows an operator that an earlier target takes."""
    has_hidden = False
    for rank, target in enumerate(targets):
        if target.has_composites:
            visible = typed(rewrite_functions(mod, partial(_hide, earlier=targets[:rank])))
            has_hidden |= visible is not mod
            mod = target.merge_composites(visible)
    return typed(rewrite_functions(mod, revealed)) if has_hidden else mod


def spoken_for(graph: Graph, targets: Sequence[Target]) -> list[Node]:
    """The plain operators that these targets take, or that an earlier pass has annotated."""
    annotated, checking = already_annotated(graph), [t for t in targets if t.has_checks]
    return [
        node
        for node in graph.calls()
        if node.op and (node in annotated or any(t.refusal(node) is None for t in checking))
    ]


def _hide(graph: Graph, earlier: Sequence[Target]) -> relay.Expr:
    """Wrap the operators that are spoken for in functions, where no pattern sees them."""
    return merged(graph, [hidden(node) for node in spoken_for(graph, earlier)])
