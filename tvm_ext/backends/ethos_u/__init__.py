"""The back end "ethos-u": quantized layers, compiled by Vela for Arm's Ethos-U55, U65 and U85."""

from collections.abc import Callable, Collection

import numpy as np
import tvm
from tvm import relay

from tvm_ext.backends import npu_files
from tvm_ext.backends.backend import (
    Backend,
    Estimate,
    Match,
    caller_of,
    region_option,
    register_generator,
)
from tvm_ext.backends.ethos_u import driver, vela
from tvm_ext.backends.ethos_u.chains import read_layer
from tvm_ext.backends.ethos_u.flatbuffer import border_names, serialize
from tvm_ext.backends.ethos_u.launch import read_launch
from tvm_ext.backends.ethos_u.model import Tensor
from tvm_ext.backends.ethos_u.reference import compile_reference
from tvm_ext.backends.ethos_u.regions import to_model
from tvm_ext.backends.ethos_u.review import refusals
from tvm_ext.backends.ethos_u.system import System, import_vela
from tvm_ext.ir import source_layers
from tvm_ext.ir.graph import Graph, Node
from tvm_ext.support.errors import Error
from tvm_ext.support.microcontrollers import is_cortex_m


class EthosU(Backend):
    compiler = "tvm_ext_ethos_u"
    # A source layer's kind is in capitals: Vela alone judges those.
    minor_kinds = frozenset({"reshape", "transpose", "slice", "concatenation", "pad", "clip"})

    def __init__(self, name: str) -> None:
        self._system = System.parse(name)
        # Saved modules have this key, and some only the NPU in it.
        super().__init__(accelerator=str(self._system))
        import_vela()
        register_generator(self.compiler, _generate)

    def source_layers(self, function: relay.Function, graph: Graph) -> list[Match]:
        return [
            Match(
                layer.operator,
                fragment.nodes,
                tuple(fragment.results),
                {source_layers.ATTRIBUTE: source_layers.packed([layer])},
            )
            for layer, fragment in source_layers.intact_layers(function, graph)
        ]

    def match(self, node: Node, taken: Collection[Node]) -> Match:
        layer, nodes = read_layer(node, taken)
        kind = layer.operator or ("pad" if layer.padding else "clip")
        return Match(kind.lower(), tuple(nodes))

    def review(self, region: Callable[[], relay.Function]) -> dict[int, str]:
        return refusals(to_model(region()), self._system)

    def estimate(self, region: Callable[[], relay.Function]) -> Estimate:
        compiled = vela.compile_model(serialize(to_model(region())), self._system)
        return Estimate(compiled.cycles, compiled.sram_bytes)


def _generate(region: relay.Function) -> tvm.runtime.Module:
    compiled, caller = compile_region(region), caller_of(region)
    if not is_cortex_m(caller.host):
        return compile_reference(region, caller)
    source = driver.write_region(read_launch(compiled), is_unpacked=caller.is_unpacked)
    return tvm.get_global_func("runtime.CSourceModuleCreate")(source, "c", [compiled.symbol], [])


def compile_region(region: relay.Function) -> npu_files.NpuRegion:
    """Run Vela on an external function, and tell those who collect regions."""
    symbol = str(region.attrs["global_symbol"])
    system, model = System.parse(region_option(region, "accelerator")), to_model(region)
    if refused := refusals(model, system):
        raise Error(
            f"{system.accelerator} cannot run an operator of {symbol}: "
            f"{next(iter(refused.values()))}. Leave the regions as Partition makes them."
        )
    source = serialize(model)
    compiled = vela.compile_model(source, system)
    input_names, output_names = border_names(compiled.tflite)
    result = npu_files.NpuRegion(
        symbol=symbol,
        accelerator=system.accelerator,
        system_config=system.system_config,
        memory_mode=system.memory_mode,
        vela_version=vela.version(),
        operators=tuple(operator.name for operator in model.operators),
        inputs=tuple(_port(x, x, input_names) for x in model.inputs),
        outputs=tuple(_port(*pair, output_names) for pair in model.results),
        cycles=compiled.cycles,
        sram_bytes=compiled.sram_bytes,
        flash_bytes=compiled.flash_bytes,
        source=source,
        compiled=compiled.tflite,
        dram_bytes=compiled.dram_bytes,
        optimise=system.optimise,
        arena_cache_size=system.arena_cache_size,
    )
    npu_files.announce(result)
    return result


def _port(tensor: Tensor, holder: Tensor, names: list[str]) -> npu_files.Port:
    scale, zero_points = tensor.quantization.scales[0], np.ravel(tensor.quantization.zero_point)
    index = names.index(holder.name)
    return npu_files.Port(
        holder.name, index, tensor.shape, scale, int(zero_points[0]), tensor.dtype
    )
