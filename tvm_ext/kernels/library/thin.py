"""A convolution whose result has blocks of a few channels, such as a mask or an RGB image.

Its sums run along the input's channels. Their lanes are added up at the end, which leaves the
channels of several neighbouring pixels in one vector.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tvm_ext.ir.graph import Node
from tvm_ext.ir.sizes import most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.indices import Index, ceil_div
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import resized
from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.loops.contraction import ContractionKernel
from tvm_ext.kernels.loops.window import live_taps, row_tiles
from tvm_ext.kernels.select.anchors import Thin
from tvm_ext.kernels.select.matcher import Draft, Fused, Matcher, Proposal


@dataclass(frozen=True)
class ThinConvolution(ContractionKernel):
    """The contraction's `lanes` and `vectors` are the result's block and their count."""

    @property
    def kind(self) -> str:
        return "thin_conv2d"

    @property
    def cycles(self) -> float:
        c = self.contraction
        each = c.window.taps * c.chunks / 2 + 2
        return most(c.batch) * c.window.pixels * c.vectors * c.lanes * each

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        """As (block, tap, chunk, output, channel)."""
        c = self.contraction
        split = weights[0].reshape(c.vectors, c.lanes, c.chunks, c.inner, c.window.taps)
        return [split.transpose(0, 4, 2, 1, 3).reshape(-1)]

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, c, (rows, columns) = arguments.code, self.contraction, self.contraction.window
        width = ceil_div(columns.outputs, ceil_div(columns.outputs, c.inner // c.lanes))
        for image, y, block in code.tasks(c.batch, rows.outputs, c.vectors):
            for x, pixels, taps in row_tiles(code, columns, width):
                sums = Sums(code, "float32", c.inner, pixels, c.lanes).start()
                for i in live_taps(code, rows, y):
                    for j, live in enumerate(taps):
                        tap = (block * rows.taps + i) * columns.taps + j
                        start = image, rows.source(y, i), columns.source(x, j)
                        self._add_tap(arguments, sums, start, tap, live)
                place = Place(c.output_shape, (image, block, y, x, 0), c.lanes, pixels=pixels)
                arguments.finish(self.epilogue, place, sums.lane_totals())

    def _add_tap(
        self, arguments: Arguments, sums: Sums, start: Sequence[Index], tap: Index, live: range
    ) -> None:
        code, c, (image, row, column) = arguments.code, self.contraction, start
        whole, rest = divmod(c.channels, c.inner)
        for stop, first, used in ((whole, 0, c.inner), (whole + bool(rest), whole, rest)):
            for chunk in code.loop(stop, first) if live else ():
                at = code.hold((tap * c.chunks + chunk) * (c.lanes * c.inner))
                for pixel in code.loop(live.stop, live.start, unroll=True):
                    position = image, chunk, row, column + pixel * c.window.columns.stride, 0
                    value = arguments.value(self.data, Place(c.input_shape, position, c.inner))
                    value = code.hold(resized(resized(value, used), c.inner))
                    for output in code.loop(c.lanes, unroll=True):
                        weights = arguments.packed[0].load(at + output * c.inner, c.inner)
                        slot = pixel * c.lanes + output
                        code.store(
                            sums.registers, slot, value * weights + sums.registers.load(slot)
                        )


class ThinMatcher(Matcher):
    def proposals(self, node: Node) -> Iterator[Proposal]:
        if isinstance(group := self.groups.by_exit.get(node), Thin):
            yield partial(self._fuse, group, plain=False)
            yield partial(self._fuse, group, plain=True)

    def _fuse(self, group: Thin, *, plain: bool) -> Fused:
        draft = Draft(self.groups)
        data, epilogue = draft.cheap_input(group, plain=plain), draft.epilogue(group)
        return draft.finish(ThinConvolution(self.cpu, group.contraction, data, epilogue), group)
