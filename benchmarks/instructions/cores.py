"""The cores that can be counted."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Core:
    name: str  # LLVM's
    part: int  # in /proc/cpuinfo, by which the peers choose their kernels
    pipeline: str | None  # llvm-mca's model; None where its cycles would say little


CORES = {
    core.name: core
    for core in (
        Core("cortex-a53", 0xD03, None),
        Core("cortex-a55", 0xD05, None),
        Core("cortex-a72", 0xD08, "cortex-a72"),
        Core("cortex-a76", 0xD0B, "neoverse-n1"),  # the server version of the same core
        Core("neoverse-n1", 0xD0C, "neoverse-n1"),
        Core("neoverse-v1", 0xD40, "neoverse-v1"),
    )
}
