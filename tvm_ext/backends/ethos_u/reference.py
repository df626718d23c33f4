"""Computing a region on the host, with the bits of LiteRT's reference kernels.

This code is there to check a whole model, so it is compiled quickly rather than well.
"""

import tvm
from tvm import relay, te, tir
from tvm.relay.backend.te_compiler import select_implementation

from tvm_ext.backends.backend import Caller, walk_region
from tvm_ext.ir.graph import Graph, Kind, Node, address
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import typed
from tvm_ext.ir.quantization import Arithmetic, with_arithmetic
from tvm_ext.quantized import LowerQuantized
from tvm_ext.support import stock

_DATA, _SHAPE, _RANK, _BITS = 1, 2, 4, 6  # TVM's numbers for the fields of a DLTensor


def compile_reference(region: relay.Function, caller: Caller) -> tvm.runtime.Module:
    """One function, under the region's symbol, that holds its constants."""
    function, constants = lower_reference(region)
    entry = _holding(function, constants)
    symbol = str(region.attrs["global_symbol"])
    mod = tvm.IRModule({symbol: entry if caller.is_unpacked else _on_dl_tensors(entry)})
    if caller.is_unpacked:
        mod = mod.with_attr("executor", relay.backend.Executor("aot", {"unpacked-api": True}))
    # A library has one entry function, and no region is it.
    with tvm.transform.PassContext(disabled_pass=["tir.AnnotateEntryFunc"]):
        # `tvm.build` would lower it again, and lift the allocations out of the entry code.
        return tvm.get_global_func("driver.tir_to_runtime")({caller.host: mod}, caller.host)


def lower_reference(region: relay.Function) -> tuple[tir.PrimFunc, list[tvm.nd.NDArray]]:
    """A function of the region's inputs, its outputs and some constants; and those constants."""
    symbol = str(region.attrs["global_symbol"])
    function = _lowered(region)
    inputs = [_placeholder(var.checked_type) for var in function.params]
    values = dict(zip(map(address, function.params), inputs, strict=True))
    constants: dict[te.Tensor, tvm.nd.NDArray] = {}
    graph = Graph(function.body)
    tensors: dict[Node, list[te.Tensor]] = {}
    # The plain target keeps TOPI from choosing packed layouts and saturating instructions.
    with stock.quiet_and_offline(), tvm.target.Target("llvm") as plain:
        for node in graph.nodes:
            operands = [tensor for source in node.inputs for tensor in tensors[source]]
            if node.kind is Kind.VAR:
                operands = [values[address(node.expr)]]
            elif node.kind is Kind.CONSTANT:
                operands = [_constant(node, constants)]
            elif node.kind is Kind.CALL:
                op, attrs, result = node.expr.op, node.expr.attrs, node.expr.checked_type
                chosen = select_implementation(
                    op, attrs, operands, result, plain, use_autotvm=False
                )
                operands = list(chosen[1])
            elif node.kind is Kind.ITEM:
                operands = [operands[node.index]]
            tensors[node] = operands
    outputs = [tvm.topi.identity(tensor) for tensor in tensors[graph.result]]
    with tvm.transform.PassContext(config=stock.SAFE_CONFIG):
        tensors_in_order = [*inputs, *outputs, *constants]
        lowered = tvm.lower(_schedule(outputs), tensors_in_order, name=symbol)[symbol]
    return lowered.with_body(_outlined(lowered.body)), list(constants.values())


def _lowered(region: relay.Function) -> relay.Function:
    """The region on plain integer operators."""

    def inline(call: Node, _: Node, variables: dict[Node, relay.Expr]) -> relay.Expr:
        body = Graph(call.expr.op.body)
        by_address = {address(var.expr): value for var, value in variables.items()}
        return rewrite(body, lambda node, _: by_address.get(address(node.expr)))

    results = walk_region(region, list(region.params), inline)
    function = relay.Function(region.params, relay.Tuple(results))
    mod = tvm.IRModule.from_expr(with_arithmetic(function, Arithmetic.LITERT))
    return typed(LowerQuantized()(typed(mod)))["main"]


def _placeholder(tensor_type: relay.TensorType) -> te.Tensor:
    return te.placeholder(tensor_type.concrete_shape, tensor_type.dtype)


def _constant(node: Node, constants: dict[te.Tensor, tvm.nd.NDArray]) -> te.Tensor:
    if not node.shape:
        scalar = tir.const(node.value.item(), node.tensor.dtype)
        return te.compute((), lambda: scalar, tag=tvm.topi.tag.BROADCAST)
    if node.tensor.dtype == "bool":  # TIR can hold no constant of these
        levels = te.placeholder(node.shape, "int8")
        constants[levels] = tvm.nd.array(node.value.astype("int8"))
        return tvm.topi.cast(levels, "bool")
    tensor = _placeholder(node.expr.checked_type)
    constants[tensor] = node.expr.data
    return tensor


def _schedule(outputs: list[te.Tensor]) -> te.Schedule:
    schedule = te.create_schedule([tensor.op for tensor in outputs])
    stages = [stage for stage in schedule.stages if isinstance(stage.op, te.ComputeOp)]
    readers: dict[te.tensor.Operation, list[te.ComputeOp]] = {stage.op: [] for stage in stages}
    for stage in stages:
        for source in stage.op.input_tensors:
            readers.get(source.op, []).append(stage.op)
    for stage in stages:
        op, users = stage.op, readers[stage.op]
        if op.reduce_axis:  # the channels go innermost, where LLVM vectorises
            stage.reorder(*op.axis[:-1], *op.reduce_axis, *op.axis[-1:])
        elif users and (not op.input_tensors or (len(users) == 1 and not users[0].reduce_axis)):
            stage.compute_inline()
    return schedule


def _holding(function: tir.PrimFunc, constants: list[tvm.nd.NDArray]) -> tir.PrimFunc:
    """The function with these values in place of its last parameters."""
    params = list(function.params)
    kept, body = params[: len(params) - len(constants)], function.body
    for param, data in zip(params[len(kept) :], constants, strict=True):
        buffer = function.buffer_map[param]
        body = tir.AllocateConst(buffer.data, buffer.dtype, buffer.shape, data, body)
    buffers = {param: function.buffer_map[param] for param in kept}
    return tir.PrimFunc(kept, body, function.ret_type, buffers, function.attrs)


def _on_dl_tensors(function: tir.PrimFunc) -> tir.PrimFunc:
    """Unlike TVM's own entry code, this takes a tensor of no axes, as the AOT executor passes."""
    body = function.body

    def field(handle: tir.Var, kind: int, dtype: str) -> tir.PrimExpr:
        return tir.call_intrin(dtype, "tir.tvm_struct_get", handle, 0, kind)

    for number, handle in enumerate(function.params):
        buffer = function.buffer_map[handle]
        rank, shape = field(handle, _RANK, "int32"), tir.decl_buffer([len(buffer.shape)], "int64")
        message = tir.StringImm(
            f"argument {number} of {function.attrs['global_symbol']} must be "
            f"{buffer.dtype}{list(buffer.shape)}"
        )
        bits = tvm.DataType(buffer.dtype).bits
        conditions = [
            rank.equal(len(buffer.shape)),
            (field(handle, _BITS, "uint8").astype("int32") + 7) // 8 == (bits + 7) // 8,
            *(shape[i] == tir.const(int(n), "int64") for i, n in enumerate(buffer.shape)),
        ]
        checks: tir.Stmt = tir.Evaluate(0)
        for condition in reversed(conditions):
            checks = tir.AssertStmt(tvm.runtime.convert(condition), message, checks)
        checks = tir.LetStmt(shape.data, field(handle, _SHAPE, "handle"), checks)
        body = tir.SeqStmt([tir.IfThenElse(rank > 0, checks, None), body])
        body = tir.LetStmt(buffer.data, field(handle, _DATA, "handle"), body)
    for key, value in (("device_id", 0), ("device_type", tvm.cpu().device_type)):
        body = tir.AttrStmt(0, key, tir.const(value), body)
    return tir.PrimFunc(function.params, body, function.ret_type, {}, function.attrs)


def _outlined(body: tir.Stmt) -> tir.Stmt:
    """Each loop nest as a function of its own; LLVM takes minutes over a whole network in one.

    The last one stays: TVM gives a `ret` that follows such a call the callee's debug location.
    """
    loops: list[tir.Stmt] = []
    tir.stmt_functor.ir_transform(body, None, loops.append, ["tir.For"])

    def outline(loop: tir.For) -> tir.Stmt:
        if loop.same_as(loops[-1]):
            return loop
        return tir.AttrStmt(tir.const(0), "compute_scope", tir.StringImm("nest"), loop)

    return tir.stmt_functor.ir_transform(body, outline, None, ["tir.For"])
