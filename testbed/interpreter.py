"""Running many small modules quickly: by NumPy, or else by a cached TVM kernel per operator."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relay
from tvm.contrib import graph_executor

from tvm_ext.checking.running import run_executor
from tvm_ext.ir.graph import Graph, Kind, Node
from tvm_ext.ir.operators import evaluate_call
from tvm_ext.ir.passes import typed
from tvm_ext.support import stock

_kernels: dict[str, Callable[..., Any]] = {}


def interpret(mod: tvm.IRModule, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The results of a `main` that is a flat graph of fixed shapes."""
    mod = relay.qnn.transform.CanonicalizeOps()(typed(mod))
    graph = Graph(typed(relay.transform.SimplifyInference()(typed(mod)))["main"].body)
    values: dict[Node, Any] = {}
    for node in graph.nodes:
        arguments = [values[source] for source in node.inputs]
        if node.kind is Kind.VAR:
            values[node] = inputs[node.expr.name_hint]
        elif node.kind is Kind.CONSTANT:
            values[node] = node.value
        elif node.kind is Kind.CALL:
            value = evaluate_call(str(node.op), node.attrs, arguments, node.type)
            values[node] = _kernel(node)(*arguments) if value is None else value
        else:
            values[node] = tuple(arguments) if node.kind is Kind.TUPLE else arguments[0][node.index]
    result = values[graph.result]
    return [np.array(value) for value in (result if isinstance(result, tuple) else [result])]


def _kernel(node: Node) -> Callable[..., Any]:
    key = repr((node.op, node.attrs, [source.type for source in node.inputs]))
    if key not in _kernels:
        params = [relay.Var(f"p{n}", x.expr.checked_type) for n, x in enumerate(node.inputs)]
        function = relay.Function(params, node.with_inputs(params))
        context = tvm.transform.PassContext(
            opt_level=1, disabled_pass=stock.UNSAFE_PASSES, config=stock.SAFE_CONFIG
        )
        with context, stock.quiet_and_offline():
            library = relay.build(tvm.IRModule.from_expr(function), "llvm -opt-level=0")
        executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
        is_tuple = isinstance(node.type, tuple)

        def run(*arguments: np.ndarray) -> Any:
            inputs = {f"p{n}": np.array(x, order="C") for n, x in enumerate(arguments)}
            results = run_executor(executor, inputs)
            return tuple(results) if is_tuple else results[0]

        _kernels[key] = run
    return _kernels[key]
