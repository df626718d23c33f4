"""Timing one pass on one module."""

import gc
import time
import timeit

import tvm


def cpu_seconds(run: tvm.transform.Pass, mod: tvm.IRModule) -> float:
    """The least of three runs, with the garbage collector on as it is in a build."""
    return min(timeit.repeat(lambda: run(mod), "gc.enable()", time.process_time, 3, 1, {"gc": gc}))
