"""Running a module on stock TVM, without any pass that is known to be wrong."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm
from tvm import relay

from tvm_ext.checking.running import run_library
from tvm_ext.ir.depth import require_compilable_depth
from tvm_ext.ir.extremes import keep_extremes
from tvm_ext.ir.graph import Graph, Kind, Node, TensorType
from tvm_ext.ir.modules import Arrays
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import open_functions, rewrite_functions, typed
from tvm_ext.ir.quantization import Arithmetic, arithmetic_of
from tvm_ext.ir.static import obstacle_to_graph_executor
from tvm_ext.partition import inline_regions
from tvm_ext.quantized import LowerQuantized
from tvm_ext.support import stock
from tvm_ext.support.errors import explained

_SMALL_ELEMENTS = 2**16
_REFERENCE_CONFIG = {
    **stock.SAFE_CONFIG,
    # Inside a fused kernel, TIR takes floats that are 1e-9 apart for equal.
    "relay.FuseOps.max_depth": 1,
    # LLVM 22 rejects what TVM emits for some vector divisions.
    "tir.disable_vectorize": True,
}


def evaluate(mod: tvm.IRModule, inputs: Arrays) -> list[np.ndarray]:
    """The flattened results of `main`."""
    # Level 1 is the least at which TVM lowers every qnn operator and every dynamic shape.
    context = tvm.transform.PassContext(
        opt_level=1,
        disabled_pass=stock.UNSAFE_PASSES,
        config=_REFERENCE_CONFIG,
    )
    failure = explained("TVM cannot run the module", "Check its types and operators.")
    with failure, stock.quiet_and_offline(), context:
        require_compilable_depth(mod)
        mod = inline_regions(typed(mod))
        # Unmarked qnn operators mean what TVM says, so TVM lowers them.
        if arithmetic_of(mod["main"]) is not Arithmetic.TVM:
            mod = LowerQuantized()(mod)
        if any(
            (node.op or "").startswith("qnn.")
            for _, f in open_functions(mod)
            for node in Graph.of(f.body).nodes
        ):
            # Lowering leaves reshapes of scalars, which the graph executor's planner cannot take.
            mod = relay.transform.FoldConstant()(relay.qnn.transform.CanonicalizeOps()(mod))
        mod = keep_extremes(mod)
        if obstacle_to_graph_executor(mod):
            return _run_on_vm(mod, inputs)
        return run_library(stock.build(mod, _target(mod)), inputs)


def _target(mod: tvm.IRModule) -> str:
    """On small tensors, LLVM's optimiser takes far longer than it saves."""
    types = [node.type for _, f in open_functions(typed(mod)) for node in Graph.of(f.body).nodes]
    sizes = [tensor.elements for tensor in types if isinstance(tensor, TensorType)]
    return "llvm -opt-level=0" if max(sizes, default=0) <= _SMALL_ELEMENTS else "llvm"


def _run_on_vm(mod: tvm.IRModule, inputs: Arrays) -> list[np.ndarray]:
    def copy_inputs(node: Node, fields: list[relay.Expr]) -> relay.Expr | None:
        # The VM's compiler aborts the process on a body that is only a tuple of inputs.
        if node.kind is not Kind.TUPLE or any(f.kind is not Kind.VAR for f in node.inputs):
            return None
        tensors = [isinstance(f.checked_type, relay.TensorType) for f in fields]
        return relay.Tuple([relay.copy(f) if tensors[i] else f for i, f in enumerate(fields)])

    mod = typed(rewrite_functions(mod, lambda graph: rewrite(graph, copy_inputs)))
    machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(mod, "llvm"), tvm.cpu())
    return list(_flatten(machine.run(*(inputs[var.name_hint] for var in mod["main"].params))))


def _flatten(result: Any) -> Iterator[np.ndarray]:
    if isinstance(result, tvm.nd.NDArray):
        yield result.numpy()
    else:
        for member in result:
            yield from _flatten(member)
