"""The register tile: sums for some pixels times some vectors of output channels."""

from collections.abc import Callable, Iterator

from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.indices import Index
from tvm_ext.kernels.emit.vectors import Value, literal, vector_type

# An epilogue of more instructions runs in a loop of its own, which keeps the code small.
UNROLLED_EPILOGUE_COST = 5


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
