"""Turning our rewrites into named TVM passes."""

import threading
import weakref
from collections.abc import Callable, Sequence

import tvm
from tvm import relay

from tvm_ext.ir.depth import require_rewritable_depth
from tvm_ext.ir.graph import Graph, address, is_sealed, same, with_body

PREFIX = "tvm_ext.transform."
DEFAULT_LEVEL = 2  # the level of TVM's default PassContext
_INFERRED = "_tvm_ext_inferred"  # on a module's Python object


class _Latest:
    """Holds the graphs that the last pass left unchanged, for the next. It dies with the passes."""

    graphs: Sequence[Graph] = ()
    result: tvm.IRModule | None = None  # which is known to be typed throughout


_LATEST: weakref.WeakValueDictionary[int, _Latest] = weakref.WeakValueDictionary()  # by thread


def module_pass(
    name: str, run: Callable[[tvm.IRModule], tvm.IRModule], *, opt_level: int = DEFAULT_LEVEL
) -> tvm.transform.Pass:
    """The pass `tvm_ext.transform.<name>`. `run` gets a typed module and must not change it."""
    latest = _LATEST.setdefault(threading.get_ident(), _Latest())

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        is_ours = latest.result is not None and same(mod, latest.result)
        latest.result = None
        if not (_is_typed(mod) and (is_ours or _is_typed_throughout(mod, latest))):
            require_rewritable_depth(mod)
            mod = relay.transform.InferType()(mod)
        latest.graphs = graphs_of(mod)
        if (result := run(mod)) is not mod:
            latest.graphs = []
        latest.result = result = typed(result)
        return result

    return tvm.transform.module_pass(transform, opt_level=opt_level, name=PREFIX + name)


def graph_pass(
    name: str, rewrite: Callable[[Graph], relay.Expr], *, opt_level: int = DEFAULT_LEVEL
) -> tvm.transform.Pass:
    """A pass that gives each function the body that `rewrite` makes of its graph."""
    return module_pass(name, lambda mod: rewrite_functions(mod, rewrite), opt_level=opt_level)


def is_disabled(name: str) -> bool:
    """Whether the current context's `disabled_pass` has this pass of ours."""
    return PREFIX + name in list(tvm.transform.PassContext.current().disabled_pass)


def open_functions(mod: tvm.IRModule) -> list[tuple[relay.GlobalVar, relay.Function]]:
    """The Relay functions that passes may rewrite, in the order of their names."""
    found = [
        (name, function)
        for name, function in mod.functions.items()
        if isinstance(function, relay.Function)
        and not is_sealed(function)
        and not (function.attrs is not None and function.attrs.get("SkipOptimization"))
    ]
    return sorted(found, key=lambda pair: pair[0].name_hint)


def rewrite_functions(mod: tvm.IRModule, rewrite: Callable[[Graph], relay.Expr]) -> tvm.IRModule:
    changed = {}
    for name, function in open_functions(mod):
        new = with_body(function, rewrite(Graph.of(function.body)))
        if not same(new, function):
            changed[name] = new
    return with_functions(mod, changed) if changed else mod


def with_functions(
    mod: tvm.IRModule, functions: dict[relay.GlobalVar, tvm.ir.BaseFunc]
) -> tvm.IRModule:
    """A copy of the module with these functions added or replaced."""
    attrs = mod.attrs if mod.attrs is not None and len(mod.attrs.keys()) else None
    merged = {**dict(mod.functions.items()), **functions}
    return tvm.IRModule(merged, mod.type_definitions, attrs, mod.global_infos)


def typed(mod: tvm.IRModule) -> tvm.IRModule:
    """The module with its types inferred; itself if no function is new since the last time."""
    return mod if _is_typed(mod) else relay.transform.InferType()(mod)


def retyped(mod: tvm.IRModule) -> tvm.IRModule:
    """A copy with all types inferred anew, unless `mod` is an earlier result, still unchanged."""
    known, functions = vars(mod).get(_INFERRED), _contents(mod)
    if known is not None and [*map(address, known)] == [*map(address, functions)]:
        return with_functions(mod, {})
    result = relay.transform.InferType()(mod)
    vars(result)[_INFERRED] = _contents(result)
    return result


def _contents(mod: tvm.IRModule) -> list[tvm.Object]:
    return [*mod.functions.values(), *mod.type_definitions.values()]


def _is_typed(mod: tvm.IRModule) -> bool:
    functions = [f for f in mod.functions.values() if isinstance(f, relay.Function)]
    return all(
        f._checked_type_ is not None and f.body._checked_type_ is not None for f in functions
    )


def _is_typed_throughout(mod: tvm.IRModule, latest: _Latest) -> bool:
    """TVM's `rewrite` and `Inline` leave new nodes without a type below old ones that have one."""
    latest.graphs = graphs = graphs_of(mod)
    return all(node.expr._checked_type_ is not None for graph in graphs for node in graph.nodes)


def graphs_of(mod: tvm.IRModule) -> list[Graph]:
    return [Graph.of(function.body) for _, function in open_functions(mod)]
