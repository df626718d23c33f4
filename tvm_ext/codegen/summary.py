"""Describing a plan: for reports, and for the error when it exceeds the user's limit."""

from typing import Any

from tvm_ext.codegen.executor_graph import ExecutorGraph
from tvm_ext.memory.program import Compute, Copy, Role
from tvm_ext.support.errors import Error

_TENSORS_NAMED = 5


def describe_kernels(graph: ExecutorGraph) -> list[dict[str, Any]]:
    """The graph's nodes that do work, in the order in which they run."""
    kernels = []
    for step, index in zip(graph.plan.steps, graph.step_nodes, strict=True):
        kind = "copy" if isinstance(step, Copy) else "external" if step.external else "kernel"
        kernels.append(
            {
                "name": graph.nodes[index]["name"],
                "node": index,
                "function": graph.nodes[index]["attrs"]["func_name"],
                "kind": kind,
                "layers": list(graph.lowered.layers.get(step.name, ())),
            }
        )
    return kernels


def describe_memory(graph: ExecutorGraph) -> dict[str, Any]:
    """Steps count the entries of `describe_kernels`; a lifetime includes both its ends."""
    plan, kernels = graph.plan, describe_kernels(graph)
    buffers, copies = [], []
    for time, (step, kernel) in enumerate(zip(plan.steps, kernels, strict=True)):
        origin = {"node": kernel["name"], "layers": kernel["layers"]}
        read = {plan.places[tensor] for tensor in step.inputs}
        for tensor in step.results + step.workspaces:
            place = plan.places[tensor]
            buffers.append(
                {
                    **origin,
                    "kind": "workspace" if tensor in step.workspaces else "tensor",
                    "home": plan.storages[place.storage].role.value,
                    "storage": place.storage,
                    "offset": place.offset,
                    "size_bytes": plan.sizes[tensor],
                    "first_step": time,
                    "last_step": plan.last_reads.get(tensor, time),
                    "in_place": isinstance(step, Compute) and place in read,
                }
            )
        if isinstance(step, Copy):
            for tensor, reason in zip(step.results, step.reasons, strict=True):
                copies.append({**origin, "size_bytes": plan.sizes[tensor], "reason": reason})
    peak = None if plan.peak_step is None else kernels[plan.peak_step]
    return {
        "arena_bytes": plan.total_bytes(Role.ARENA),
        "lower_bound_bytes": plan.lower_bound_bytes,
        "peak": peak and {"step": plan.peak_step, "node": peak["name"], "layers": peak["layers"]},
        "external_bytes": plan.total_bytes(Role.EXTERNAL),
        "input_bytes": plan.total_bytes(Role.INPUT),
        "output_bytes": plan.total_bytes(Role.OUTPUT),
        "weight_bytes": graph.weight_bytes,
        "buffers": buffers,
        "copies": copies,
    }


def enforce_limit(memory: dict[str, Any], limit_bytes: int | None) -> None:
    needed = memory["arena_bytes"] + memory["external_bytes"]
    if limit_bytes is None or needed <= limit_bytes:
        return
    facts = [f"the model needs {needed:,} bytes, over memory_limit_bytes={limit_bytes:,}."]
    if memory["external_bytes"]:
        facts.append(f"The buffers of external regions take {memory['external_bytes']:,}.")
    if peak := memory["peak"]:
        live = [
            buffer
            for buffer in memory["buffers"]
            if buffer["home"] == Role.ARENA.value
            and buffer["first_step"] <= peak["step"] <= buffer["last_step"]
        ]
        live.sort(key=lambda buffer: -buffer["size_bytes"])
        largest = ", ".join(
            f"the {buffer['kind']} of {_label(buffer)} with {buffer['size_bytes']:,}"
            for buffer in live[:_TENSORS_NAMED]
        )
        facts.append(
            f"The peak is at {_label(peak)}, where {memory['lower_bound_bytes']:,} bytes are "
            f"live; the largest are {largest}."
        )
    raise Error(" ".join([*facts, "Raise the limit, or use smaller inputs or narrower types."]))


def _label(origin: dict[str, Any]) -> str:
    return origin["node"] + "".join(f' (layer "{layer}")' for layer in origin["layers"][:1])
