"""The back end "dnnl": float32 layers on oneDNN."""

from collections.abc import Collection

import tvm
from tvm import relay

from tvm_ext.backends.backend import Backend, Match, region_option, register_generator, walk_region
from tvm_ext.backends.dnnl.layers import read_layer
from tvm_ext.backends.dnnl.library import installed_path
from tvm_ext.backends.dnnl.primitives import LayerWriter
from tvm_ext.backends.dnnl.program import Program, Tensor
from tvm_ext.ir.graph import Kind, Node
from tvm_ext.support.errors import Error


class Dnnl(Backend):
    compiler = "tvm_ext_dnnl"
    minor_kinds = frozenset({"unary", "binary", "reshape"})

    def __init__(self) -> None:
        super().__init__()
        installed_path()
        register_generator(self.compiler, _generate)

    def match(self, node: Node, taken: Collection[Node]) -> Match:
        layer, nodes = read_layer(node, taken)
        return Match(type(layer).__name__.lower(), tuple(nodes))


def _generate(region: relay.Function) -> tvm.runtime.Module:
    host = tvm.target.Target(region_option(region, "host"))
    triple = str(host.attrs.get("mtriple") or tvm.target.codegen.llvm_get_system_triple())
    if not (triple.startswith("x86_64") and "linux" in triple):
        raise Error(f'the back end "dnnl" runs on x86-64 Linux, not on {triple}. Leave it out.')
    program = Program(str(region.attrs["global_symbol"]))
    live: dict[Node, Tensor] = {}
    written: set[Node] = set()

    def write(call: Node, first: Node, variables: dict[Node, Tensor]) -> Tensor:
        def operand(node: Node) -> Tensor:
            return program.constant(node.value) if node.kind is Kind.CONSTANT else variables[node]

        written.add(call)
        for source in call.inputs:
            if written.issuperset(source.users):
                live.pop(source, None)
        writer = LayerWriter(program, operand, call.shape, list(live.values()))
        live[call] = writer.write(read_layer(first)[0])
        program.keep_only(list(live.values()))
        return live[call]

    inputs = [program.argument(var.checked_type.concrete_shape) for var in region.params]
    for result in walk_region(region, inputs, write):
        program.copy(result, program.listed(program.argument(result.shape), result.order))
    return program.finish(triple)
