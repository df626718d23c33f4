"""What moving data between caches costs a kernel that sweeps panels of weights over bands."""

import functools

from tvm_ext.kernels.emit.indices import ceil_div
from tvm_ext.kernels.isa.cpu import KIB, Cpu

L1_BYTES = 24 * KIB  # of the cache, what a panel of weights can keep


@functools.lru_cache(maxsize=1024)
def band_sizes(total: int) -> tuple[int, ...]:
    """Sizes that cut `total` into about equal bands."""
    counts = [*range(1, 9), 12, 14, 16, 24, 28, 32, 56, 64, *(2**n for n in range(7, 24))]
    return tuple(sorted({ceil_div(total, count) for count in counts}))


def memory_cycles(
    cpu: Cpu, band_bytes: int, bands: int, weight_bytes: int, panels: int, busy_cycles: float
) -> float:
    """The cycles that traffic adds to `busy_cycles` of arithmetic."""
    core, l2_bytes = cpu.core, cpu.l2_bytes
    weight_reads = 1 + (bands - 1) * _missing((weight_bytes + 2 * band_bytes) / l2_bytes)
    band_reads = 1 + (panels - 1) * _missing((band_bytes + 2 * weight_bytes / panels) / l2_bytes)
    far = (
        weight_bytes * weight_reads + band_bytes * bands * band_reads
    ) / core.memory_bytes_per_cycle
    near = bands * (weight_bytes + panels * band_bytes) / core.l2_bytes_per_cycle
    # Prefetching hides most of the traffic, until it outlasts the arithmetic.
    return (
        0.3 * far
        + max(0.7 * far - busy_cycles, 0)
        + 0.12 * near
        + core.sweep_cycles * bands * panels
    )


def _missing(caches: float) -> float:
    """The share of reads that miss, if what should stay resident would fill this many caches."""
    return 0 if caches <= 0.5 else 1 if caches >= 1.25 else (caches - 0.5) / 0.75
