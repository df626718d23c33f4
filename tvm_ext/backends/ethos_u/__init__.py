"""The back end "ethos-u": int8 layers, compiled by Vela for Arm's Ethos-U55, U65 and U85."""

from collections.abc import Callable, Collection

import tvm
from tvm import relay

from tvm_ext.backends import npu_files
from tvm_ext.backends.backend import Backend, Match, region_option, register_generator
from tvm_ext.backends.ethos_u import vela
from tvm_ext.backends.ethos_u.flatbuffer import border_names, results_on_cpu, serialize
from tvm_ext.backends.ethos_u.layers import read_layer
from tvm_ext.backends.ethos_u.model import Model, Tensor, to_model
from tvm_ext.backends.ethos_u.reference import compile_reference
from tvm_ext.ir.graph import Node
from tvm_ext.support.errors import Error


class EthosU(Backend):
    compiler = "tvm_ext_ethos_u"
    minor_kinds = frozenset({"reshape", "pad", "clip"})

    def __init__(self, name: str) -> None:
        accelerator = vela.DEFAULT_ACCELERATOR if name == "ethos-u" else name
        if accelerator not in vela.SYSTEMS:
            raise Error(f'unknown back end "{name}". Use ethos-u, {", ".join(vela.SYSTEMS)}.')
        super().__init__(accelerator=accelerator)
        vela.version()
        register_generator(self.compiler, _generate)

    def match(self, node: Node, taken: Collection[Node]) -> Match:
        layer, nodes = read_layer(node, taken)
        kind = layer.operator or ("pad" if layer.padding else "clip")
        return Match(kind.lower(), tuple(nodes))

    def review(self, region: Callable[[], relay.Function]) -> dict[int, str]:
        return _refusals(to_model(region()), self.options["accelerator"])


def _refusals(model: Model, accelerator: str) -> dict[int, str]:
    if model.refusals:
        return model.refusals
    calls = {operator.output.name: operator.call for operator in model.operators}
    if not model.inputs:
        return dict.fromkeys(calls.values(), "its region depends on constants alone")
    on_cpu = results_on_cpu(vela.compile_model(serialize(model), accelerator).tflite)
    if not all(name in calls for name in on_cpu):
        return dict.fromkeys(calls.values(), "Vela would leave part of its region on the CPU")
    return {calls[name]: "Vela would leave it on the CPU" for name in on_cpu}


def _generate(region: relay.Function) -> tvm.runtime.Module:
    symbol, accelerator = str(region.attrs["global_symbol"]), region_option(region, "accelerator")
    model = to_model(region)
    if refusals := _refusals(model, accelerator):
        raise Error(
            f"{accelerator} cannot run an operator of {symbol}: {next(iter(refusals.values()))}. "
            "Leave the regions as Partition makes them."
        )
    source = serialize(model)
    compiled = vela.compile_model(source, accelerator)
    input_names, output_names = border_names(compiled.tflite)
    npu_files.announce(
        npu_files.NpuRegion(
            symbol=symbol,
            accelerator=accelerator,
            system_config=vela.SYSTEMS[accelerator],
            memory_mode=vela.MEMORY_MODE,
            vela_version=vela.version(),
            operators=tuple(operator.name for operator in model.operators),
            inputs=tuple(_port(tensor, input_names) for tensor in model.inputs),
            outputs=tuple(_port(tensor, output_names) for tensor in model.outputs),
            cycles=compiled.cycles,
            sram_bytes=compiled.sram_bytes,
            flash_bytes=compiled.flash_bytes,
            source=source,
            compiled=compiled.tflite,
        )
    )
    return compile_reference(region, tvm.target.Target(region_option(region, "host")))


def _port(tensor: Tensor, names: list[str]) -> npu_files.Port:
    scale, zero_point = tensor.quantization.scales[0], tensor.quantization.zero_point
    return npu_files.Port(tensor.name, names.index(tensor.name), tensor.shape, scale, zero_point)
