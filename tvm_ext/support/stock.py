"""Calling stock TVM safely: without its miscompiles, its downloads and its log noise."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from tvm.autotvm import tophub

# Stock passes that give wrong values on some graphs, or would undo our layouts.
UNSAFE_PASSES = (
    "AlterOpLayout",
    "BackwardFoldScaleAxis",
    "CombineParallelBatchMatmul",
    "CombineParallelConv2d",
    "CombineParallelDense",
    "EliminateCommonSubexpr",
    "FoldScaleAxis",
    "ForwardFoldScaleAxis",
    "SimplifyExpr",
    "SimplifyExprPostAlterOp",
)
# LLVM 22 rejects the debug records of some modules after TIR's subexpression elimination.
SAFE_CONFIG = {"tir.disable_cse_tir": True}


# TVM's loggers and the environment belong to the whole process, so changing them for a while would
# reach into other threads' builds. The two hooks below ask this instead, which each thread has.
_quiet = ContextVar("quiet", default=False)


@contextlib.contextmanager
def quiet_and_offline() -> Iterator[None]:
    """Keep TVM from downloading tuning logs, and from warning that operators are untuned."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def _tophub_location(stock_location: Callable[[], str] = tophub._get_tophub_location) -> str:
    offline = _quiet.get() and tophub.AUTOTVM_TOPHUB_LOC_VAR not in os.environ
    return tophub.AUTOTVM_TOPHUB_NONE_LOC if offline else stock_location()


def _is_heard(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR or not _quiet.get()


tophub._get_tophub_location = _tophub_location
for _name in ("autotvm", "strategy", "te_compiler", "topi"):
    logging.getLogger(_name).addFilter(_is_heard)
