"""Telling the modules that the graph executor can run from those that need the VM, or devices."""

import tvm
from tvm import relay

from tvm_ext.ir.cases import split_cases
from tvm_ext.ir.convolutions import read_convolution
from tvm_ext.ir.graph import (
    Graph,
    Kind,
    TensorType,
    has_free_extents,
    is_sealed,
    is_static,
    read_type,
)
from tvm_ext.ir.passes import open_functions
from tvm_ext.ir.sizes import FreeExtent, is_free
from tvm_ext.support.errors import Error

_STANDALONE = "only a standalone library (--standalone, build_standalone) takes that"
_CPU = tvm.cpu().device_type


def obstacle_to_graph_executor(mod: tvm.IRModule) -> str | None:
    """What keeps a typed module's `main` from being a flat graph of fixed shapes, if anything."""
    for var in mod["main"].params:
        if has_free_extents(read_type(var.checked_type)):
            return f'input "{var.name_hint}" is no tensor of fixed shape; {_STANDALONE}'
    if len(split_cases(mod)) > 1:
        return f"its branches give results of different shapes; {_STANDALONE}"
    return obstacle_to_planning(mod)


def obstacle_to_planning(mod: tvm.IRModule) -> str | None:
    """The same for one case, whose shapes may have free dimensions."""
    main = mod["main"]
    for var in main.params:
        if not isinstance(read_type(var.checked_type), TensorType):
            return f'input "{var.name_hint}" is no tensor of fixed shape'
    for node in Graph.of(main.body).nodes:
        if node.kind is Kind.OTHER:
            return f"it contains a Relay {type(node.expr).__name__}"
        if not is_static(node.type):
            return f"{node.op or 'a value'} has a dynamic shape"
        if node.kind is Kind.CALL and node.op is None:
            callee = node.expr.op
            function = mod[callee] if isinstance(callee, relay.GlobalVar) else callee
            if not (isinstance(function, relay.Function) and is_sealed(function)):
                return "it calls another Relay function"
    return None


def is_placed_on_devices(mod: tvm.IRModule) -> bool:
    """Whether the module copies between devices, or names one other than the first CPU."""

    def is_elsewhere(device: tvm.target.VirtualDevice) -> bool:
        is_first_cpu = device.device_type_int <= _CPU and device.virtual_device_id <= 0
        return not is_first_cpu or device.memory_scope not in ("", "global")

    for _, function in open_functions(mod):
        graph = Graph.of(function.body)
        devices = [part.virtual_device_ for part in (function, *function.params)]
        devices += [call.expr.attrs.virtual_device for call in graph.calls("on_device")]
        if graph.calls("device_copy") or any(map(is_elsewhere, devices)):
            return True
    return False


def require_fixed_windows(mod: tvm.IRModule) -> None:
    """Of a convolution's axes, only the batch can be free."""
    for node in Graph.of(mod["main"].body).calls():
        found = read_convolution(node) if node.is_free else None
        if found and is_free(*(extents := (*found.data.extents[1:], *found.weight.extents))):
            layer = f' "{node.layer}"' * bool(node.layer)
            raise Error(
                f"{node.op}{layer}: {FreeExtent(*extents)}. Give the input a fixed shape, or list "
                "several for one library, as in --shape x=1,3,48,320 --shape x=1,3,48,640."
            )
