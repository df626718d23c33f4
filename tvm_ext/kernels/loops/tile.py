"""Choosing the size of a register tile."""

from dataclasses import dataclass

from tvm_ext.kernels.emit.indices import ceil_div
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.isa.product import Product
from tvm_ext.kernels.loops.traffic import L1_BYTES

MOST_PIXELS = 16


@dataclass(frozen=True, order=True)
class Tile:
    cycles: float  # for all pixels and vectors
    pixels: int
    vectors: int


def tiles(
    cpu: Cpu, product: Product, pixels: int, vectors: int, steps: int, *, overlap: bool
) -> list[Tile]:
    """The tiles that fit the registers, fastest first, for a reduction of this many steps.

    With `overlap` the last tile steps back and repeats some pixels; otherwise it is short.
    """
    found = []
    for wide in range(1, min(vectors, 8) + 1):
        room = min(
            product.most_pixels(cpu.registers - product.ending_registers(steps, wide), wide),
            MOST_PIXELS,
        )
        streamed = 4 * cpu.lanes if 4 * cpu.lanes * wide * steps > L1_BYTES else 0
        columns: list[tuple[float, int]] = [*_cut(vectors, wide)]
        if product.folds and columns[-1][1] == 1:
            columns[-1] = columns[-1][0] - 0.5, 1
        for high in even_sizes(pixels, room):
            rows = [(high, ceil_div(pixels, high))] if overlap else _cut(pixels, high)
            cycles = sum(
                m * n * product.cost.cycles(h, w, w * streamed / cpu.core.l2_bytes_per_cycle)
                for h, m in rows
                for w, n in columns
            )
            endings = sum(
                m * n * product.cost.ending_cycles(h, w) for h, m in rows for w, n in columns
            )
            variants = len(rows) * len(columns)  # each costs compile time and instruction cache
            found.append(Tile((steps * cycles + endings) * (1 + 0.01 * variants), high, wide))
    return sorted(found)


def even_sizes(total: int, most: int) -> list[int]:
    """The sizes up to `most` that cut `total` into about equal pieces."""
    return sorted({ceil_div(total, ceil_div(total, size)) for size in range(1, most + 1)})


def _cut(total: int, size: int) -> list[tuple[int, int]]:
    return [(size, total // size)] + ([(total % size, 1)] if total % size else [])
