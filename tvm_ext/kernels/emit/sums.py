"""The register tile: sums for some pixels times some vectors of output channels."""

from collections.abc import Callable, Iterator

from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.indices import Index
from tvm_ext.kernels.emit.vectors import (
    Value,
    joined,
    lanes_of,
    literal,
    parts,
    pick,
    resized,
    vector_type,
)

# An epilogue of more instructions runs in a loop of its own, which keeps the code small.
UNROLLED_EPILOGUE_COST = 5


def across_lanes(code: Code, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes as one, by halves."""
    while (count := lanes_of(value)) > 1:
        value = combine(*parts(code.hold(value), count // 2))
    return code.hold(value)


class Sums:
    def __init__(self, code: Code, dtype: str, lanes: int, pixels: int, vectors: int) -> None:
        self.code, self.pixels, self.vectors = code, pixels, vectors
        self.dtype, self.lanes = dtype, lanes
        self.registers = code.registers(vector_type(dtype, lanes), pixels * vectors)

    def start(self, value: Callable[[Index], Value | None] | None = None) -> "Sums":
        """Set each sum to its vector's value, or to zero."""
        for vector in self.code.loop(self.vectors, unroll=True):
            initial = value(vector) if value else None
            initial = literal(0, self.dtype, self.lanes) if initial is None else initial
            for pixel in self.code.loop(self.pixels, unroll=True):
                self.code.store(self.registers, pixel * self.vectors + vector, initial)
        return self

    def settled(self) -> Array:
        """The finished sums, by pixel and then by vector. A tile may be drained in parts."""
        return self.registers

    def lane_totals(self) -> Value:
        """A lane for each sum, which holds the total of its lanes. There are at most `lanes`."""
        count, zero = self.pixels * self.vectors, literal(0, self.dtype, self.lanes)
        sums = [self.registers.load(slot) for slot in range(count)]
        for _ in range(self.lanes.bit_length() - 1):
            twos = zip(sums[::2], [*sums[1::2], zero], strict=False)
            halves = ([pick(two, range(n, 2 * self.lanes, 2)) for n in (0, 1)] for two in twos)
            sums = [self.code.hold(even + odd) for even, odd in halves]
        return self.code.hold(resized(sums[0], count))

    def drain(
        self, cost: int, vectors: range | None = None, *, together: int = 1
    ) -> Iterator[tuple[Index, Index, Value]]:
        """(pixel, vector, sum) for an epilogue of the given cost.

        Each sum has the lanes of up to `together` pixels, from that one on.
        """
        code, unroll = self.code, cost <= UNROLLED_EPILOGUE_COST
        source = settled = self.settled()
        if not unroll:
            source = code.registers(source.dtype, self.pixels * self.vectors)
            for slot in code.loop(self.pixels * self.vectors, unroll=True):
                code.store(source, slot, settled.load(slot))
        vectors = range(self.vectors) if vectors is None else vectors
        for vector in code.loop(vectors.stop, vectors.start, unroll=unroll):
            for pixel, count in code.pieces(self.pixels, together, unroll=unroll):
                slots = [(pixel + next_) * self.vectors + vector for next_ in range(count)]
                yield pixel, vector, joined([source.load(slot) for slot in slots])
