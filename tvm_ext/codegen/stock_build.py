"""The last stage where ours does not apply: other targets, the AOT executor and the C runtime."""

from typing import Any

import tvm
from tvm import relay
from tvm.relay.backend.executor_factory import ExecutorFactoryModule, GraphExecutorFactoryModule

from tvm_ext.codegen.fusion_limit import with_fusion_limit
from tvm_ext.codegen.graph_executor.factory import stamped
from tvm_ext.ir.passes import rewrite_functions
from tvm_ext.support import stock
from tvm_ext.support.errors import Error
from tvm_ext.support.registration import USMP_ALGORITHM


def build_with_stock(
    mod: tvm.IRModule, target: tvm.target.Target, *, memory_limit_bytes: int | None, **options: Any
) -> ExecutorFactoryModule:
    """`relay.build` with the caller's settings, less the passes that are known to be wrong."""
    outer = tvm.transform.PassContext.current()
    config = {**stock.SAFE_CONFIG, **dict(outer.config.items())}
    if "tir.usmp.algorithm" not in config:  # it matters only where USMP is on
        config.setdefault("tir.usmp.custom_algorithm", USMP_ALGORITHM)
    # The caller's instruments stay outside: entering a second context would reset them.
    inner = tvm.transform.PassContext(
        opt_level=outer.opt_level,
        required_pass=list(outer.required_pass),
        disabled_pass=[*outer.disabled_pass, *stock.UNSAFE_PASSES],
        config=config,
    )
    with stock.quiet_and_offline(), inner:
        library = relay.build(rewrite_functions(mod, with_fusion_limit), target, **options)
    if memory_limit_bytes is not None:
        sizes = library.function_metadata["__tvm_main__"].workspace_sizes
        if (needed := sum(int(size) for size in sizes.values())) > memory_limit_bytes:
            raise Error(
                f"TVM's own memory plan needs {needed:,} bytes, over memory_limit_bytes="
                f"{memory_limit_bytes:,}. Raise the limit, or use the graph executor on a CPU, "
                "where tensors share one arena."
            )
    has_graph = isinstance(library, GraphExecutorFactoryModule)
    return stamped(library, target) if has_graph and target.kind.name == "llvm" else library
