"""What a placement cost sees of a region, and the cost that we supply. Plain data only."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Operator:
    """One operator of a `Region`.

    Args:
        op: Its name, as in "nn.conv2d".
        layer: The model's name for it, or "".
        work: Multiply-adds of a convolution or matrix product, else elements of the result.
    """

    op: str
    layer: str
    work: int


@dataclass(frozen=True)
class Region:
    """A candidate for offloading. Sizes leave out constants; a dynamic extent counts as 1.

    Args:
        target: The back end that would run it.
        operators: What it computes.
        input_bytes: What moves to the back end in each run.
        output_bytes: What comes back.
    """

    target: str
    operators: tuple[Operator, ...]
    input_bytes: int
    output_bytes: int


# What offloading a region adds to a run, in any unit. It is offloaded if that is negative.
Cost = Callable[[Region], float]


@dataclass(frozen=True, kw_only=True)
class TransferCost:
    """A launch, plus moving inputs and outputs, minus the time saved on arithmetic, in seconds.

    The defaults are round figures for an accelerator beside a small CPU, not measurements.

    Args:
        launch_seconds: What starting a region takes.
        bytes_per_second: The speed of transfers, either way.
        host_work_per_second: The CPU's speed, in units of `Operator.work`.
        target_work_per_second: The back end's.
    """

    launch_seconds: float = 10e-6
    bytes_per_second: float = 4e9
    host_work_per_second: float = 2e9
    target_work_per_second: float = 20e9

    def __call__(self, region: Region) -> float:
        work = sum(operator.work for operator in region.operators)
        saved = work / self.host_work_per_second - work / self.target_work_per_second
        moved = (region.input_bytes + region.output_bytes) / self.bytes_per_second
        return self.launch_seconds + moved - saved
