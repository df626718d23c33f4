"""Asking Vela which operators of a region the NPU cannot have."""

import bisect

from tvm_ext.backends.ethos_u import vela
from tvm_ext.backends.ethos_u.flatbuffer import results_on_cpu, serialize
from tvm_ext.backends.ethos_u.model import Model
from tvm_ext.backends.ethos_u.system import System


def refusals(model: Model, system: System) -> dict[int, str]:
    """The reason for each call that must go back to the host."""
    if model.refusals:
        return model.refusals
    calls = {x.name: operator.call for operator in model.operators for x in operator.outputs}
    if not model.inputs:
        return dict.fromkeys(calls.values(), "its region depends on constants alone")
    try:
        on_cpu = results_on_cpu(vela.compile_model(serialize(model), system).tflite)
    except vela.Failure as failure:
        vela.compile_model(serialize(Model.simplest()), system)  # or else the system is at fault
        return {_culprit(model, system): f"Vela fails on it: {failure.complaint}"}
    if not all(name in calls for name in on_cpu):
        return dict.fromkeys(calls.values(), "Vela would leave part of its region on the CPU")
    return {calls[name]: "Vela would leave it on the CPU" for name in on_cpu}


def _culprit(model: Model, system: System) -> int:
    """The call of an operator that Vela fails on, although it compiles all those before."""

    def fails(last: int) -> bool:
        try:
            vela.compile_model(serialize(model.up_to(last)), system)
        except vela.Failure:
            return True
        return False

    return model.operators[bisect.bisect(range(len(model.operators) - 1), False, key=fails)].call
