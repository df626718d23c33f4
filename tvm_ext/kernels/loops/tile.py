"""The register tile: sums for some pixels times some vectors of output channels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm_ext.kernels.emit.code import Code, Index, Value, ceil_div, literal, vector_type
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.isa.product import Product
from tvm_ext.kernels.loops.traffic import L1_BYTES, L2_BYTES

# An epilogue of more instructions runs in a loop of its own, which keeps the code small.
UNROLLED_EPILOGUE_COST = 5
MOST_PIXELS = 16


class Sums:
    def __init__(self, code: Code, dtype: str, lanes: int, pixels: int, vectors: int) -> None:
        self.code, self.pixels, self.vectors = code, pixels, vectors
        self.dtype, self.lanes = dtype, lanes
        self.registers = code.registers(vector_type(dtype, lanes), pixels * vectors)

    def start(self, value: Callable[[Index], Value] | None = None) -> "Sums":
        """Set each sum to its vector's value, or to zero."""
        for vector in self.code.loop(self.vectors, unroll=True):
            initial = value(vector) if value else literal(0, self.dtype, self.lanes)
            for pixel in self.code.loop(self.pixels, unroll=True):
                self.code.store(self.registers, pixel * self.vectors + vector, initial)
        return self

    def add(
        self,
        product: Product,
        inputs: Callable[[Index], Value],
        weights: Callable[[Index], Value],
        pixels: range | None = None,
    ) -> None:
        """One step of the reduction: each pixel's inputs times each vector of weights."""
        code, pixels = self.code, pixels or range(self.pixels)
        held = code.registers(vector_type(product.weight, self.lanes * product.depth), self.vectors)
        for vector in code.loop(self.vectors, unroll=True):
            code.store(held, vector, weights(vector))
        for pixel in code.loop(pixels.stop, pixels.start, unroll=True):
            spread = code.hold(product.spread(inputs(pixel), self.lanes))
            for vector in code.loop(self.vectors, unroll=True):
                slot = pixel * self.vectors + vector
                total = product.accumulate(self.registers.load(slot), spread, held.load(vector))
                code.store(self.registers, slot, total)

    def drain(
        self, cost: int, vectors: range | None = None
    ) -> Iterator[tuple[Index, Index, Value]]:
        """(pixel, vector, sum) for an epilogue of the given cost."""
        code, source = self.code, self.registers
        unroll = cost <= UNROLLED_EPILOGUE_COST
        if not unroll:
            source = code.registers(source.dtype, self.pixels * self.vectors)
            for slot in code.loop(self.pixels * self.vectors, unroll=True):
                code.store(source, slot, self.registers.load(slot))
        vectors = range(self.vectors) if vectors is None else vectors
        for vector in code.loop(vectors.stop, vectors.start, unroll=unroll):
            for pixel in code.loop(self.pixels, unroll=unroll):
                yield pixel, vector, source.load(pixel * self.vectors + vector)


@dataclass(frozen=True, order=True)
class Tile:
    cycles: float  # for all pixels and vectors
    pixels: int
    vectors: int


def _step_cycles(pixels: int, vectors: int, streamed_bytes: int) -> float:
    """Two multiply-adds and nearly two loads a cycle, and four cycles of latency."""
    limits = pixels * vectors / 2, (pixels + vectors) / 1.7, 4.1, streamed_bytes / L2_BYTES
    return max(limits) + 0.03 * pixels + 0.16 * vectors + 0.1


def tiles(
    cpu: Cpu, product: Product, pixels: int, vectors: int, steps: int, *, overlap: bool
) -> list[Tile]:
    """The tiles that fit the registers, fastest first, for a reduction of this many steps.

    With `overlap` the last tile steps back and repeats some pixels; otherwise it is short.
    """
    found = []
    # LLVM loads the inputs of a taller tile early, and spills.
    tallest = min(cpu.registers * 5 // 8, MOST_PIXELS)
    for wide in range(1, min(vectors, 8) + 1):
        room = min((cpu.registers - wide - product.spare_registers(cpu)) // wide, tallest)
        streamed = 4 * cpu.lanes if 4 * cpu.lanes * wide * steps > L1_BYTES else 0
        for high in even_sizes(pixels, room):
            rows = [(high, ceil_div(pixels, high))] if overlap else _cut(pixels, high)
            columns = _cut(vectors, wide)
            cycles = sum(
                m * n * _step_cycles(h, w, w * streamed) for h, m in rows for w, n in columns
            )
            variants = len(rows) * len(columns)  # each costs compile time and instruction cache
            found.append(Tile(steps * cycles * (1 + 0.01 * variants), high, wide))
    return sorted(found)


def even_sizes(total: int, most: int) -> list[int]:
    """The sizes up to `most` that cut `total` into about equal pieces."""
    return sorted({ceil_div(total, ceil_div(total, size)) for size in range(1, most + 1)})


def _cut(total: int, size: int) -> list[tuple[int, int]]:
    return [(size, total // size)] + ([(total % size, 1)] if total % size else [])
