"""Dense layers whose weights stay packed, in blocks of two, four or eight bits.

The depth is cut into segments that lie within a block. A tile sums each in the product's own type,
with the levels as they are stored, and then applies the scales and the zero points:

    total += weight scale * (data scale * sum - zero point * sum of the segment's data)

Data that are 8-bit blocks themselves meet the levels in an integer product. If that takes signed
bytes, the levels are centred, and symmetric weights need no zero point at all.
"""

import math
import operator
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
from tvm_ext.kernels.emit.sums import Sums, across_lanes
from tvm_ext.kernels.emit.vectors import Value, convert, literal, pick, splat
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.isa.product import Product, Run, StepLoader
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

    def product(self, pixels: int) -> Product:
        """The variant for a tile of this height. Weights are arranged as they are unpacked."""
        product = self.contraction.product.beside_totals()
        return product.fitted(pixels, self.segment // product.depth, self.segment)

    def tiles(self) -> list[Tile]:
        cpu = replace(self.cpu, registers=self.cpu.registers - _UNPACKING_REGISTERS)
        c = replace(self.contraction, product=self.product(self.modelled_rows))
        fits = partial(c.product.holds_totals, self.cpu.registers, self.segment // c.product.depth)
        found = Matmul.tiles(replace(self, cpu=cpu, contraction=c))
        return [tile for tile in found if fits(tile.pixels, tile.vectors)]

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
        self.blocks, self.band = kernel.blocks, schedule.band
        self.product = kernel.product(schedule.pixels)
        self.has_offsets = self.blocks.zero != self.blocks.centre
        # The levels that the innermost loop takes at once: whole words, and whole runs.
        run = self.product.run_steps * self.product.depth
        self.span = min(max(self.blocks.per_word, run), kernel.segment)
        depth, self.lanes = self.blocks.depth, kernel.cpu.lanes
        self.segments, self.tiles = depth // kernel.segment, ceil_div(self.band, schedule.pixels)
        self.data = self.code.scratch(self.product.data, self.band * depth)
        self.terms = [self.code.scratch("float32", self.band * self.segments) for _ in range(2)]
        self.pixels, elements = schedule.pixels, depth * schedule.vectors * self.lanes
        fits = elements * np.dtype(self.product.weight).itemsize <= kernel.room_bytes(self.band)
        is_narrow = self.product.depth < self.blocks.per_word
        unpacks = fits and is_narrow and self.tiles >= _TILES_WORTH_UNPACKING_FOR
        self.room = self.code.scratch(self.product.weight, elements) if unpacks else None

    def stage(self, image: Index, top: Index, rows: Index) -> None:
        code, kernel, blocks, size = self.code, self.kernel, self.blocks, self.kernel.segment
        together = kernel.cpu.byte_pixels if kernel.scale else 1
        lanes, (scales, offsets) = min(size, self.lanes * together), self.terms
        for row in code.loop(rows):
            for segment in code.loop(self.segments):
                slot = code.hold(segment * self.band + row)
                total = literal(0, self.product.total, lanes)
                for offset in range(0, size, lanes):
                    shape = (kernel.rows, self.segments, size)
                    place = Place(shape, (top + row, segment, offset), lanes)
                    value = code.hold(
                        self.arguments.value(kernel.data, place, dtype=self.product.total)
                    )
                    code.store(
                        self.data, slot * size + offset, self.product.encode(blocks.in_order(value))
                    )
                    total += value
                factor = literal(
                    -1 if blocks.zero is None else blocks.centre - blocks.zero, "float32", 1
                )
                if kernel.scale:
                    at = (top + row, quotient(segment, blocks.block // size))
                    place = Place((kernel.rows, blocks.count), at, 1)
                    scale = code.hold(self.arguments.value(kernel.scale, place))
                    code.store(scales, slot, scale * blocks.unit)
                    factor *= scale
                if self.has_offsets:
                    total = across_lanes(code, total, operator.add)
                    code.store(offsets, slot, convert(total, "float32") * factor)

    def panel(
        self, image: Index, first: Index, units: int, ending: Ending, tiles: Index
    ) -> Multiply:
        code, vectors = self.code, ceil_div(units, self.lanes)
        cursors = [code.variable((first + vectors) * size) for size in self._vector_sizes]
        ahead = [self._lookaheads(cursors, vectors, count) for count in (1, self.tiles)]

        def multiply(top: Index, row: Index, pixels: int) -> Sums:
            # Of free rows, there may be only those of a lower tile, which is then the only one.
            is_whole = pixels == self.pixels
            room, product = self.room if is_whole else None, self.kernel.product(pixels)
            if room:
                with code.when(as_expr(row).equal(0)):
                    self._unpack(room, first, vectors)
            totals = Sums(code, "float32", self.lanes, pixels, vectors).start()
            for segment in code.loop(self.segments):
                for lookahead in ahead[is_whole]:
                    lookahead.advance(code)
                slot = code.hold(segment * self.band + row)
                sums = product.sums(code, self.lanes, pixels, vectors).start()
                self._add_segment(product, sums, room, first, segment, slot)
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

    def _weights(self, product: Product, first: Index, vectors: int, word: Index) -> StepLoader:
        """Those of one span, from this word on, arranged for the product."""
        blocks, width = self.blocks, self.lanes * product.depth
        numbers = np.arange(self.span * vectors * self.lanes)
        order = product.arrange(numbers.reshape(1, -1, vectors * self.lanes, product.depth))

        def stored(step: Index, vector: Index) -> Value:
            later, step = divmod(step, blocks.per_word // product.depth)
            at = blocks.locate(first, vectors, blocks.words, word + later, vector)
            words = self.arguments.packed[0].load(at, self.lanes)
            return blocks.levels(words, step, product.weight)

        def arranged(step: Index, vector: Index) -> Value:
            whence, lanes = np.divmod(order.reshape(-1, vectors, width)[step, vector], width)
            sources, places = np.unique(whence, return_inverse=True)
            return pick([stored(*divmod(int(n), vectors)) for n in sources], places * width + lanes)

        return stored if np.array_equal(order.ravel(), numbers) else arranged

    def _in_room(self, vectors: int, word: Index, step: int, vector: Index) -> Index:
        steps = self.blocks.per_word // self.product.depth
        return ((word * steps + step) * vectors + vector) * (self.lanes * self.product.depth)

    def _unpack(self, room: Array, first: Index, vectors: int) -> None:
        for number in self.code.loop(self.blocks.depth // self.span):
            word = number * (self.span // self.blocks.per_word)
            weights = self._weights(self.product, first, vectors, word)
            for step, vector in np.ndindex(self.span // self.product.depth, vectors):
                at = self._in_room(vectors, word, step, vector)
                self.code.store(room, at, weights(step, vector))

    def _add_segment(
        self, product: Product, sums: Sums, room: Array | None, first: Index, segment: Index,
        slot: Index,
    ) -> None:  # fmt: skip
        code, size, depth, vectors = self.code, self.kernel.segment, product.depth, sums.vectors
        offsets = range(0, self.span, depth)
        is_short = product.run_steps > 1 and size <= 2 * self.span
        for number in code.loop(size // self.span, unroll=is_short):
            word = code.hold(
                (segment * (size // self.span) + number) * (self.span // self.blocks.per_word)
            )
            start = code.hold(slot * size + number * self.span)
            packed = self._weights(product, first, vectors, word)
            for earlier in range(0, len(offsets), product.run_steps):

                def weights(step: int, vector: Index) -> Value:
                    if room is None:
                        return packed(earlier + step, vector)
                    at = self._in_room(vectors, word, earlier + step, vector)
                    return room.load(at, self.lanes * depth)

                run = Run(self.data, start, size, offsets[earlier:][: product.run_steps])
                product.multiply_run(sums, run, weights)

    def _scale_into(
        self, totals: Sums, sums: Sums, first: Index, segment: Index, slot: Index
    ) -> None:
        code, lanes, blocks, packed = self.code, self.lanes, self.blocks, self.arguments.packed
        block, settled = quotient(segment, blocks.block // self.kernel.segment), sums.settled()
        block = code.hold(block)
        for pixel in code.loop(sums.pixels, unroll=True):
            scale, offset = (splat(terms.load(slot + pixel), lanes) for terms in self.terms)
            for vector in code.loop(sums.vectors, unroll=True):
                at = blocks.locate(first, sums.vectors, blocks.count, block, vector)
                gain, *zero = (convert(a.load(at, lanes), "float32") for a in packed[1:])
                number = pixel * sums.vectors + vector
                real = convert(settled.load(number), "float32")
                real = real * scale if self.kernel.scale else real
                if zero:
                    real = (zero[0] - float(blocks.centre)) * offset + real
                elif self.has_offsets:
                    real += offset
                code.store(totals.registers, number, real * gain + totals.registers.load(number))


def read_blocks(matrix: Node, cpu: Cpu) -> tuple[Blocks, tuple[tuple[Node, Weights], ...]]:
    """The layout of what `read_block_weight` found, and the arrays that it packs."""
    weight = read_quantized(matrix)
    packed = weight and weight.in_row_blocks()
    assert packed
    arrays = (packed.levels, packed.scale, packed.zero)
    weights = tuple((matrix, partial(np.asarray, array)) for array in arrays)
    return Blocks.of(packed, halves=cpu.widens_float16 or cpu.portable), weights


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
        signed = product.weight == "int8"
        blocks = replace(
            blocks, lanes=self.cpu.lanes, step=product.depth, signed=signed, strip=self.cpu.strip
        )
        kernel = Blocked(self.cpu, c, data, epilogue, blocks.units, blocks=blocks, scale=scale)
        return Fused(kernel, draft.operands, weights)


def _has_blocks_of(data: Scaled, block: int) -> bool:
    shape = data.levels.shape
    is_signed = data.zero is None and data.levels.tensor.dtype == "int8"
    return is_signed and shape[-1] == block and data.scale.shape == (*shape[:-1], 1)
