"""Weights of two, four or eight bits with a scale for each block, as the library holds them.

Each lane of a vector has a word of one output's levels. A shift and a mask take the levels of one
step out of it, already where the product wants them. Words, scales and zero points each form
panels, or strips, like a contraction's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_ext.ir.quantized_arrays import QuantizedArray
from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.indices import Index
from tvm_ext.kernels.emit.vectors import (
    Value,
    convert,
    joined,
    lanes_of,
    literal,
    pick,
    reinterpret,
    splat,
    vector_type,
)
from tvm_ext.kernels.loops.panel import in_strips, narrowest, panel_of

_WORD_BITS = 32


@dataclass(frozen=True)
class Blocks:
    units: int
    depth: int
    block: int
    bits: int
    low: int  # is subtracted from the levels and the zero points, which are stored unsigned
    zero: int | None  # unless the blocks differ in it
    scale_dtype: str
    lanes: int = 1
    step: int = 1  # levels that the product sums into each lane at once
    strip: int = 0  # see `Contraction.strip`
    signed: bool = False  # whether it takes them less `centre`, in the upper bits of a byte

    @staticmethod
    def of(weight: QuantizedArray, *, halves: bool) -> "Blocks":
        low = min(int(weight.levels.min()), int(weight.zero.min()))
        top = max(int(weight.levels.max()), int(weight.zero.max())) - low
        bits = next(n for n in (2, 4, 8) if top < 2**n and weight.block * n % _WORD_BITS == 0)
        zero = None if np.ptp(weight.zero) else int(weight.zero.flat[0]) - low
        if zero is not None and zero <= 2**bits // 2 < 2**bits - (top - zero):
            low, zero = low + zero - 2**bits // 2, 2**bits // 2  # signed levels then need none
        narrow = narrowest(weight.scale, "float32", halves=halves)
        scale_dtype = narrow if narrow == "float16" else "float32"
        units, depth = weight.levels.shape
        return Blocks(units, depth, weight.block, bits, low, zero, scale_dtype)

    @property
    def per_word(self) -> int:
        return _WORD_BITS // self.bits

    @property
    def centre(self) -> int:
        return 2**self.bits // 2 * self.signed

    @property
    def unit(self) -> float:
        """What 1 is worth in the result of `levels`."""
        return 2.0 ** (self.bits - 8) if self.signed else 1

    @property
    def words(self) -> int:
        """Of one output."""
        return self.depth // self.per_word

    @property
    def count(self) -> int:
        """The blocks of one output."""
        return self.depth // self.block

    @property
    def size_bytes(self) -> int:
        return self.units * (4 * self.words + np.dtype(self.scale_dtype).itemsize * self.count)

    def pack(self, arrays: Sequence[np.ndarray], vectors: int) -> list[np.ndarray]:
        """From the levels, the scales and the zero points."""
        levels, scales, zeros = arrays
        unsigned = levels.view("uint8") - np.uint8(self.low % 256)
        fields = (unsigned ^ np.uint8(self.centre)).reshape(self.units, self.words, -1)
        words = np.zeros(fields.shape[:2], "uint32")
        for number in range(self.per_word):
            words |= fields[..., number].astype("uint32") << self._shift(number)
        matrices = [words.view("int32"), scales.astype(self.scale_dtype)]
        matrices += [(zeros - self.low).astype("uint8")] if self.zero is None else []
        return [self._in_panels(matrix, vectors) for matrix in matrices]

    def locate(self, first: Index, vectors: int, rows: int, row: Index, vector: Index) -> Index:
        """Of one vector in the panel from `first` on, in an array with `rows` for each output."""
        if not self.strip:
            return (first * rows + row * vectors + vector) * self.lanes
        return (in_strips(first + vector, self.strip, rows) + row * self.strip) * self.lanes

    @property
    def _group(self) -> int:
        """The levels that are spread over a word. Products of two read the words of four."""
        return 4 if self.step == 2 else self.step

    def in_order(self, data: Value) -> Value:
        """Data in the order in which the steps take their levels."""
        if self._group == self.step:
            return data
        return pick([data], [n - n % 4 + (0, 2, 1, 3)[n % 4] for n in range(lanes_of(data))])

    def _shift(self, number: int) -> int:
        """Where a word has the level with this number."""
        group, part = divmod(number, self._group)
        return part * _WORD_BITS // self._group + group * self.bits

    def _in_panels(self, matrix: np.ndarray, vectors: int) -> np.ndarray:
        width = (self.strip or vectors) * self.lanes
        padded = np.pad(matrix, [(0, -self.units % (width if self.strip else self.lanes)), (0, 0)])
        panels = (padded[first:][:width].T.ravel() for first in range(0, len(padded), width))
        return np.concatenate(list(panels))

    def levels(self, words: Value, step: int, dtype: str) -> Value:
        """One step's levels in a vector of words, as a product on `dtype` takes them."""
        if self.signed:
            count, unused = 4 * self.lanes, 8 - self.bits
            fields = reinterpret(words, vector_type("int8", count))
            fields <<= literal(unused - step * self.bits, "int8", count)
            return fields & literal(-1 << unused, "int8", count) if step else fields
        mask = sum((2**self.bits - 1) << n for n in range(0, _WORD_BITS, _WORD_BITS // self.step))
        group, part = divmod(step, self._group // self.step)
        shifted = words >> self._shift(group * self._group + part) if step else words
        fields = shifted & literal(int(np.uint32(mask).view("int32")), "int32", self.lanes)
        parts = vector_type(f"int{_WORD_BITS // self.step}", self.lanes * self.step)
        return convert(reinterpret(fields, parts), dtype)

    def row(
        self, code: Code, packed: Sequence[Array], vectors: int, unit: Index
    ) -> Iterator[tuple[Index, Value]]:
        """(column, some real numbers from there on) for one output."""
        first, stride = panel_of(code, unit, self.units, self.lanes, vectors, self.strip)
        for block in code.loop(self.count):
            at = code.hold(first * self.count + block * stride + unit - first)
            scale = splat(convert(packed[1].load(at), "float32"), self.per_word)
            zero = convert(packed[2].load(at), "int32") if self.zero is None else self.zero
            for number in code.loop(self.block // self.per_word):
                column = block * (self.block // self.per_word) + number
                word = code.hold(
                    packed[0].load(first * self.words + column * stride + unit - first)
                )
                shifts = joined([literal(self._shift(n), "int32", 1) for n in range(self.per_word)])
                levels = (splat(word, self.per_word) >> shifts) & 2**self.bits - 1 ^ self.centre
                yield column * self.per_word, convert(levels - zero, "float32") * scale
