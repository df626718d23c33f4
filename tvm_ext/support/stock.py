"""Calling stock TVM safely: without its miscompiles, its downloads and its log noise."""

import contextlib
import logging
import os
from collections.abc import Iterator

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


@contextlib.contextmanager
def quiet_and_offline() -> Iterator[None]:
    """Keep TVM from downloading tuning logs, and from warning that operators are untuned."""
    loggers = [logging.getLogger(name) for name in ("autotvm", "strategy", "te_compiler", "topi")]
    levels = [logger.level for logger in loggers]
    asked_for_logs = "TOPHUB_LOCATION" in os.environ
    os.environ.setdefault("TOPHUB_LOCATION", "NONE")
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        if not asked_for_logs:
            os.environ.pop("TOPHUB_LOCATION", None)
