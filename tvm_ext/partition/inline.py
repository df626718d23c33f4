"""Turning external and composite functions back into plain operators."""

import tvm
from tvm import relay

from tvm_ext.ir.composites import applied, attribute
from tvm_ext.ir.graph import Graph, Kind, Node, is_sealed, same, with_body
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import rewrite_functions, typed, with_functions

BEGIN, END = "annotation.compiler_begin", "annotation.compiler_end"


def inline_regions(mod: tvm.IRModule) -> tvm.IRModule:
    """The module without external functions, composite functions and region annotations.

    It computes the same values, and needs no code generator but TVM's own.
    """
    external = {
        name: function
        for name, function in mod.functions.items()
        if attribute(function, "Compiler") is not None
    }

    def rule(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
        if node.op in (BEGIN, END):
            return inputs[0]
        if node.kind is not Kind.CALL or node.op is not None:
            return None
        function = external.get(node.expr.op, node.expr.op)
        if any(attribute(function, key) is not None for key in ("Compiler", "Composite")):
            return applied(function, inputs, rule)
        if isinstance(function, relay.Function) and not is_sealed(function):
            closure = with_body(function, rewrite(Graph(function.body), rule))
            if not same(closure, function):
                return relay.Call(closure, inputs, node.expr.attrs, span=node.expr.span)
        return None

    inlined = rewrite_functions(mod, lambda graph: rewrite(graph, rule))
    if external:
        copy = with_functions(inlined, {})
        kept = {name: f for name, f in copy.functions.items() if name not in external}
        inlined = tvm.IRModule(kept, copy.type_definitions, copy.attrs, copy.global_infos)
    return typed(inlined)
