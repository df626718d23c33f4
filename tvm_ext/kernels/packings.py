"""Packing a weight alike wherever a library uses it, so that it is stored once."""

from collections.abc import Hashable, Sequence

import numpy as np

from tvm_ext.kernels.kernel import Schedule
from tvm_ext.kernels.select.matcher import Fused


class Packings:
    """The first kernel to use some weights decides. Later ones follow where a schedule can.

    One program's weights are known by their nodes, and those of several by their values.
    """

    def __init__(self, *, across_programs: bool = False) -> None:
        self._across_programs = across_programs
        self._chosen: dict[Hashable, tuple[int, ...]] = {}

    def choose(self, fused: Fused, options: Sequence[Schedule]) -> Schedule:
        """`options` come best first."""

        def packing(schedule: Schedule) -> tuple[int, ...]:
            return schedule.transformed if fused.kernel.cpu.strip else schedule.packing

        if not fused.weights:
            return options[0]
        chosen = self._chosen.setdefault(self._identity(fused), packing(options[0]))
        return next((option for option in options if packing(option) == chosen), options[0])

    def _identity(self, fused: Fused) -> Hashable:
        """By its first weights alone, since another shape may fuse other layers behind them."""
        node, read = fused.weights[0]
        return _fingerprint(read()) if self._across_programs else node


def _fingerprint(weight: np.ndarray) -> int:
    """Blind to order and to padding, which differ between CPUs. A collision costs only speed."""
    return int(weight.view(f"uint{8 * weight.itemsize}").sum(dtype="uint64"))
