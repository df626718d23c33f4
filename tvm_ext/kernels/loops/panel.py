"""Weights as the library holds them, and as the product takes them.

A weight is stored in the narrowest dtype that holds all its values exactly. It is widened in the
registers, or onto the stack if enough tiles then read it.
"""

from dataclasses import dataclass

import numpy as np

from tvm_ext.kernels.emit.code import LINE_BYTES, Array, Code
from tvm_ext.kernels.emit.indices import Index, least, quotient, remainder
from tvm_ext.kernels.emit.vectors import (
    Value,
    convert,
    element_type,
    lanes_of,
    literal,
    reinterpret,
    vector_type,
)

OFFSET_BYTES = "uint8"  # stored with a zero point for each output
UPPER_HALVES = "uint16"  # of float32 values that were trained as bfloat16
_WORTH_NARROWING = 4096  # elements
_SAMPLE = 256  # elements that tell most weights from narrow ones


def narrowest(weights: np.ndarray, dtype: str, *, halves: bool) -> str:
    """The dtype in which to store the weights of a product that takes `dtype`, outputs first."""
    if weights.size < _WORTH_NARROWING or np.dtype(dtype).itemsize == 1:
        return dtype
    if _holds(weights, "int8"):
        return "int8"
    if _holds(weights, "int16"):
        rows = weights.reshape(len(weights), -1)
        spans = rows.max(axis=1, initial=0).astype("int32") - rows.min(axis=1, initial=0)
        return OFFSET_BYTES if spans.max() < 256 else "int16"
    if halves and _holds(weights, "float16"):
        return "float16"
    parts = weights.flat[:_SAMPLE], weights
    is_short = weights.dtype == dtype == "float32" and not any(map(_has_lower_halves, parts))
    return UPPER_HALVES if is_short else dtype


def _has_lower_halves(weights: np.ndarray) -> bool:
    return bool(np.bitwise_or.reduce(weights.view("uint32"), axis=None) & 0xFFFF)


def as_stored(weights: np.ndarray, narrow: str) -> np.ndarray:
    """What a cast to the narrow dtype then makes the stored values of."""
    return weights.view("uint32") >> 16 if narrow == UPPER_HALVES else weights


def widen(stored: Value, dtype: str) -> Value:
    if element_type(stored) != UPPER_HALVES:
        return convert(stored, dtype)
    lanes = lanes_of(stored)
    bits = convert(stored, "uint32") << literal(16, "uint32", lanes)
    return reinterpret(bits, vector_type(dtype, lanes))


def _holds(weights: np.ndarray, dtype: str) -> bool:
    with np.errstate(all="ignore"):
        parts = weights.flat[:_SAMPLE], weights
        return all(np.array_equal(part.astype(dtype), part) for part in parts)


def in_strips(vector: Index, strip: int, rows: int) -> Index:
    """How many vectors lie before the first row of this one, where each has this many rows."""
    return quotient(vector, strip) * (strip * rows) + remainder(vector, strip)


def panel_of(
    code: Code, unit: Index, units: int, lanes: int, vectors: int, strip: int
) -> tuple[Index, Index]:
    """The first unit of the panel or strip that holds this one, and the units in each row."""
    width = (strip or vectors) * lanes
    first = code.hold(quotient(unit, width) * width)
    # The last panel is narrower, and the last strip is padded.
    return first, width if strip else code.hold(least(width, units + -units % lanes - first))


@dataclass(frozen=True)
class Lookahead:
    """Fetches the next panel of weights from memory, a little with each run of this one."""

    weights: Array
    cursor: Array
    lines: Index
    strips: tuple[int, ...] = (0,)  # where each of the panel's starts; the lines are of each
    stride: Index | None = None  # elements between two prefetches, if they may share a line

    def advance(self, code: Code) -> None:
        line = LINE_BYTES // np.dtype(self.weights.dtype).itemsize
        line = line if self.stride is None else self.stride
        start = code.hold(self.cursor.load(0))
        for number in code.loop(self.lines, unroll=isinstance(self.lines, int)):
            for strip in self.strips:
                code.prefetch(self.weights, start + strip + number * line)
        code.store(self.cursor, 0, start + self.lines * line)


@dataclass(frozen=True)
class Panel:
    """The weights for the vectors of one register tile. Offsets count elements from its start."""

    array: Array
    start: Index
    dtype: str  # the product's
    width: int  # elements in a vector of weights
    zeros: Array | None = None  # a vector for each of the tile's, from `first` on
    first: Index = 0
    risks: Array | None = None  # a flag for each vector of `array`: see `Product.risky_runs`
    lookahead: Lookahead | None = None
    strip: int = 0  # see `Contraction.strip`
    steps: int = 0  # of each strip

    def step_size(self, vectors: int) -> int:
        """From the offset of one step to that of the next, in a tile of this many vectors."""
        return (self.strip or vectors) * self.width

    def load(self, offset: Index, vector: Index) -> Value:
        """This vector of the step at an offset."""
        at = self.start + offset + vector * self.width
        if self.strip:
            at = in_strips(self.first + vector, self.strip, self.steps) * self.width + offset
        stored = self.array.load(at, self.width)
        if self.zeros is None:
            return widen(stored, self.dtype)
        zero = self.zeros.load((self.first + vector) * self.width, self.width)
        return convert(stored, self.dtype) - zero

    def risk(self, offset: Index, vectors: int) -> Value | None:
        """Not zero if the run that starts at an offset must be summed step by step."""
        offset = quotient(offset, self.strip) * vectors if self.strip else offset
        return self.risks and self.risks.load(quotient(self.start + offset, self.width))

    def widened(self, code: Code, room: Array, steps: int, vectors: int) -> "Panel":
        for step in code.loop(steps):
            offset = code.hold(step * (vectors * self.width))
            for vector in code.loop(vectors, unroll=True):
                stored = self.load(step * self.step_size(vectors) if self.strip else offset, vector)
                code.store(room, offset + vector * self.width, stored)
        return Panel(room, 0, self.dtype, self.width, lookahead=self.lookahead)
