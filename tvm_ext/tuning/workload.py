"""The names under which records know a CPU, a kernel, a schedule and a model.

They are part of the file format (docs/tuning.md), so they spell out what is computed and must
not follow the kernels' classes when those change.
"""

import json
from typing import Any

import tvm
from tvm.target import Target

from tvm_ext.ir.graph import Graph, TensorType
from tvm_ext.ir.passes import open_functions
from tvm_ext.kernels import Cpu
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.kernel import Kernel, Schedule, schedules_of
from tvm_ext.kernels.library.attention import Attention
from tvm_ext.kernels.library.convolution import Convolution
from tvm_ext.kernels.library.matmul import Matmul
from tvm_ext.kernels.library.sliding import Sliding
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.window import Window
from tvm_ext.tuning.records import Settings, digest, settings_from

_OPERATORS = {"exp_of_negative": "exp", "sigmoid_denominator": "sigmoid"}
_HEAVY_WORDS = ("conv", "dense", "matmul", "pool")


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
        if node.op and any(word in node.op for word in _HEAVY_WORDS)
    ]
    return digest(sorted(layers))


def describe(kernel: Kernel) -> dict[str, Any] | None:
    """The kernel's workload. None for the kinds that have only one schedule."""
    parts: dict[str, Any]
    if isinstance(kernel, Convolution | Matmul):
        parts = {"batch": kernel.batch, **_contraction(kernel.contraction)}
        parts["input"] = _operators(kernel.data)
    elif isinstance(kernel, Sliding):
        parts = {"batch": kernel.batch, "channels": kernel.chunks * kernel.cpu.lanes}
        parts |= {**_window(kernel.window), "input": _operators(kernel.data)}
        for name, stage in (("before", kernel.before), ("after", kernel.after)):
            if stage:
                parts[name] = {
                    **_contraction(stage.contraction),
                    "fused": _operators(stage.formula),
                }
    elif isinstance(kernel, Attention):
        parts = {"batch": kernel.heads, "queries": kernel.queries, "keys": kernel.keys}
        parts |= {"channels": kernel.depth, "units": kernel.units}
    else:
        return None
    epilogue = {"epilogue": _operators(kernel.epilogue), "dtype": kernel.epilogue.dtype}
    return {"kind": kernel.kind, "block": kernel.cpu.lanes, **parts, **epilogue}


def _contraction(contraction: Contraction) -> dict[str, Any]:
    return {
        "channels": contraction.channels,
        "input_block": contraction.inner,
        "units": contraction.vectors * contraction.lanes,
        "groups": contraction.groups,
        "factors": contraction.product.weight,
        **_window(contraction.window),
    }


def _window(window: Window) -> dict[str, list[int]]:
    rows, columns = window.rows, window.columns
    return {
        "size": [rows.size, columns.size],
        "outputs": [rows.outputs, columns.outputs],
        "taps": [rows.taps, columns.taps],
        "strides": [rows.stride, columns.stride],
        "dilation": [rows.dilation, columns.dilation],
        "padding": [rows.before, columns.before],
    }


def _operators(formula: Formula) -> list[str]:
    return sorted(_OPERATORS.get(step.op, step.op) for step in formula.steps if step.arguments)


def _tensor(tensor: object) -> list[Any] | None:
    return [tensor.dtype, *tensor.shape] if isinstance(tensor, TensorType) else None
