"""Giving back the memory of weights that a stage has replaced."""

import ctypes
import gc

_WORTH_RELEASING_BYTES = 16 << 20  # looking for cycles takes a tenth of a second
_M_MMAP_THRESHOLD, _LARGE_BYTES = -3, 1 << 20


def release_dead_weights(weight_bytes: int) -> None:
    """Call between stages that copy all weights, or each copy adds to the peak.

    The nodes of a `Graph` refer to each other, so their constants live until Python looks for
    cycles. And glibc cannot put an aligned array into the hole that one of the same size left.
    """
    if weight_bytes >= _WORTH_RELEASING_BYTES:
        gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def leave_no_holes() -> None:
    """From now on, glibc gives back each large block as it is freed. Only for a process of ours."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _LARGE_BYTES)
