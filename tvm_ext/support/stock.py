"""Calling stock TVM safely: without its miscompiles, its downloads and its log noise."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

import tvm
from tvm import relay
from tvm._ffi.base import _LIB
from tvm.autotvm import tophub
from tvm.relay.backend import te_compiler


def _own_build() -> Callable[..., Any]:
    """Made from TVM's code, since a script may have put ours under both of its names by now."""
    module = relay.build_module
    parts = module.__loader__.get_code(module.__name__).co_consts
    (code,) = (part for part in parts if isinstance(part, CodeType) and part.co_name == "build")
    executor, runtime = relay.backend.Executor("graph"), relay.backend.Runtime("cpp")
    defaults = None, None, executor, runtime, None, None, None, "default"
    return FunctionType(code, vars(module), argdefs=defaults)


build = _own_build()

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
LAYOUT_PASSES = ("AlterOpLayout", "SimplifyExprPostAlterOp")  # which hooks and records rely on
# LLVM 22 rejects the debug records of some modules after TIR's subexpression elimination.
SAFE_CONFIG = {"tir.disable_cse_tir": True}


def safe_context(
    config: Mapping[str, object] | None = None,
    *,
    allow: Iterable[str] = (),
    disable: Iterable[str] = (),
) -> tvm.transform.PassContext:
    """The caller's settings, less the unsafe passes that are not allowed.

    The caller's instruments stay outside: entering a second context would reset them.
    """
    outer = tvm.transform.PassContext.current()
    unsafe = [name for name in UNSAFE_PASSES if name not in allow]
    return tvm.transform.PassContext(
        opt_level=outer.opt_level,
        required_pass=list(outer.required_pass),
        disabled_pass=[*outer.disabled_pass, *unsafe, *disable],
        config={**SAFE_CONFIG, **dict(outer.config.items()), **(config or {})},
    )


def is_enabled(stock_pass: tvm.transform.Pass) -> bool:
    """Whether a `Sequential` would run the pass in the current context."""
    context, info = tvm.transform.PassContext.current(), stock_pass.info
    is_wanted = info.name in list(context.required_pass) or info.opt_level <= context.opt_level
    return is_wanted and info.name not in list(context.disabled_pass)


# TVM's loggers and the environment belong to the whole process, so changing them for a while would
# reach into other threads' builds. The hooks below ask these instead, which each thread has.
_quiet = ContextVar("quiet", default=False)
_ignores_errors = ContextVar("ignores_errors", default=False)


@contextlib.contextmanager
def quiet_and_offline() -> Iterator[None]:
    """Keep TVM from downloading tuning logs, and from warning that operators are untuned."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


@contextlib.contextmanager
def ignoring_errors() -> Iterator[None]:
    """Suppress errors, and keep TVM from tracing those of Python callbacks. Only in a new thread.

    The first backtrace of a process reads all symbols, which takes 0.2 s and 40 MiB. Without the
    callback's error, TVM raises the thread's last one, which in a new thread is blank.
    """
    token = _ignores_errors.set(True)
    try:
        with contextlib.suppress(Exception):
            yield
    finally:
        _ignores_errors.reset(token)


def _record_error(error: object, record: Any = _LIB.TVMAPISetLastPythonError) -> None:
    if not _ignores_errors.get():
        record(error)


def _tophub_location(stock_location: Callable[[], str] = tophub._get_tophub_location) -> str:
    offline = _quiet.get() and tophub.AUTOTVM_TOPHUB_LOC_VAR not in os.environ
    return tophub.AUTOTVM_TOPHUB_NONE_LOC if offline else stock_location()


def _is_heard(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR or not _quiet.get()


tophub._get_tophub_location = _tophub_location
_LIB.TVMAPISetLastPythonError = _record_error
# TVM reads all its build settings anew for each extent of each operator that it lowers.
te_compiler.libinfo = functools.cache(te_compiler.libinfo)
for _name in ("autotvm", "strategy", "te_compiler", "topi"):
    logging.getLogger(_name).addFilter(_is_heard)
