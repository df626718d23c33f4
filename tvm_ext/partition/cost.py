"""What a placement cost sees of a region, and the cost that we supply. Plain data only."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Operator:
    op: str  # as in "nn.conv2d"
    layer: str  # the model's name for it, or ""
    work: int  # multiply-adds of a convolution or matrix product, else elements of the result


@dataclass(frozen=True)
class Region:
    """A candidate for offloading. Sizes leave out constants; a dynamic extent counts as 1."""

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
