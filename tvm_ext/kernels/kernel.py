"""What every kernel offers, and the schedule that says how it is cut into loops."""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_ext.ir.sizes import is_free
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.isa.cpu import Cpu

# Waking the thread pool costs about a microsecond, and moves data between the cores' caches.
PARALLEL_CYCLES = 12_000
# Where a kernel may choose, it makes at least this many tasks.
ENOUGH_TASKS = 8


@dataclass(frozen=True, order=True)
class Schedule:
    """The choices that change a kernel's speed and not its meaning. Unused ones are 0."""

    pixels: int = 0  # positions in a register tile
    vectors: int = 0  # vectors of output channels in a register tile
    band: int = 0  # positions or rows whose input stays in cache while all weights pass
    winograd: int = 0  # the side of a Winograd output tile
    width: int = 0  # positions in a depthwise or pooling tile
    pixels_after: int = 0  # the tile of a pointwise convolution fused behind a depthwise one
    vectors_after: int = 0
    paired: int = 0  # 1 if the adders take a share of a matrix product
    late: int = 0  # Winograd's weights are transformed in each run: 1 on the stack, 2 in registers
    rows: int = 0  # that Winograd's algorithm makes at once, where it runs along the height alone

    def then(self, pixels: int, vectors: int) -> "Schedule":
        """With the tile of a second product."""
        return replace(self, pixels_after=pixels, vectors_after=vectors)

    @property
    def packing(self) -> tuple[int, ...]:
        """Schedules that agree on this pack their weights alike."""
        return (self.vectors, *self.transformed, self.vectors_after, self.paired)

    @property
    def transformed(self) -> tuple[int, int]:
        """The form of Winograd's algorithm that the weights are stored for."""
        return 0 if self.late else self.winograd, self.rows


@dataclass(frozen=True)
class Kernel(abc.ABC):
    """Equal kernels compute the same function of their operands and weights."""

    cpu: Cpu

    @property
    @abc.abstractmethod
    def kind(self) -> str:
        """A word for names, reports and tuning records."""

    @property
    @abc.abstractmethod
    def cycles(self) -> float:
        """A rough cost, to tell large kernels from small."""

    @abc.abstractmethod
    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        """Write the loops, inside one over `code.tasks`."""

    def schedules(self) -> list[Schedule]:
        """The schedules that fit the registers and the stack, the most promising first."""
        return [Schedule()]

    def workload(self) -> dict[str, Any]:
        """What tuning records know a kernel with several schedules by.

        It is a stored format (docs/tuning.md), so it must not follow the class's fields.
        """
        return {}

    def pack(self, weights: Sequence[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        """The weights in the order that the loops read them."""
        return []

    def overwritable(self, schedule: Schedule) -> Formula | None:
        """The formula that is evaluated exactly once per result element, just before its store."""
        return None

    @functools.cached_property
    def is_parallel(self) -> bool:
        return self.cycles >= PARALLEL_CYCLES


def result_workload(epilogue: Formula) -> dict[str, Any]:
    return {"epilogue": epilogue.operators, "dtype": epilogue.dtype}


@functools.lru_cache(maxsize=256)
def schedules_of(kernel: Kernel) -> tuple[Schedule, ...]:
    """`kernel.schedules()`, once for all the layers that share the kernel."""
    return tuple(dict.fromkeys(kernel.schedules()))


@functools.lru_cache(maxsize=1024)
def imbalance(tasks: int) -> float:
    """The factor lost when two or four threads share this many equal tasks, softened."""
    if is_free(tasks):
        return 1
    return 1 + 0.1 * (tasks % 2) / tasks + 0.02 * (-tasks % 4) / tasks
