"""The names under which records know a CPU, a kernel, a schedule and a model.

They are part of the file format (docs/tuning.md).
"""

import json
from typing import Any

import tvm
from tvm.target import Target

from tvm_ext.ir.graph import Graph, TensorType
from tvm_ext.ir.passes import open_functions
from tvm_ext.kernels import Cpu
from tvm_ext.kernels.kernel import Kernel, Schedule, schedules_of
from tvm_ext.tuning.records import Settings, digest, settings_from

_LAYER_WORDS = ("conv", "dense", "matmul", "pool")  # in the operators that name a model


def cpu_name(target: Target) -> str:
    """As in "x86_64 haswell" or "aarch64 generic +dotprod"."""
    cpu = Cpu.of(target)
    assert cpu is not None
    additions = sorted(str(feature) for feature in target.attrs.get("mattr", ()))
    return " ".join([cpu.family, str(target.attrs.get("mcpu") or "generic"), *additions])


def settings_of(schedule: Schedule) -> Settings:
    return settings_from(vars(schedule))


def options_of(kernel: Kernel) -> dict[Settings, Schedule]:
    """The kernel's legal schedules, the untuned choice first."""
    return {settings_of(schedule): schedule for schedule in schedules_of(kernel)}


def model_name(mod: tvm.IRModule) -> str:
    """A digest of the types that a typed module's convolutions, products and pools work on."""
    layers = [
        json.dumps([node.op, *(_tensor(part.type) for part in (*node.inputs[:2], node))])
        for _, function in open_functions(mod)
        for node in Graph(function.body).calls()
        if node.op and any(word in node.op for word in _LAYER_WORDS)
    ]
    return digest(sorted(layers))


def describe(kernel: Kernel) -> dict[str, Any]:
    return {"kind": kernel.kind, "block": kernel.cpu.lanes, **kernel.workload()}


def _tensor(tensor: object) -> list[Any] | None:
    return [tensor.dtype, *tensor.shape] if isinstance(tensor, TensorType) else None
