"""What TVM finds of ours by name. This file must import without TVM.

A script may use such a name and nothing else of ours, and may import TVM before or after us.
"""

import functools
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tvm_ext.support.installation import problem_with_tvm

USMP_ALGORITHM = "tvm_ext"  # the value of the PassContext option "tir.usmp.custom_algorithm"
# Another pass may name in its `required` list each of these that needs no argument.
_PASSES = (
    *("AnnotateAndMerge", "ApplyRules", "ClaimOperators", "ConvertLayout", "DeduplicateConstants"),
    *("EliminateNoOps", "FoldConstants", "FoldScales", "KeepCustomized", "LowerQuantized"),
    *("PackLayouts", "Partition", "PrepareInference", "ReleaseCustomized", "Simplify"),
    *("FuseQdq", "SinkLayoutTransforms"),
)
FUNCTIONS = {
    f"tir.usmp.algo.{USMP_ALGORITHM}": "tvm_ext.memory.usmp:allocate",
    **{f"tvm_ext.transform.{name}": f"tvm_ext.transform:{name}" for name in _PASSES},
}


def register_once_tvm_is_imported() -> None:
    if "tvm" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher())


def _register() -> None:
    if problem_with_tvm() is None:
        for name, path in FUNCTIONS.items():
            sys.modules["tvm"].register_func(name, functools.partial(_call, path), override=True)


def _call(path: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(path)(*arguments)


class _Watcher:
    """Finds `tvm` as Python would, and has its loader register our names after loading it."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != "tvm":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Watcher))
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_register(module: ModuleType) -> None:
                load(module)
                _register()

            spec.loader.exec_module = load_and_register  # type: ignore[method-assign]
        return spec
