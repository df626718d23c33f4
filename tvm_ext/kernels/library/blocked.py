"""Dense layers whose weights stay packed, in blocks of two, four or eight bits.

The depth is cut into segments that lie within a block. A tile sums each in the product's own type,
with the levels as they are stored, and then applies the scales and the zero points:

    total += weight scale * (data scale * sum - zero point * sum of the segment's data)

Data that are 8-bit blocks themselves meet the levels in an integer product.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tvm_ext.ir.graph import Node
from tvm_ext.ir.quantized_arrays import Scaled, read_block_weight, read_quantized, read_scaled
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import LINE_BYTES, Array
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, quotient
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, convert, lanes_of, literal, parts, splat
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.isa.product import Run
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.library.matmul import Factors, Matmul, Multiply
from tvm_ext.kernels.loops.blocks import Blocks
from tvm_ext.kernels.loops.ending import Ending
from tvm_ext.kernels.loops.panel import Lookahead
from tvm_ext.kernels.loops.tile import Tile
from tvm_ext.kernels.select.anchors import Contracting, Weights
from tvm_ext.kernels.select.matcher import Draft, Fused, Matcher, Proposal

_LONGEST_SEGMENT = 128
_UNPACKING_REGISTERS = 2
_TILES_WORTH_UNPACKING_FOR = 3  # onto the stack, once for all of them


@dataclass(frozen=True, kw_only=True)
class Blocked(Matmul):
    blocks: Blocks
    scale: Formula | None  # of the data's blocks, as (row, block); None for float data

    @property
    def kind(self) -> str:
        return "blocked_dense"

    @property
    def is_staged(self) -> bool:
        return True

    @property
    def weight_bytes(self) -> int:
        return self.blocks.size_bytes

    @property
    def segment(self) -> int:
        product = self.contraction.product
        return math.gcd(self.blocks.block, product.most_steps * product.depth or _LONGEST_SEGMENT)

    def room_bytes(self, rows: int) -> int:
        return super().room_bytes(rows) - rows * 8 * self.blocks.depth // self.segment

    def tiles(self) -> list[Tile]:
        cpu = replace(self.cpu, registers=self.cpu.registers - _UNPACKING_REGISTERS)
        return Matmul.tiles(replace(self, cpu=cpu))

    def workload(self) -> dict[str, Any]:
        return {**super().workload(), "bits": self.blocks.bits, "block": self.blocks.block}

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        return self.blocks.pack(weights, schedule.vectors)

    def factors(self, arguments: Arguments, schedule: Schedule) -> Factors:
        return _Factors(self, arguments, schedule)


class _Factors:
    """Staged data are (segment, row, level), and each segment of a row has its two factors."""

    def __init__(self, kernel: Blocked, arguments: Arguments, schedule: Schedule) -> None:
        self.kernel, self.arguments, self.code = kernel, arguments, arguments.code
        self.blocks, self.product, self.band = (
            kernel.blocks,
            kernel.contraction.product,
            schedule.band,
        )
        depth, self.lanes = self.blocks.depth, kernel.cpu.lanes
        self.segments, self.tiles = depth // kernel.segment, ceil_div(self.band, schedule.pixels)
        self.data = self.code.scratch(self.product.data, self.band * depth)
        self.terms = self.code.scratch("float32", 2 * self.band * self.segments)
        self.pixels, elements = schedule.pixels, depth * schedule.vectors * self.lanes
        fits = elements * np.dtype(self.product.weight).itemsize <= kernel.room_bytes(self.band)
        is_narrow = self.product.depth < self.blocks.per_word
        unpacks = fits and is_narrow and self.tiles >= _TILES_WORTH_UNPACKING_FOR
        self.room = self.code.scratch(self.product.weight, elements) if unpacks else None

    def stage(self, image: Index, top: Index, rows: Index) -> None:
        code, kernel, blocks, size = self.code, self.kernel, self.blocks, self.kernel.segment
        lanes = min(size, self.lanes)
        for row in code.loop(rows):
            for segment in code.loop(self.segments):
                slot, total = (
                    code.hold(segment * self.band + row),
                    literal(0, self.product.total, lanes),
                )
                for offset in range(0, size, lanes):
                    at = (top + row, segment * size + offset)
                    place = Place((kernel.rows, blocks.depth), at, lanes)
                    value = code.hold(
                        self.arguments.value(kernel.data, place, dtype=self.product.total)
                    )
                    code.store(self.data, slot * size + offset, self.product.encode(value))
                    total += value
                while lanes_of(total) > 1:
                    low, high = parts(code.hold(total), lanes_of(total) // 2)
                    total = low + high
                offset_term = convert(total, "float32") * -(
                    1.0 if blocks.zero is None else blocks.zero
                )
                if kernel.scale:
                    at = (top + row, quotient(segment, blocks.block // size))
                    place = Place((kernel.rows, blocks.count), at, 1)
                    scale = code.hold(self.arguments.value(kernel.scale, place))
                    code.store(self.terms, 2 * slot, scale)
                    offset_term *= scale
                code.store(self.terms, 2 * slot + 1, offset_term)

    def panel(
        self, image: Index, first: Index, units: int, ending: Ending, tiles: Index
    ) -> Multiply:
        code, vectors = self.code, ceil_div(units, self.lanes)
        cursors = [code.variable((first + vectors) * size) for size in self._vector_sizes]
        ahead = [self._lookaheads(cursors, vectors, count) for count in (1, self.tiles)]

        def multiply(top: Index, row: Index, pixels: int) -> Sums:
            # Of free rows, there may be only those of a lower tile, which is then the only one.
            is_whole = pixels == self.pixels
            room = self.room if is_whole else None
            if room:
                with code.when(as_expr(row).equal(0)):
                    self._unpack(room, first, vectors)
            totals = Sums(code, "float32", self.lanes, pixels, vectors).start()
            for segment in code.loop(self.segments):
                for lookahead in ahead[is_whole]:
                    lookahead.advance(code)
                slot = code.hold(segment * self.band + row)
                sums = self.product.sums(code, self.lanes, pixels, vectors).start()
                self._add_segment(sums, room, first, segment, slot)
                self._scale_into(totals, sums, first, segment, slot)
            return totals

        return multiply

    @property
    def _vector_sizes(self) -> tuple[int, int]:
        """The words and the scales of one vector of outputs."""
        return self.lanes * self.blocks.words, self.lanes * self.blocks.count

    def _lookaheads(self, cursors: list[Array], vectors: int, tiles: int) -> list[Lookahead]:
        share = LINE_BYTES * tiles * self.segments
        return [
            Lookahead(
                array, cursor, ceil_div(vectors * size * np.dtype(array.dtype).itemsize, share)
            )
            for array, cursor, size in zip(
                self.arguments.packed, cursors, self._vector_sizes, strict=False
            )
        ]

    def _levels(self, first: Index, vectors: int, word: Index, step: int, vector: Index) -> Value:
        at = (first * self.blocks.words + word * vectors + vector) * self.lanes
        words = self.arguments.packed[0].load(at, self.lanes)
        return self.blocks.levels(words, step, self.product.weight)

    def _in_room(self, vectors: int, word: Index, step: int, vector: Index) -> Index:
        steps = self.blocks.per_word // self.product.depth
        return ((word * steps + step) * vectors + vector) * (self.lanes * self.product.depth)

    def _unpack(self, room: Array, first: Index, vectors: int) -> None:
        for word in self.code.loop(self.blocks.words):
            for step in range(self.blocks.per_word // self.product.depth):
                for vector in self.code.loop(vectors, unroll=True):
                    at = (vectors, word, step, vector)
                    self.code.store(room, self._in_room(*at), self._levels(first, *at))

    def _add_segment(
        self, sums: Sums, room: Array | None, first: Index, segment: Index, slot: Index
    ) -> None:
        code, size, depth, per_word = (
            self.code,
            self.kernel.segment,
            self.product.depth,
            self.blocks.per_word,
        )
        for number in code.loop(size // per_word):
            word = code.hold(segment * (size // per_word) + number)
            start = code.hold(slot * size + number * per_word)
            for step in range(per_word // depth):

                def weights(vector: Index) -> Value:
                    at = (sums.vectors, word, step, vector)
                    if room is None:
                        return self._levels(first, *at)
                    return room.load(self._in_room(*at), self.lanes * depth)

                inputs = Run(self.data, start, size, [step * depth])
                self.product.multiply_add(sums, partial(inputs.load, 0, elements=depth), weights)

    def _scale_into(
        self, totals: Sums, sums: Sums, first: Index, segment: Index, slot: Index
    ) -> None:
        code, lanes, blocks, packed = self.code, self.lanes, self.blocks, self.arguments.packed
        block, settled = quotient(segment, blocks.block // self.kernel.segment), sums.settled()
        start = code.hold((first * blocks.count + block * sums.vectors) * lanes)
        for pixel in code.loop(sums.pixels, unroll=True):
            scale, offset = (splat(self.terms.load(2 * (slot + pixel) + n), lanes) for n in (0, 1))
            for vector in code.loop(sums.vectors, unroll=True):
                gain, *zero = (
                    convert(a.load(start + vector * lanes, lanes), "float32") for a in packed[1:]
                )
                number = pixel * sums.vectors + vector
                real = convert(settled.load(number), "float32")
                real = real * scale if self.kernel.scale else real
                real = zero[0] * offset + real if zero else real + offset
                code.store(totals.registers, number, real * gain + totals.registers.load(number))


def read_blocks(matrix: Node, cpu: Cpu) -> tuple[Blocks, tuple[tuple[Node, Weights], ...]]:
    """The layout of what `read_block_weight` found, and the arrays that it packs."""
    weight = read_quantized(matrix)
    packed = weight and weight.in_row_blocks()
    assert packed
    arrays = (packed.levels, packed.scale, packed.zero)
    weights = tuple((matrix, partial(np.asarray, array)) for array in arrays)
    return Blocks.of(packed, halves=cpu.widens_float16), weights


class BlockedMatcher(Matcher):
    def proposals(self, node: Node) -> Iterator[Proposal]:
        group = self.groups.by_exit.get(node)
        if isinstance(group, Contracting) and (matrix := read_block_weight(group.node)):
            yield partial(self._fuse, group, matrix, self.groups.prologue(group))
            yield partial(self._fuse, group, matrix, [])

    def _fuse(self, group: Contracting, matrix: Node, members: list[Node]) -> Fused:
        draft, source = Draft(self.groups), group.node.inputs[0]
        blocks, weights = read_blocks(matrix, self.cpu)
        draft.operands.computed[group.node] = None
        product, scale = self.cpu.float_product(), None
        if (scaled := read_scaled(source)) and _has_blocks_of(scaled, blocks.block):
            product, source = self.cpu.block_product(2**blocks.bits - 1), scaled.levels
            scale = draft.operands.formula(scaled.scale, members)
        data, epilogue = draft.operands.formula(source, members), draft.epilogue(group)
        c = replace(group.contraction, product=product)
        blocks = replace(blocks, lanes=self.cpu.lanes, step=product.depth)
        kernel = Blocked(self.cpu, c, data, epilogue, blocks.units, blocks=blocks, scale=scale)
        return Fused(kernel, draft.operands, weights)


def _has_blocks_of(data: Scaled, block: int) -> bool:
    shape = data.levels.shape
    is_signed = data.zero is None and data.levels.tensor.dtype == "int8"
    return is_signed and shape[-1] == block and data.scale.shape == (*shape[:-1], 1)
