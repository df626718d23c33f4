"""Letting a decoder's caches grow in place."""

from collections.abc import Iterator

import tvm
from tvm import relay

from tvm_ext.ir import free_calls
from tvm_ext.ir.builder import spanned
from tvm_ext.ir.cases import Cache, with_caches
from tvm_ext.ir.graph import Graph, Kind, Node, TensorType
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import is_disabled, module_pass, with_functions
from tvm_ext.ir.sizes import is_free, most
from tvm_ext.kernels.select.fusible import DTYPES


def GrowInPlace() -> tvm.transform.Pass:
    """Give an output `concatenate((past, x))` room to spare, and write only x into it. Bit-exact.

    The buffer must hold the input `past` before the run; `main`'s attributes say which those are.
    """

    def grow(mod: tvm.IRModule) -> tvm.IRModule:
        main = mod["main"]
        graph = Graph.of(main.body)
        found = {} if is_disabled("SelectKernels") else dict(_growing(graph))
        if not found:
            return mod
        buffers: dict[Node, relay.Expr] = {}

        def append(node: Node, inputs: list[relay.Expr]) -> relay.Expr | None:
            if node in found:
                buffers[node], present = _appended(node, inputs[0].fields[1], found[node])
                return present
            if node is graph.result:
                pairs = zip(node.inputs, inputs, strict=True)
                return node.with_inputs([buffers.get(old, new) for old, new in pairs])
            return None

        body = rewrite(graph, append)
        grown = relay.Function(main.params, body, attrs=main.attrs, span=main.span)
        return with_functions(mod, {mod.get_global_var("main"): with_caches(grown, found.values())})

    return module_pass("GrowInPlace", grow)


def _growing(graph: Graph) -> Iterator[tuple[Node, Cache]]:
    outputs = graph.result.inputs if graph.result.kind is Kind.TUPLE else ()
    for number, node in enumerate(outputs):
        if node.op != "concatenate" or not isinstance(node.type, TensorType):
            continue
        pieces, axis = node.inputs[0], node.attrs["axis"] % len(node.shape)
        if pieces.kind is not Kind.TUPLE or len(pieces.inputs) != 2 or outputs.count(node) > 1:
            continue
        past = pieces.inputs[0]
        private = past.kind is Kind.VAR and len(past.users) == len(pieces.users) == 1
        # Only the outermost extent takes no part in the strides.
        others = [extent for at, extent in enumerate(node.shape) if at not in (0, axis)]
        grows = is_free(past.shape[axis]) and not is_free(*others)
        if private and grows and node.tensor.dtype in DTYPES and node.tensor.elements:
            yield node, Cache(str(past.expr.name_hint), number, axis, node.shape)


def _appended(join: Node, piece: relay.Expr, cache: Cache) -> tuple[relay.Expr, relay.Expr]:
    """The whole buffer, and the part of it that is filled."""
    shape, dtype, axis, span = join.shape, join.tensor.dtype, cache.axis, join.expr.span
    room = (*shape[:axis], most(shape[axis]), *shape[axis + 1 :])
    start = join.inputs[0].inputs[0].shape[axis]
    append = free_calls.call(free_calls.APPEND, [piece], room, dtype, axis=[axis], start=[start])
    buffer, rank = spanned(append, span), len(shape)
    part = free_calls.call(
        free_calls.SLICE, [buffer], shape, dtype, begin=[0] * rank, steps=[1] * rank
    )
    return buffer, spanned(part, span)
