"""Checking that two modules give the same values."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relay
from tvm.contrib import graph_executor

from tvm_ext.ir.depth import require_compilable_depth
from tvm_ext.ir.graph import Graph, Kind, Node
from tvm_ext.ir.modules import Arrays, as_module, bind, random_inputs
from tvm_ext.ir.passes import open_functions, rewrite_functions, typed
from tvm_ext.ir.quantization import Arithmetic, arithmetic_of
from tvm_ext.ir.static import obstacle_to_graph_executor
from tvm_ext.partition import inline_regions
from tvm_ext.quantized import LowerQuantized
from tvm_ext.support import stock
from tvm_ext.support.errors import Error, explained

_REFERENCE_CONFIG = {
    **stock.SAFE_CONFIG,
    # Inside a fused kernel, TIR takes floats that are 1e-9 apart for equal.
    "relay.FuseOps.max_depth": 1,
    # LLVM 22 rejects what TVM emits for some vector divisions.
    "tir.disable_vectorize": True,
}


class Mismatch(Error, AssertionError):
    """Two results differ."""


def assert_equivalent(
    a: tvm.IRModule,
    b: tvm.IRModule,
    *,
    params: Arrays | None = None,
    inputs: Arrays | None = None,
    rtol: float = 1e-3,
    atol: float = 1e-4,
    seed: int = 0,
) -> None:
    """Run both modules on this CPU; raise `Error` on the first output of `b` that differs.

    Inputs that are not given are drawn from `seed`. Integers must be equal. Both modules run
    unoptimised, so the comparison does not depend on any pass that it might be checking.
    """
    a, b = bind(as_module(a), params), bind(as_module(b), params)
    names_a, names_b = ([str(var.name_hint) for var in mod["main"].params] for mod in (a, b))
    if unknown := [name for name in inputs or {} if name not in names_a]:
        raise Error(f"inputs has {unknown}, but the module takes {names_a}. Use those names.")
    if unknown := [name for name in names_b if name not in names_a]:
        raise Mismatch(f"only the second module takes {unknown}. Give weights in params={{...}}.")
    values = random_inputs(a, given=inputs, seed=seed)
    assert_close(evaluate(a, values), evaluate(b, values), rtol=rtol, atol=atol)


def evaluate(mod: tvm.IRModule, inputs: Arrays) -> list[np.ndarray]:
    """The flattened results of `main`, by stock TVM without any pass that is known to be wrong."""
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
            for node in Graph(f.body).nodes
        ):
            # Lowering leaves reshapes of scalars, which the graph executor's planner cannot take.
            mod = relay.transform.FoldConstant()(relay.qnn.transform.CanonicalizeOps()(mod))
        mod = typed(mod)
        if obstacle_to_graph_executor(mod):
            return _run_on_vm(mod, inputs)
        executor = graph_executor.GraphModule(relay.build(mod, "llvm")["default"](tvm.cpu()))
        executor.run(**{k: v for k, v in inputs.items() if executor.get_input_index(k) >= 0})
        return [executor.get_output(i).numpy() for i in range(executor.get_num_outputs())]


def _run_on_vm(mod: tvm.IRModule, inputs: Arrays) -> list[np.ndarray]:
    def copy_inputs(node: Node, fields: list[relay.Expr]) -> relay.Expr | None:
        # The VM's compiler aborts the process on a body that is only a tuple of inputs.
        if node.kind is not Kind.TUPLE or any(f.kind is not Kind.VAR for f in node.inputs):
            return None
        tensors = [isinstance(f.checked_type, relay.TensorType) for f in fields]
        return relay.Tuple([relay.copy(f) if tensors[i] else f for i, f in enumerate(fields)])

    mod = typed(rewrite_functions(mod, lambda graph: graph.rewrite(copy_inputs)))
    machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(mod, "llvm"), tvm.cpu())
    return list(_flatten(machine.run(*(inputs[var.name_hint] for var in mod["main"].params))))


def _flatten(result: Any) -> Iterator[np.ndarray]:
    if isinstance(result, tvm.nd.NDArray):
        yield result.numpy()
    else:
        for member in result:
            yield from _flatten(member)


def assert_close(
    expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], *, rtol: float, atol: float
) -> None:
    if len(expected) != len(actual):
        raise Mismatch(f"expected {len(expected)} outputs, got {len(actual)}.")
    for number, (want, got) in enumerate(zip(expected, actual, strict=True)):
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            raise Mismatch(
                f"output {number} is {got.dtype}{list(got.shape)}, "
                f"expected {want.dtype}{list(want.shape)}."
            )
        if want.dtype.kind != "f":
            wrong = want != got
        elif want.size and np.isnan(want).all():
            raise Mismatch(
                f"output {number} of the reference is all NaN, so it proves nothing. "
                "Give inputs={...} in the range that the model expects."
            )
        else:
            wrong = ~np.isclose(got, want, rtol=rtol, atol=atol, equal_nan=True)
        if wrong.any():
            first = tuple(int(i) for i in np.argwhere(wrong)[0])
            raise Mismatch(
                f"output {number} differs in {wrong.sum()} of {want.size} values, first at "
                f"{list(first)}: got {got[first]}, expected {want[first]}."
            )
