"""The pass: which rule lowers which operator."""

import tvm
from tvm import relay

from tvm_ext.ir.builder import building
from tvm_ext.ir.graph import Graph, Kind, Node, address, same, with_body
from tvm_ext.ir.kept import Kept
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import module_pass, open_functions, with_functions
from tvm_ext.ir.quantization import Arithmetic, arithmetic_of
from tvm_ext.quantized import litert, onnx, products
from tvm_ext.quantized.calls import QnnCall, Rule
from tvm_ext.quantized.weights import stays_packed

_RULES: dict[Arithmetic, dict[str, Rule]] = {
    Arithmetic.TVM: products.RULES,
    Arithmetic.LITERT: products.RULES | litert.RULES,
    Arithmetic.ONNX: products.RULES | onnx.RULES,
}


def LowerQuantized() -> tvm.transform.Pass:
    """Replace every qnn operator outside external functions by plain operators. Bit-exact.

        qnn.conv2d(x, w, zero_point, ...)  ->  nn.conv2d(int16(x) - zero_point, int16(w))

    A function that `load` has marked gets LiteRT's or ONNX's rounding; any other keeps TVM's.
    Only the weights that kernels read in packed blocks stay a `qnn.dequantize` of their constant.
    """
    return module_pass("LowerQuantized", _lower_module, opt_level=0)


def _lower_module(mod: tvm.IRModule) -> tvm.IRModule:
    changed = {}
    for name, function in open_functions(mod):
        lowered = _lower_function(function, arithmetic_of(function))
        if not same(lowered, function):
            changed[name] = lowered
    return with_functions(mod, changed) if changed else mod


def _lower_function(function: relay.Function, arithmetic: Arithmetic) -> relay.Function:
    new: dict[Node, relay.Expr] = {}
    finished: set[int] = set()  # what has its span already

    def lower(node: Node, inputs: list[relay.Expr]) -> relay.Expr:
        expr = node.with_inputs(inputs)
        is_packed = arithmetic is not Arithmetic.TVM and stays_packed(node)
        if node.op and node.op.startswith("qnn.") and not is_packed:
            rule = _RULES[arithmetic].get(node.op)
            with building(expr.span):
                lowered = rule(QnnCall(node, new)) if rule else None
            expr = lowered.expr if lowered else _stock(node, inputs, finished)
        elif node.kind is Kind.CALL and _is_local(expr.op) and Kept.of(node) is None:
            callee = _lower_function(expr.op, arithmetic)
            if not same(callee, expr.op):
                expr = relay.Call(callee, expr.args, expr.attrs, expr.type_args, expr.span)
        new[node] = expr
        finished.add(address(expr))
        return expr

    return with_body(function, rewrite(Graph.of(function.body), lower))


def _is_local(callee: relay.Expr) -> bool:
    return isinstance(callee, relay.Function) and "Compiler" not in (callee.attrs or {})


def _stock(node: Node, arguments: list[relay.Expr], finished: set[int]) -> relay.Expr:
    call = node.expr
    canonicalize = call.op.get_attr("FTVMQnnCanonicalize")
    if canonicalize is None:  # it has a kernel of its own
        return node.with_inputs(arguments)
    types = [*(argument.checked_type for argument in call.args), call.checked_type]
    return _with_span(canonicalize(call.attrs, arguments, types), call.span, finished)


def _with_span(expr: relay.Expr, span: relay.Span | None, finished: set[int]) -> relay.Expr:
    """Name the new operators after the layer. This recurses over one rule's result only."""
    named: dict[int, relay.Expr] = {}

    def visit(part: relay.Expr) -> relay.Expr:
        if address(part) in finished or not isinstance(part, relay.Call):
            return part
        if address(part) not in named:
            arguments = [visit(argument) for argument in part.args]
            named[address(part)] = relay.Call(part.op, arguments, part.attrs, None, span)
        return named[address(part)]

    return expr if span is None else visit(expr)
