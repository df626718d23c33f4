"""The passes that set the customised operators aside, and put them back."""

from collections.abc import Iterator

import tvm
from tvm import relay
from tvm.target import Target

from tvm_ext.customization.groups import fusion_groups
from tvm_ext.customization.hooks import ALTER_LAYOUT, STRATEGY, users_hooks
from tvm_ext.customization.records import tuners_in_scope
from tvm_ext.ir.composites import (
    HIDDEN,
    Composite,
    applied,
    composite_name,
    from_constants,
    hidden,
    merged,
)
from tvm_ext.ir.graph import Graph, Kind, Node
from tvm_ext.ir.kept import Kept, alone
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import module_pass, rewrite_functions, typed
from tvm_ext.layout.custom import has_own_rule
from tvm_ext.support import stock
from tvm_ext.support.target import resolve_target

Known = dict[str, Kept | None]  # by operator


def KeepCustomized(
    target: Target | str | None = None, *, records: bool = True
) -> tvm.transform.Pass:
    """Hide from our passes the operators that you have customised, so that TVM compiles them.

    That is each one with a legalisation hook, an `FTVMAlterOpLayout` hook or a strategy of yours,
    and each fused group with an AutoTVM, auto-scheduler or MetaSchedule record in scope.

    Args:
        target: A TVM target. The default is the current one, or else this machine's CPU.
        records: Look for records too. They are made for graphs whose scales are folded.
    """
    return keep_customized(target, records=records, known=None)


def keep_customized(
    target: Target | str | None, *, records: bool, known: Known | None
) -> tvm.transform.Pass:
    """Asking about an operator takes milliseconds, so the passes of one build share `known`."""

    def run(mod: tvm.IRModule) -> tvm.IRModule:
        resolved = resolve_target(target)
        if records and tuners_in_scope():
            mod = typed(rewrite_functions(mod, lambda graph: _keep_tuned(graph, resolved)))
        kept = {} if known is None else known
        hooked = rewrite_functions(mod, lambda graph: _keep_hooked(graph, resolved, kept))
        if hooked is mod:
            return mod
        return rewrite_functions(typed(hooked), lambda graph: _folded(graph, resolved))

    return module_pass("KeepCustomized", run, opt_level=0)


def ReleaseCustomized(target: Target | str | None = None) -> tvm.transform.Pass:
    """Put back what `KeepCustomized` hid, for a stock build that has `AlterOpLayout` off.

    An operator whose layout your hook or record chooses comes back in that layout.

    Args:
        target: A TVM target. The default is the current one, or else this machine's CPU.
    """

    def release(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
        if composite_name(node) != HIDDEN:
            return None
        if not ((kept := Kept.of(node)) and kept.is_scheduled):
            return applied(node.expr.op, inputs)
        steps = [relay.transform.CanonicalizeOps(), relay.transform.AlterOpLayout()]
        with resolve_target(target), stock.safe_context(allow=stock.LAYOUT_PASSES):
            main = tvm.transform.Sequential([*steps, relay.transform.FoldConstant()])(
                alone(node.expr.op, node.inputs)
            )
        pairs = zip(node.inputs, inputs, strict=True)
        return applied(main["main"], [new for old, new in pairs if old.kind is not Kind.CONSTANT])

    def run(mod: tvm.IRModule) -> tvm.IRModule:
        with stock.quiet_and_offline():
            return rewrite_functions(mod, lambda graph: rewrite(graph, release))

    return module_pass("ReleaseCustomized", run, opt_level=0)


def _keep_hooked(graph: Graph, target: Target, known: Known) -> relay.Expr:
    composites = []
    for call in graph.calls():
        if call.op and call.op not in known:
            known[call.op] = _hooked(call.op, target)
        # Our passes leave a dynamic call alone, and may yet fix its shape.
        if call.op and (kept := known[call.op]) and call.is_static:
            composites.append(kept.hide(call))
    return merged(graph, composites)


def _hooked(op: str, target: Target) -> Kept | None:
    alters = stock.is_enabled(relay.transform.AlterOpLayout())
    hooks = users_hooks(op, target, alters_layouts=alters)
    names = {name for name, _ in hooks}
    # With a layout rule, the user has asked for the operator to take part in our passes.
    if not hooks or (has_own_rule(op) and ALTER_LAYOUT not in names):
        return None
    yours = " and ".join(f"your {name} of {owner}" for name, owner in hooks)
    return Kept(f"{op}: {yours}", not names.isdisjoint({ALTER_LAYOUT, STRATEGY}))


def _folded(graph: Graph, target: Target) -> relay.Expr:
    """Have TVM evaluate the kept calls of constants, which our folding does not look into."""
    constant = from_constants(graph)

    def fold(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
        if node not in constant or Kept.of(node) is None:
            return None
        main = relay.Function([], applied(node.expr.op, inputs))
        with stock.quiet_and_offline(), stock.safe_context():
            value = relay.optimize(tvm.IRModule.from_expr(main), target)[0]["main"].body
        return relay.Constant(value.data) if isinstance(value, relay.Constant) else None

    return rewrite(graph, fold)


def _keep_tuned(graph: Graph, target: Target) -> relay.Expr:
    is_flat = all(node.kind is not Kind.OTHER and node.is_static for node in graph.nodes)
    return merged(graph, list(_tuned_groups(graph, target)) if is_flat else [])


def _tuned_groups(graph: Graph, target: Target) -> Iterator[Composite]:
    constant, tuners = from_constants(graph), tuners_in_scope()
    for group in fusion_groups(graph):
        if group[-1] in constant:
            continue
        composite = hidden(*group)
        mod = alone(composite.function, composite.inputs)
        with stock.quiet_and_offline():
            tuner = next((name for name, covers in tuners.items() if covers(mod, target)), None)
        if tuner is not None:
            names = ", ".join(dict.fromkeys(node.op for node in group if node.op))
            yield Kept(f"{names}: your {tuner} record", is_scheduled=True).hide(*group)
