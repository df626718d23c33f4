"""Requantization as one step, for an instruction set that has instructions for it."""

from dataclasses import dataclass

from tvm_ext.kernels.emit.steps import Bounds

RESCALE = "rescale"  # detail: Rescaling
SATURATE = "saturate"  # of one int32 to 8 bits; detail: the Bounds that it is clamped to


@dataclass(frozen=True)
class Rescaling:
    """`round(round(x * mantissa / 2**first) / 2**second) + zero_point`, with halves rounded up.

    With a `nudge`, its bits from `first` up are added in place of the second half and zero point.
    """

    names: tuple[str, ...]  # of the step's arguments: x, mantissa, first; second, mask, nudge
    zero_point: int
    away: bool  # the second rounding takes halves away from zero; with a mask, in its lanes
    headroom: bool  # `x << 31 - first` is known to fit int32; if not, the result saturates anyway
    clamp: Bounds | None = None  # of a result that has 8 bits
