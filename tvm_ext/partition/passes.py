"""The passes `Partition`, `ClaimOperators` and `AnnotateAndMerge`."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

import tvm
from tvm import relay

from tvm_ext.ir.composites import composite_name, operators, revealed
from tvm_ext.ir.graph import Graph, with_body
from tvm_ext.ir.passes import (
    is_disabled,
    module_pass,
    open_functions,
    rewrite_functions,
    typed,
    with_functions,
)
from tvm_ext.partition.claims import with_claims
from tvm_ext.partition.cost import Cost, TransferCost
from tvm_ext.partition.dataflow import straightened
from tvm_ext.partition.placement import Placement, Rules, place
from tvm_ext.partition.regions import Region
from tvm_ext.partition.rewrite import with_annotations, with_calls
from tvm_ext.partition.targets import resolve, with_composites
from tvm_ext.support import findings
from tvm_ext.support.errors import Error, explained


def Partition(
    targets: str | Sequence[str],
    *,
    connected: bool = False,
    cost: Cost | bool | None = None,
    mod_name: str = "default",
) -> tvm.transform.Pass:
    """Move what the targets support into the fewest external functions. Bit-exact.

        relu(x) * tanh(x) + y  ->  @npu_0(x, tanh(x), y)      if "npu" lacks only tanh

    Args:
        targets: Names of back ends. An operator goes to the first that supports it.
        connected: Keep unrelated parts out of one region.
        cost: A function of a `Region`, or True for `TransferCost()`. With it, only regions of
            negative cost are offloaded.
        mod_name: Goes into the functions' names, as in `PartitionGraph`.
    """
    names = _names(targets)
    if not (cost is None or isinstance(cost, bool) or callable(cost)):
        raise Error(f"cost is {cost!r}. Give True, or a function from a region to a number.")
    rules = Rules(connected=connected, cost=TransferCost() if cost is True else cost or None)

    def run(mod: tvm.IRModule) -> tvm.IRModule:
        mod = typed(rewrite_functions(mod, revealed))
        prepared, placements = _place_all(mod, names, rules)
        symbols = _symbols(placements, mod, mod_name)
        functions = {}
        for var, placement in placements.items():
            if placement.regions or (placement.returned and _has_composites(mod[var])):
                callees = {region: relay.GlobalVar(symbols[region]) for region in placement.regions}
                for number, (region, callee) in enumerate(callees.items()):
                    functions[callee] = _external(region, symbols[region], number)
                functions[var] = with_body(prepared[var], with_calls(placement, callees))
        _publish(placements, symbols)
        return with_functions(mod, functions) if functions else mod

    return module_pass("Partition", run, opt_level=0)


def ClaimOperators(targets: str | Sequence[str]) -> tvm.transform.Pass:
    """Match the back ends on the operators as they are written. `Partition` must follow. Bit-exact.

        batch_norm(conv2d(x, w))  ->  fn[Composite="npu.conv_bn"](x, w)

    The passes in between, which would fold the batch_norm away, see one opaque call.

    Args:
        targets: Names of back ends, as for `Partition`.
    """
    names = _names(targets)

    def run(mod: tvm.IRModule) -> tvm.IRModule:
        return mod if is_disabled("Partition") else with_claims(mod, resolve(names, mod))

    return module_pass("ClaimOperators", run, opt_level=0)


def AnnotateAndMerge(targets: str | Sequence[str]) -> tvm.transform.Pass:
    """Mark few connected regions for stock `PartitionGraph`. Bit-exact.

        tanh(relu(x) + y)  ->  tanh(end(relu(begin(x)) + begin(y)))

    Stands in for `MergeComposite`, `AnnotateTarget` and `MergeCompilerRegions`.

    Args:
        targets: Names of back ends. An operator goes to the first that supports it.
    """
    names = _names(targets)

    def run(mod: tvm.IRModule) -> tvm.IRModule:
        mod = typed(rewrite_functions(mod, revealed))
        prepared, placements = _place_all(mod, names, Rules(connected=True, needs_input=True))
        functions = {
            var: with_body(prepared[var], with_annotations(placement))
            for var, placement in placements.items()
            if placement.regions
        }
        _publish(placements, {})
        return with_functions(mod, functions) if functions else mod

    return module_pass("AnnotateAndMerge", run, opt_level=0)


def _names(targets: str | Sequence[str]) -> list[str]:
    names = [targets] if isinstance(targets, str) else list(targets)
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise Error(f'{wrong[0]!r} is no name of a back end. Give names, as in ["dnnl"].')
    return [str(name) for name in names]


def _place_all(
    mod: tvm.IRModule, names: list[str], rules: Rules
) -> tuple[tvm.IRModule, dict[relay.GlobalVar, Placement]]:
    if not names:
        return mod, {}
    targets = resolve(names, mod)
    mod = with_composites(typed(rewrite_functions(mod, straightened)), targets)
    return mod, {var: place(Graph.of(f.body), targets, rules) for var, f in open_functions(mod)}


def _has_composites(function: relay.Function) -> bool:
    """They become plain operators again when a target gives them back."""
    return any(map(composite_name, Graph.of(function.body).calls()))


def _symbols(
    placements: dict[relay.GlobalVar, Placement], mod: tvm.IRModule, mod_name: str
) -> dict[Region, str]:
    """Names in the style of `PartitionGraph`'s, which are C identifiers."""
    taken = {str(var.name_hint) for var in mod.get_global_vars()}
    numbers = itertools.count()

    def candidates(stem: str) -> Iterator[str]:
        return (re.sub(r"\W", "_", f"{stem}_{number}", flags=re.ASCII) for number in numbers)

    symbols = {}
    for var, placement in placements.items():
        for region in placement.regions:
            stem = f"tvmgen_{mod_name}_{region.target.compiler}_{var.name_hint}"
            symbols[region] = next(name for name in candidates(stem) if name not in taken)
    return symbols


def _external(region: Region, symbol: str, number: int) -> relay.Function:
    compiler = region.target.compiler
    function = region.function(f"{compiler}_{number}")
    hook = f"relay.ext.{compiler}.optimize"
    if (optimize := tvm.get_global_func(hook, allow_missing=True)) is not None:
        with explained(f'"{hook}" raised', f'Mend it, or leave "{compiler}" out.'):
            function = optimize(typed(tvm.IRModule.from_expr(function)))["main"]
    one = tvm.tir.IntImm("int32", 1)
    attrs = {"Compiler": compiler, "global_symbol": symbol, "Primitive": one, "Inline": one}
    return function.with_attr(attrs)


def _publish(placements: dict[relay.GlobalVar, Placement], symbols: dict[Region, str]) -> None:
    regions, host = [], []
    for var, placement in placements.items():
        function = str(var.name_hint)
        for region in placement.regions:
            names = {"name": symbols.get(region, ""), "function": function}
            regions.append(names | dataclasses.asdict(region.summary))
        host += [
            {"op": n.op, "layer": n.layer, "function": function, "reason": reason}
            for call in placement.graph.calls()
            if (reason := placement.host.get(call)) is not None
            for n in operators(call)
        ]
    findings.publish("regions", regions)
    findings.publish("host_operators", host)
