"""The step of a depthwise convolution: one row of taps, on a tile of neighbouring pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tir

from tvm_ext.ir.windows import Axis
from tvm_ext.kernels.emit.code import Array
from tvm_ext.kernels.emit.indices import Index
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import Value
from tvm_ext.kernels.isa.product import encoded


@dataclass(frozen=True)
class Row:
    """The inputs under one row of a tile's taps. Offsets are `columns.source(pixel, tap)`."""

    columns: Axis
    live: Sequence[range]  # for each tap, the pixels whose input exists
    read: Callable[[int, int], Value]  # this many encoded pixels, from an offset on

    def served(self) -> dict[int, list[tuple[int, int]]]:
        """The (pixel, tap) pairs that fall on each input that exists, in order."""
        found: dict[int, list[tuple[int, int]]] = {}
        for tap, pixels in enumerate(self.live):
            for pixel in pixels:
                found.setdefault(self.columns.source(pixel, tap), []).append((pixel, tap))
        return dict(sorted(found.items()))


@dataclass(frozen=True)
class Depthwise:
    """Multiplies and sums in float32. An instruction set's subclass may do so in integers."""

    data: str = "float32"
    shift: int = 0  # added to the inputs so that they fit `data`

    @property
    def total(self) -> str:
        return "float32" if self.data == "float32" else "int32"

    @property
    def arrays(self) -> int:
        """How many arrays `pack` returns."""
        return 1

    def encode(self, value: Value) -> Value:
        return encoded(value, self.data, self.shift)

    def most_pixels(self, registers: int, columns: Axis) -> int:
        return registers - min(columns.taps, 7) - 2

    def pack(self, weights: np.ndarray, columns: Axis) -> list[np.ndarray]:
        """`weights` is (row of taps, tap, lane), where the rows of all chunks are counted."""
        return [weights.astype("float32").reshape(-1)]

    def correction(self, packed: Sequence[Array], first: Index, stop: Index) -> Value | None:
        """What sums start from that meet these rows of taps; None for zero."""
        return None

    def add_row(self, sums: Sums, row: Row, packed: Sequence[Array], number: Index) -> None:
        """Add the row of taps with this number. Each input is loaded once."""
        code, taps, lanes = sums.code, row.columns.taps, sums.lanes
        weights = [
            code.hold(packed[0].load((number * taps + tap) * lanes, lanes)) for tap in range(taps)
        ]
        for offset, served in row.served().items():
            value = code.hold(row.read(offset, 1))
            for pixel, tap in served:
                total = tir.Add(tir.Mul(value, weights[tap]), sums.registers.load(pixel))
                code.store(sums.registers, pixel, total)
