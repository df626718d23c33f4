"""Loading a built library safely, and running it."""

import json
import shutil
import tarfile
import tempfile
import timeit
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.contrib.graph_executor import GraphModule

from tvm_ext.checking.running import run_executor
from tvm_ext.cli.machine import obstacle_to_running
from tvm_ext.codegen.stamp import Stamp
from tvm_ext.ir.graph import DYNAMIC, TensorType
from tvm_ext.runtime import Session
from tvm_ext.runtime.library import is_standalone
from tvm_ext.support import elf
from tvm_ext.support.errors import Error, explained

_MACH_O, _GZIP = b"\xcf\xfa\xed\xfe", b"\x1f\x8b\x08"
_RECOMPILE = "Compile the model with tvm-ext compile."


class Library:
    """A graph-executor library, from `build`, from stock `relay.build` or from a file."""

    def __init__(self, factory: tvm.runtime.Module) -> None:
        self._factory = factory
        self.graph: dict[str, Any] = json.loads(factory["get_graph_json"](), strict=False)
        stamp = Stamp.of_graph(self.graph)
        if stamp and (obstacle := obstacle_to_running(stamp)):
            raise Error(_cannot_run(obstacle))
        self.name = stamp.mod_name if stamp else "default"
        self.executor = GraphModule(factory[self.name](tvm.cpu()))
        self.inputs = self._read_inputs()
        self.outputs = [f"output_{number}" for number in range(len(self.graph["heads"]))]

    @staticmethod
    def load(path: Path) -> "Library":
        try:
            suffix = _loadable_suffix(path)
            # TVM tells the format by the name, and unpacks an archive beside it.
            with tempfile.TemporaryDirectory() as folder, explained("cannot load it", _RECOMPILE):
                copy = shutil.copyfile(path, Path(folder, f"library{suffix}"))
                return Library(tvm.runtime.load_module(str(copy)))
        except Error as error:
            raise Error(f"{path}: {error}") from error

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        with explained("the library failed", "Check its inputs."):
            return run_executor(self.executor, inputs)

    def time_runs(self) -> list[float]:
        """The seconds of a few more runs on the last inputs."""
        return list(self.executor.module.time_evaluator("run", tvm.cpu(), 1, repeat=3)().results)

    def profiler(self, inputs: Mapping[str, np.ndarray]) -> tvm.runtime.PackedFunc:
        executor = GraphModule(self._factory["debug_create"](self.name, tvm.cpu()))
        run_executor(executor, inputs)
        return executor.module["profile"]

    def _read_inputs(self) -> dict[str, TensorType]:
        weights = {str(name) for name in self._factory["get_graph_params"]()}
        shapes, dtypes = (self.graph["attrs"][key][1] for key in ("shape", "dltype"))
        inputs = {}
        for node in self.graph["arg_nodes"]:
            name, entry = self.graph["nodes"][node]["name"], self.graph["node_row_ptr"][node]
            if name not in weights:
                inputs[name] = TensorType(tuple(shapes[entry]), dtypes[entry])
        return inputs


class StandaloneLibrary:
    """A `Session`, with the face of a `Library`."""

    def __init__(
        self, path: Path, threads: int | None = None, instruction_set: str | None = None
    ) -> None:
        self.session = Session(path, threads, instruction_set=instruction_set)
        self.inputs = {
            name: TensorType(tuple(e if type(e) is int else DYNAMIC for e in p.shape), p.dtype)
            for name, p in self.session.inputs.items()
        }
        self.outputs = list(self.session.outputs)
        self._last: Mapping[str, np.ndarray] = {}

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        self._last = inputs
        return list(self.session.run(inputs).values())

    def time_runs(self) -> list[float]:
        return timeit.repeat(lambda: self.session.run(self._last), number=1, repeat=3)


def open_library(path: Path, threads: int | None) -> Library | StandaloneLibrary:
    if is_library(path) and is_standalone(path):
        return StandaloneLibrary(path, threads)
    return Library.load(path)


def is_library(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(4)
    except OSError:
        return False
    return head in (elf.MAGIC, _MACH_O) or (head.startswith(_GZIP) and path.suffix == ".tar")


def _cannot_run(obstacle: str) -> str:
    return f"cannot run here: {obstacle}. Run it there, or compile without --target."


def _loadable_suffix(path: Path) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(elf.HEAD_BYTES)
    except OSError as error:
        raise Error(f"cannot read it ({error.strerror}). Check the path.") from None
    if head.startswith(_MACH_O):
        return ".so"
    if head.startswith(_GZIP):
        with explained("the archive is damaged", _RECOMPILE), tarfile.open(path) as archive:
            if not all(member.isfile() and "/" not in member.name for member in archive):
                raise Error(f"this archive is no library. {_RECOMPILE}")
            for member in archive:
                if (content := archive.extractfile(member)) is not None:
                    elf.require_own_machine(content.read(elf.HEAD_BYTES))
        return ".tar"
    if not head.startswith(elf.MAGIC):
        raise Error(f"this is no library. {_RECOMPILE}")
    elf.require_own_machine(head)
    elf.require_whole(head, path.stat().st_size)
    return ".so"
