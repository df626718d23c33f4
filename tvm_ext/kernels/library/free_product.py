"""Products of two computed matrices whose depth or columns are free."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tvm import tir

from tvm_ext.ir.graph import Node
from tvm_ext.ir.sizes import is_free, most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, least
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import literal
from tvm_ext.kernels.kernel import Kernel, Schedule
from tvm_ext.kernels.select.anchors import Contracting, Group
from tvm_ext.kernels.select.matcher import Draft, Fused, Matcher, Proposal

_MOST_PIXELS, _TILES_IN_BAND = 5, 12
_MOST_DEPTH = 256  # of a panel; a deeper product makes several


@dataclass(frozen=True)
class FreeProduct(Kernel):
    batch: int
    rows: int
    depth: int
    units: int
    left: Formula  # as (batch, rows, depth)
    right: Formula  # as (batch, depth, units)
    epilogue: Formula

    @property
    def kind(self) -> str:
        return "matmul"

    @property
    def cycles(self) -> float:
        return most(self.batch * self.rows * self.depth * self.units) / self.cpu.lanes / 2

    @property
    def vectors(self) -> int:
        """Of a tile. Few, since the last panel is computed whole."""
        return 4 if self.cpu.lanes == 4 and self.cpu.registers > 16 else 2

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, lanes, width = arguments.code, self.cpu.lanes, self.vectors * self.cpu.lanes
        most_pixels = self.cpu.float_product().most_pixels(self.cpu.registers, self.vectors)
        tallest = min(_MOST_PIXELS, most_pixels)
        band = _TILES_IN_BAND * tallest
        panel, totals = (code.scratch("float32", n * width) for n in (_MOST_DEPTH, band))
        tasks = code.tasks(self.batch, ceil_div(self.rows, band), ceil_div(self.units, width))
        for image, number, column in tasks:
            top, first = number * band, column * width
            height = code.hold(least(band, self.rows - top))
            for slot in code.loop(height * self.vectors):
                code.store(totals, slot * lanes, literal(0, "float32", lanes))
            for part in code.loop(ceil_div(self.depth, _MOST_DEPTH)):
                start = part * _MOST_DEPTH
                steps = code.hold(least(_MOST_DEPTH, self.depth - start))
                self._pack(arguments, panel, (image, start, first), steps)
                for row, pixels in code.pieces(height, tallest):
                    sums = Sums(code, "float32", lanes, pixels, self.vectors).start()
                    self._multiply(arguments, sums, panel, (image, top + row, start), steps)
                    for pixel, vector, total in sums.drain(1):
                        slot = (row + pixel) * width + vector * lanes
                        code.store(totals, slot, totals.load(slot, lanes) + total)
            for row in code.loop(height):
                for unit, count in code.pieces(least(width, self.units - first), lanes):
                    at = (image, top + row, first + unit)
                    place = Place((self.batch, self.rows, self.units), at, count)
                    arguments.finish(self.epilogue, place, totals.load(row * width + unit, count))

    def _multiply(
        self, arguments: Arguments, sums: Sums, panel: Array, at: tuple[Index, ...], steps: Index
    ) -> None:
        product, lanes, (image, row, start) = self.cpu.float_product(), self.cpu.lanes, at
        shape = (self.batch, self.rows, self.depth)
        is_dense = all(view.stride(shape, 2) in (0, 1) for _, view in self.left.loads)
        for step, count in arguments.code.pieces(steps, product.run_steps if is_dense else 1):
            product.multiply_vectors(
                sums,
                lambda p: arguments.value(
                    self.left, Place(shape, (image, row + p, start + step), count)
                ),
                lambda s, v: panel.load(((step + s) * self.vectors + v) * lanes, lanes),
                count,
            )

    def _pack(
        self, arguments: Arguments, panel: Array, at: tuple[Index, ...], steps: Index
    ) -> None:
        """Past the last column, a panel repeats it."""
        code, lanes, (image, start, first) = arguments.code, self.cpu.lanes, at
        shape = (self.batch, self.depth, self.units)
        is_whole = as_expr(first + self.vectors * lanes) <= as_expr(self.units)
        for condition, last in ((is_whole, None), (tir.Not(is_whole), self.units - 1)):
            with code.when(condition):
                for step in code.loop(steps):
                    for vector in code.loop(self.vectors):
                        position = (image, start + step, first + vector * lanes)
                        value = arguments.value(
                            self.right, Place(shape, position, lanes, last=last)
                        )
                        code.store(panel, (step * self.vectors + vector) * lanes, value)


class FreeProductMatcher(Matcher):
    def proposals(self, node: Node) -> Iterator[Proposal]:
        group = self.groups.by_exit.get(node)
        matrices = group.matrices if isinstance(group, Contracting) else None
        if group and matrices and is_free(matrices.depth, matrices.units):
            yield partial(self._fuse, group)

    def _fuse(self, group: Group) -> Fused:
        assert isinstance(group, Contracting) and group.matrices
        draft, m = Draft(self.groups), group.matrices
        left, right = (draft.factor(group, side, [], depth_last=not side) for side in (0, 1))
        sizes = (m.batch, m.rows, m.depth, m.units)
        return draft.finish(FreeProduct(self.cpu, *sizes, left, right, draft.epilogue(group)))
