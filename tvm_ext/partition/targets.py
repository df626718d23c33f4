"""What each target supports: by TVM's attributes and pattern tables, or by our own back ends."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relay
from tvm.relay.op.contrib.register import get_pattern_table

from tvm_ext import backends
from tvm_ext.backends.backend import Backend, Match, Unsupported
from tvm_ext.ir.graph import Graph, Kind, Node, same, with_body
from tvm_ext.ir.mutator import Mutator, rewrite
from tvm_ext.ir.passes import open_functions, rewrite_functions, typed, with_functions
from tvm_ext.partition.dataflow import already_annotated
from tvm_ext.partition.inline import applied, composite_name
from tvm_ext.support.errors import Error, explained

_HIDDEN = "tvm_ext_hidden.operator"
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
        composites = [
            _composite(m, {"Composite": f"{self.compiler}.{m.kind}"} | self._backend.options)
            for m in matches
        ]
        return _Merging(composites).mutate(graph.result)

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


@dataclass(frozen=True, eq=False)
class _Composite:
    function: relay.Function
    inputs: list[Node]
    results: tuple[Node, ...]


class _Merging(Mutator[relay.Expr]):
    """Calls each composite in place of its results. It is a step between those and its inputs."""

    def __init__(self, composites: Sequence[_Composite]) -> None:
        super().__init__()
        self._makers = {node: composite for composite in composites for node in composite.results}

    def sources(self, step: Node | _Composite) -> Sequence[Node | _Composite]:
        return [self._makers[step]] if step in self._makers else step.inputs

    def rebuild(self, step: Node | _Composite, inputs: list[relay.Expr]) -> relay.Expr:
        if isinstance(step, _Composite):
            return relay.Call(step.function, inputs, span=step.results[-1].expr.span)
        if step not in self._makers:
            return step.with_inputs(inputs)
        results = self._makers[step].results
        if len(results) == 1:
            return inputs[0]
        return relay.TupleGetItem(inputs[0], results.index(step))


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
    hidden = False
    for rank, target in enumerate(targets):
        if target.has_composites:
            visible = _hide(mod, [earlier for earlier in targets[:rank] if earlier.has_checks])
            hidden |= visible is not mod
            mod = target.merge_composites(visible)
    return typed(rewrite_functions(mod, lambda graph: rewrite(graph, _reveal))) if hidden else mod


def with_source_layers(mod: tvm.IRModule, targets: Sequence[Target]) -> tvm.IRModule:
    """Another's target is asked about simplified operators, so no target after it takes any yet."""
    for target in targets:
        if not isinstance(target, OwnTarget):
            break
        mod = target.merge_source_layers(mod)
    return mod


def _hide(mod: tvm.IRModule, earlier: Sequence[Target]) -> tvm.IRModule:
    """Wrap the operators that are spoken for in functions, where no pattern sees them."""

    def hide_in(graph: Graph) -> relay.Expr:
        annotated = already_annotated(graph)

        def rule(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
            if node.op and (node in annotated or any(t.refusal(node) is None for t in earlier)):
                params = [relay.Var("hidden", source.expr.checked_type) for source in node.inputs]
                attrs = {"Composite": _HIDDEN, "PartitionedFromPattern": ""}
                return relay.Call(_function(params, node.with_inputs(params), attrs), inputs)
            return None

        return rewrite(graph, rule)

    return typed(rewrite_functions(mod, hide_in))


def _reveal(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
    return applied(node.expr.op, inputs) if composite_name(node) == _HIDDEN else None


def _composite(match: Match, attrs: Mapping[str, Any]) -> _Composite:
    """A function of the match's nodes that holds their constants."""
    inner: dict[Node, relay.Expr] = {}
    params: dict[Node, relay.Var] = {}
    for node in match.nodes:
        for source in node.inputs:
            if source.kind is Kind.CONSTANT:
                inner[source] = source.expr
            elif source not in inner:
                inner[source] = params[source] = relay.Var("input", source.expr.checked_type)
        inner[node] = node.with_inputs([inner[source] for source in node.inputs])
    results = [inner[node] for node in match.results]
    body = results[0] if len(results) == 1 else relay.Tuple(results)
    attrs = {**attrs, **match.attrs, "PartitionedFromPattern": ""}  # keeps TVM's patterns out
    return _Composite(_function(list(params.values()), body, attrs), list(params), match.results)


def _function(params: list[relay.Var], body: relay.Expr, attrs: dict[str, Any]) -> relay.Function:
    return relay.Function(params, body, attrs=tvm.ir.make_node("DictAttrs", **attrs))
