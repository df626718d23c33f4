"""A program in figures: for reports, and for the error when it exceeds the user's limit."""

from typing import Any

from tvm_ext.codegen.description import Description
from tvm_ext.memory.program import Role
from tvm_ext.support.errors import Error

_TENSORS_NAMED = 5


def summarize_kernels(program: Description) -> list[dict[str, Any]]:
    return [
        {
            "name": call.name,
            "kind": "kernel" if call.body else "copy" if call.copy_reasons else "external",
            **call.origin.to_dict(),
        }
        for call in program.calls
    ]


def summarize_memory(program: Description) -> dict[str, Any]:
    """Steps count the program's calls; a lifetime includes both its ends."""
    origins = [{"node": call.name, "layers": list(call.origin.layers)} for call in program.calls]
    buffers, copies, peak = [], [], program.peak_call
    for time, (call, origin) in enumerate(zip(program.calls, origins, strict=True)):
        for tensor in call.results + call.workspaces:
            buffers.append(
                {
                    **origin,
                    "kind": "workspace" if tensor in call.workspaces else "tensor",
                    "home": program.storages[tensor.place.storage].role.value,
                    "storage": tensor.place.storage,
                    "offset": tensor.place.offset,
                    "size_bytes": tensor.size_bytes,
                    "first_step": time,
                    "last_step": time if tensor.last_read is None else tensor.last_read,
                    "in_place": call.in_place and tensor in call.results,
                }
            )
        for tensor, reason in zip(call.results, call.copy_reasons, strict=False):
            copies.append({**origin, "size_bytes": tensor.size_bytes, "reason": reason})
    return {
        "arena_bytes": program.total_bytes(Role.ARENA),
        "lower_bound_bytes": program.lower_bound_bytes,
        "peak": None if peak is None else {"step": peak, **origins[peak]},
        "external_bytes": program.total_bytes(Role.EXTERNAL),
        "input_bytes": program.total_bytes(Role.INPUT),
        "output_bytes": program.total_bytes(Role.OUTPUT),
        "weight_bytes": program.weight_bytes,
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
