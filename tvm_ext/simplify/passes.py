"""The passes of this stage. Each is a choice of rewrites for the one engine."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

import tvm
from tvm import relay

from tvm_ext.ir.graph import is_static, read_type
from tvm_ext.ir.passes import (
    is_disabled,
    module_pass,
    open_functions,
    typed,
    with_functions,
)
from tvm_ext.simplify import arithmetic, chains, identities, inference, pointwise, scales, tuples
from tvm_ext.simplify.dilation import DilateInsteadOfBatching
from tvm_ext.simplify.engine import Rewrites
from tvm_ext.simplify.inlining import flatten
from tvm_ext.simplify.user_rules import UserRule, UserRules
from tvm_ext.support import findings

Rules = Iterable[UserRule] | UserRules
_Run = Callable[[tvm.IRModule, Counter[str]], tvm.IRModule]
NO_OPS = (*identities.RULES, *tuples.RULES, *chains.RULES)


def DeduplicateConstants() -> tvm.transform.Pass:
    """Make constants of the same dtype, shape and bytes one, across all functions. Bit-exact."""
    return _pass("DeduplicateConstants", Rewrites(share_constants=True).run)


def EliminateNoOps() -> tvm.transform.Pass:
    """Remove operators that change nothing, and merge chains that only rearrange elements."""
    return _pass("EliminateNoOps", Rewrites(rules=NO_OPS).run)


def FoldConstants() -> tvm.transform.Pass:
    """Evaluate calls on constants, unless that would turn a small constant into a large one."""
    return _pass("FoldConstants", Rewrites(fold_constants=True).run)


def Simplify(*, rules: Rules = (), keep_weights: bool = False) -> tvm.transform.Pass:
    """Fold, remove no-ops and merge equal constants and subexpressions, to a fixed point.

    Naming one of the three passes above in `disabled_pass` turns off its share of the work.

    Args:
        rules: Your `DFPatternCallback`s and `ExprMutator`s, which join the fixed point.
        keep_weights: Keep a tensor of zeros that is added, or of ones that is multiplied, since
            `load_params` may replace it.
    """
    ours = partial(_simplify, keep_weights=keep_weights)
    return _with_rules("Simplify", rules, ours)


def ApplyRules(rules: Rules) -> tvm.transform.Pass:
    """Run your rules alone to a fixed point, at every `opt_level`.

    Args:
        rules: `DFPatternCallback`s and `ExprMutator`s.
    """
    return _with_rules("ApplyRules", rules, lambda mod, _: mod, opt_level=0)


def PrepareInference() -> tvm.transform.Pass:
    """Make one flat graph of fixed shapes, without dropout and batch_norm, where possible."""
    return _pass("PrepareInference", _prepare_inference, opt_level=0)


def FoldScales() -> tvm.transform.Pass:
    """Move constant scales, shifts and zero padding into convolutions and dense layers."""
    return _pass(
        "FoldScales", Rewrites(rules=(*scales.RULES, *pointwise.RULES, DilateInsteadOfBatching)).run
    )


def _with_rules(name: str, rules: Rules, ours: _Run, **options: int) -> tvm.transform.Pass:
    """Passes that are given the same `UserRules` share the one turn of a `rewrite_once` rule."""
    given = rules if isinstance(rules, UserRules) else UserRules(rules)

    def run(mod: tvm.IRModule, counts: Counter[str]) -> tvm.IRModule:
        own = given if given is rules else UserRules(given.rules)
        return own.settle(mod, counts, lambda mod: ours(mod, counts))

    return _pass(name, run, **options)


def _pass(name: str, run: _Run, **options: int) -> tvm.transform.Pass:
    def counted(mod: tvm.IRModule) -> tvm.IRModule:
        counts: Counter[str] = Counter()
        mod = run(mod, counts)
        findings.publish("simplify", {"pass": name, "rewrites": dict(sorted(counts.items()))})
        return mod

    return module_pass(name, counted, **options)


def _simplify(mod: tvm.IRModule, counts: Counter[str], keep_weights: bool) -> tvm.IRModule:
    no_ops = () if is_disabled("EliminateNoOps") else NO_OPS
    neutral = arithmetic.DropNeutralScalar if keep_weights else arithmetic.DropNeutralOperand
    rewrites = Rewrites(
        rules=(*no_ops, neutral, *arithmetic.RULES),
        fold_constants=not is_disabled("FoldConstants"),
        share_constants=not is_disabled("DeduplicateConstants"),
        share_subexpressions=True,
    )
    return rewrites.run(mod, counts)


def _prepare_inference(mod: tvm.IRModule, counts: Counter[str]) -> tvm.IRModule:
    rewrites = Rewrites(rules=(*inference.RULES, tuples.TakeTupleField), fold_constants=True)
    if (flat := flatten(mod)) is not mod:
        mod = typed(_with_open_result_type(flat))
    while True:
        made_static = counts[inference.MakeStatic.__name__]
        if (new := rewrites.run(mod, counts)) is mod:
            return mod
        mod = typed(_with_open_result_type(new))
        # Inferring the whole function can fix shapes that a single operator could not.
        if counts[inference.MakeStatic.__name__] == made_static:
            return mod


def _with_open_result_type(mod: tvm.IRModule) -> tvm.IRModule:
    """Forget a dynamic result type of `main`, which would keep its body from becoming static."""
    for name, f in open_functions(mod):
        if name.name_hint == "main" and f.ret_type and not is_static(read_type(f.ret_type)):
            main = relay.Function(f.params, f.body, None, f.type_params, f.attrs, f.span)
            return with_functions(mod, {name: main})
    return mod
