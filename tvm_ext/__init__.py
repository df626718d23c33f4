"""Layouts, kernels, partitioning and memory planning for TVM Relay.

The public names are imported when the first is used, so importing this package needs no TVM.
"""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tvm_ext.support.errors import Error
from tvm_ext.support.installation import problem_with_tvm
from tvm_ext.support.registration import register_once_tvm_is_imported

if TYPE_CHECKING:
    from tvm_ext import transform
    from tvm_ext.checking.equivalence import assert_equivalent
    from tvm_ext.frontend import load
    from tvm_ext.pipeline import build, build_standalone, optimize, tune
    from tvm_ext.report import Report

__all__ = [
    "Error",
    "Report",
    "assert_equivalent",
    "build",
    "build_standalone",
    "load",
    "optimize",
    "transform",
    "tune",
]

_NAMES_BY_MODULE = {
    "transform": (),
    "checking.equivalence": ("assert_equivalent",),
    "frontend": ("load",),
    "pipeline": ("build", "build_standalone", "optimize", "tune"),
    "report": ("Report",),
}


def __getattr__(name: str) -> Any:
    if name in __all__:
        if problem := problem_with_tvm():
            raise Error(problem)
        # Always in one order, so that threads that want different names cannot block each other.
        for path, names in _NAMES_BY_MODULE.items():
            module = importlib.import_module(f"{__name__}.{path}")
            for public in names:
                globals().setdefault(public, getattr(module, public))
        return globals()[name]
    if name[:1].isalpha() and name.isidentifier() and find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_once_tvm_is_imported()
