"""The instruction sets that a library holds code for."""

from collections.abc import Sequence
from typing import NamedTuple

import tvm
from tvm.target import Target

from tvm_ext.ir.graph import Graph, Kind
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.support.errors import Error
from tvm_ext.support.target import architecture, known_cpus, resolve_target, triple


class _Tier(NamedTuple):
    name: str
    cpu: str
    extensions: tuple[str, ...] = ()  # these help only with products of bytes
    unless: str = ""  # an extension of later CPUs, which run this code but are better off without


_TIERS = {  # the best first
    "x86_64": (
        # The adders of these two share in matrix products, each in tiles of its own.
        _Tier("zen5", "znver5"),
        _Tier("zen4", "znver4", unless="avxvnni"),
        _Tier("avx512vnni", "x86-64-v4", ("+avx512vnni",)),
        _Tier("avx512", "x86-64-v4"),
        _Tier("avxvnni", "x86-64-v3", ("+avxvnni",)),
        _Tier("avx2", "x86-64-v3"),
        _Tier("sse4.2", "x86-64-v2"),
    ),
    "aarch64": (
        _Tier("i8mm", "generic", ("+dotprod", "+i8mm")),
        _Tier("dotprod", "generic", ("+dotprod",)),
        _Tier("neon", "generic"),
    ),
}


def instruction_sets(
    target: Target, cases: Sequence[tvm.IRModule], *, portable: bool
) -> dict[str, Target]:
    """By name, the best first. A portable library takes all but the CPU from the target."""
    if not portable:
        return {str(target.attrs.get("mcpu") or "generic"): target}
    if (tiers := _TIERS.get(architecture(triple(target)))) is None:
        raise Error(
            f"portable libraries are for x86-64 and AArch64, not {triple(target)}. "
            "Name the CPU in the target instead."
        )
    has_bytes, known = any(map(_has_byte_weights, cases)), known_cpus(target)
    own = {key: value for key, value in target.export().items() if key not in ("host", "features")}
    return {
        tier.name: resolve_target({**own, "mcpu": tier.cpu, "mattr": list(tier.extensions)})
        for tier in tiers
        if tier.cpu in known and (has_bytes or not tier.extensions)
    }


def passed_over_with(name: str) -> str:
    """The extension with which a CPU does not choose this instruction set by itself, or ""."""
    return next((t.unless for tiers in _TIERS.values() for t in tiers if t.name == name), "")


def _has_byte_weights(mod: tvm.IRModule) -> bool:
    return any(
        node.tensor.dtype in BYTE_DTYPES and len(node.tensor.shape) > 1
        if node.kind is Kind.CONSTANT
        else (node.op or "").startswith("qnn.")
        for node in Graph.of(mod["main"].body).nodes
    )
