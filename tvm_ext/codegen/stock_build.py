"""The last stage where ours does not apply: other targets, devices, executors and runtimes."""

import json
from typing import Any

import tvm
from tvm import relay
from tvm.relay.backend.executor_factory import ExecutorFactoryModule, GraphExecutorFactoryModule

from tvm_ext.backends.backend import generating_for
from tvm_ext.codegen.fusion_limit import with_fusion_limit
from tvm_ext.codegen.graph_executor.factory import stamped
from tvm_ext.codegen.origin import Origin
from tvm_ext.ir.graph import Graph
from tvm_ext.ir.passes import rewrite_functions
from tvm_ext.support import findings, stock
from tvm_ext.support.devices import has_foreign_host
from tvm_ext.support.errors import Error
from tvm_ext.support.registration import USMP_ALGORITHM


def reason_for_stock_build(
    target: tvm.target.Target,
    is_known_cpu: bool,
    executor: relay.backend.Executor,
    runtime: relay.backend.Runtime,
    other: str | None = None,
) -> str | None:
    """Why our last stage cannot serve, if it cannot."""
    obstacles = {
        other: other is not None,
        "this target": not is_known_cpu,
        "this target_host": has_foreign_host(target),
        f"the {executor.name} executor": executor.name != "graph",
        f"the {runtime.name} runtime": runtime.name != "cpp",
        "link-params": "link-params" in executor and executor["link-params"],
    }
    found = next((obstacle for obstacle, applies in obstacles.items() if applies), None)
    return f"TVM does the whole last stage for {found}" if found else None


def build_with_stock(
    mod: tvm.IRModule,
    targets: list[tvm.target.Target],
    reason: str,
    *,
    alters_layouts: bool,
    memory_limit_bytes: int | None,
    **options: Any,
) -> ExecutorFactoryModule:
    """`relay.build` with the caller's settings, less the passes that are known to be wrong."""
    given = tvm.transform.PassContext.current().config
    has_algorithm = any(f"tir.usmp.{key}" in given for key in ("algorithm", "custom_algorithm"))
    config = {} if has_algorithm else {"tir.usmp.custom_algorithm": USMP_ALGORITHM}  # if USMP is on
    inner = stock.safe_context(config, allow=stock.LAYOUT_PASSES if alters_layouts else ())
    with stock.quiet_and_offline(), inner, generating_for(targets[0], options["executor"]):
        library = stock.build(rewrite_functions(mod, with_fusion_limit), targets, **options)
    findings.publish("kernels", _kernels(library, mod, reason))
    if memory_limit_bytes is not None:
        sizes = library.function_metadata["__tvm_main__"].workspace_sizes
        if (needed := sum(int(size) for size in sizes.values())) > memory_limit_bytes:
            raise Error(
                f"TVM's own memory plan needs {needed:,} bytes, over memory_limit_bytes="
                f"{memory_limit_bytes:,}. Raise the limit, or use the graph executor on a CPU, "
                "where tensors share one arena."
            )
    is_one_cpu = (
        len(targets) == 1 and targets[0].kind.name == "llvm" and not has_foreign_host(targets[0])
    )
    has_graph = isinstance(library, GraphExecutorFactoryModule)
    return stamped(library, targets[0]) if has_graph and is_one_cpu else library


def _kernels(library: ExecutorFactoryModule, mod: tvm.IRModule, reason: str) -> list[dict]:
    """What `summarize_kernels` says of our own libraries."""
    origins = {}
    for symbol, info in library.function_metadata.items():
        for function in info.relay_primfuncs.values() if symbol != "__tvm_main__" else ():
            layers = (call.layer for call in Graph(function.body).calls())
            origins[str(symbol)] = Origin.of(layers, "tvm", reason)
    for name, function in mod.functions.items():
        if function.attrs is not None and "Compiler" in function.attrs:
            origins[str(name.name_hint)] = Origin.of_region(function)
    return [
        {"name": name, "node": node, "kind": "kernel" if origin.reason else "external"}
        | origin.to_dict()
        for name, symbol, node in _calls(library)
        if (origin := origins.get(symbol))
    ]


def _calls(library: ExecutorFactoryModule) -> list[tuple[str, str, int | None]]:
    """The name, symbol and graph node of each call, in the order of running."""
    if isinstance(library, GraphExecutorFactoryModule):
        nodes = enumerate(json.loads(library.graph_json, strict=False)["nodes"])
        return [(n["name"], n["attrs"]["func_name"], i) for i, n in nodes if n["op"] == "tvm_op"]
    strings: list[str] = []  # the AOT executor's main function names what it calls

    def note(part: tvm.Object) -> None:
        if isinstance(part, tvm.tir.Call) and part.args:
            strings.extend(s.value for s in part.args[:1] if isinstance(s, tvm.tir.StringImm))

    for lowered in library.lowered_ir_mods.values():
        for name, function in lowered.functions.items():
            if name.name_hint.endswith("__tvm_main__"):
                tvm.tir.stmt_functor.post_order_visit(function.body, note)
    return [(symbol, symbol, None) for symbol in strings]
