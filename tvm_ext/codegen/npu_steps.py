"""An Ethos-U region as a step of a planned program, in which it has no memory of its own."""

from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relay

from tvm_ext.backends.ethos_u import EthosU, compile_region
from tvm_ext.backends.ethos_u.launch import Launch, read_launch
from tvm_ext.backends.ethos_u.reference import lower_reference
from tvm_ext.codegen.bodies import Body
from tvm_ext.support.microcontrollers import is_cortex_m


@dataclass(frozen=True)
class NpuStep:
    """A launch reads its inputs and then `weights`, and writes one block that holds the outputs.

    A body stands in for the NPU. It reads the same, and writes the outputs.
    """

    callee: Launch | Body
    weights: list[tvm.nd.NDArray]


def npu_step(name: str, region: relay.Function, target: tvm.target.Target) -> NpuStep | None:
    if region.attrs["Compiler"] != EthosU.compiler:
        return None
    compiled = compile_region(region)
    if is_cortex_m(target):
        launch = read_launch(compiled)
        contents = launch.stream, launch.weights or b"\0"
        return NpuStep(launch, [tvm.nd.array(np.frombuffer(x, "uint8")) for x in contents])
    function, weights = lower_reference(region)
    params, inputs = list(function.params), len(region.params)
    first_weight = len(params) - len(weights)
    in_order = params[:inputs] + params[first_weight:] + params[inputs:first_weight]
    function = tvm.tir.PrimFunc(in_order, function.body, None, function.buffer_map)
    return NpuStep(Body.of(name, function), weights)
