"""Depthwise convolution in integers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from tvm import tir

from tvm_ext.ir.windows import Axis
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.indices import Index
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value, parts
from tvm_ext.kernels.isa.depthwise import Depthwise, Row
from tvm_ext.kernels.isa.dot_depthwise import DotDepthwise
from tvm_ext.kernels.isa.neon.instructions import LANES, Instructions
from tvm_ext.kernels.isa.neon.products import cover

_MOST_LOADED = 4  # pixels


@dataclass(frozen=True)
class SmlalDepthwise(Depthwise):
    """A vector holds two pixels, and a tap's weights twice, for smlal and smlal2."""

    call: Instructions = field(kw_only=True)

    def most_pixels(self, registers: int, columns: Axis) -> int:
        return registers - min(columns.taps, 7) - 4

    def pack(self, weights: np.ndarray, columns: Axis) -> list[np.ndarray]:
        return [np.tile(weights.astype("int16"), 2).reshape(-1)]

    def add_row(self, sums: Sums, row: Row, packed: Sequence[Array], number: Index) -> None:
        code, taps, served = sums.code, row.columns.taps, row.served()
        if not served:
            return
        stored = [
            packed[0].load((number * taps + tap) * 2 * LANES, 2 * LANES) for tap in range(taps)
        ]
        weights = [parts(code.hold(twice), LANES) for twice in stored]
        loaded: dict[range, list[Value]] = {}
        for offset, span in sorted(cover(list(served), 1, _MOST_LOADED).items()):
            if span not in loaded:
                loaded[span] = parts(code.hold(row.read(span.start, len(span))), LANES)
            place = offset - span.start
            for pixel, tap in served[offset]:
                product = self.call(
                    "smull", "int32x4", loaded[span][place], weights[tap][place % 2]
                )
                code.store(sums.registers, pixel, tir.Add(sums.registers.load(pixel), product))


@dataclass(frozen=True)
class SdotDepthwise(DotDepthwise):
    call: Instructions = field(kw_only=True)

    def dot(self, total: Value, inputs: Value, weights: Value) -> Value:
        return self.call("sdot", "int32x4", total, inputs, weights)
