"""The memory plan of each model: its size against the lower bound, its heap use, and its cost.

python -m benchmarks.memory.plans [--models NAME...]
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tvm

import tvm_ext
from benchmarks.memory.heap import heap_bytes
from benchmarks.models.catalogue import MODELS, Model, obtain
from tvm_ext.codegen import library as memory_stage
from tvm_ext.support import findings

COLUMNS = ("Model", "Arena", "Over the bound", "Copies", "Planning", "Of the build", "Heap")


def build_timed(mod: tvm.IRModule, params: dict) -> tuple[Any, dict, float, float]:
    """The library, its memory finding, and the CPU seconds of planning and of the whole build."""
    found: dict[str, Any] = {}
    plan_memory = memory_stage.plan_memory

    def timed_planning(*arguments: Any) -> Any:
        start = time.process_time()
        plan = plan_memory(*arguments)
        found["seconds"] = time.process_time() - start
        return plan

    start = time.process_time()
    with (
        mock.patch.object(memory_stage, "plan_memory", timed_planning),
        findings.listening(found.__setitem__),
        tvm.transform.PassContext(opt_level=3),
    ):
        library = tvm_ext.build(mod, params=params)
    return library, found["memory"], found["seconds"], time.process_time() - start


def exported_heap_bytes(library: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        library.export_library(path := Path(folder, "model.so"))
        return heap_bytes(path)


def row(model: Model) -> Iterator[str]:
    mod, params = tvm_ext.load(model.path, shapes=model.shapes or None)
    library, memory, planning, building = build_timed(mod, params)
    arena, heap = memory["arena_bytes"], exported_heap_bytes(library)
    yield from (model.name, f"{arena:,}", f"{arena / memory['lower_bound_bytes'] - 1:.1%}")
    yield from (str(len(memory["copies"])), f"{planning * 1e3:.0f} ms")
    yield from (f"{planning / building:.1%}", f"{heap:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    options = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for model in obtain([MODELS[name] for name in options.models]):
        print("|", " | ".join(row(model)), "|", flush=True)


if __name__ == "__main__":
    main()
