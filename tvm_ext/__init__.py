"""Layouts, kernels, partitioning and memory planning for TVM Relay."""

from typing import NoReturn

from tvm_ext.support.errors import Error
from tvm_ext.support.installation import problem_with_tvm as _problem_with_tvm

__all__ = ["Error", "Report", "assert_equivalent", "build", "load", "optimize", "transform", "tune"]

if (_problem := _problem_with_tvm()) is None:
    from tvm_ext import transform
    from tvm_ext.checking.equivalence import assert_equivalent
    from tvm_ext.frontend import load
    from tvm_ext.pipeline import build, optimize, tune
    from tvm_ext.report import Report
else:
    # The import itself succeeds, so that callers can catch `Error` and the command can print it.
    def __getattr__(name: str) -> NoReturn:
        raise Error(_problem) if name in __all__ else AttributeError(name)
