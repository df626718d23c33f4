"""Loading a built library safely, and running it."""

import json
import platform
import shutil
import struct
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.contrib.graph_executor import GraphModule

from tvm_ext.checking.running import run_executor
from tvm_ext.cli.machine import obstacle_to_running, platform_of
from tvm_ext.codegen.stamp import Stamp
from tvm_ext.ir.graph import TensorType
from tvm_ext.support.errors import Error, explained

_ELF, _MACH_O, _GZIP = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\x1f\x8b\x08"
_ELF_MACHINES = {3: "i386", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_RECOMPILE = "Compile the model with tvm-ext compile."


class Library:
    """A graph-executor library, from `build`, from stock `relay.build` or from a file."""

    def __init__(self, factory: tvm.runtime.Module) -> None:
        self._factory = factory
        self.graph: dict[str, Any] = json.loads(factory["get_graph_json"](), strict=False)
        stamp = Stamp.of_graph(self.graph)
        if stamp and (obstacle := obstacle_to_running(stamp)):
            raise Error(_cannot_run(obstacle))
        self._name = stamp.mod_name if stamp else "default"
        self.executor = GraphModule(factory[self._name](tvm.cpu()))
        self.inputs = self._read_inputs()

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

    def profiler(self, inputs: Mapping[str, np.ndarray]) -> tvm.runtime.PackedFunc:
        executor = GraphModule(self._factory["debug_create"](self._name, tvm.cpu()))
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


def is_library(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(4)
    except OSError:
        return False
    return head in (_ELF, _MACH_O) or (head.startswith(_GZIP) and path.suffix == ".tar")


def _cannot_run(obstacle: str) -> str:
    return f"cannot run here: {obstacle}. Run it there, or compile without --target."


def _loadable_suffix(path: Path) -> str:
    """The system's loader crashes on a cut file, and calls a foreign one missing."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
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
                    _check_machine(content.read(64))
        return ".tar"
    if not head.startswith(_ELF):
        raise Error(f"this is no library. {_RECOMPILE}")
    _check_machine(head)
    if len(head) < 64 or path.stat().st_size < _elf_size_bytes(head):
        raise Error("the library is cut short. Copy or compile it again.")
    return ".so"


def _check_machine(head: bytes) -> None:
    if head.startswith(_ELF) and len(head) >= 20:
        machine = _ELF_MACHINES.get(int.from_bytes(head[18:20], "little"))
        own = platform_of(platform.machine())[0]
        if machine and machine != own:
            raise Error(_cannot_run(f"it is for {machine}, and this machine is {own}"))


def _elf_size_bytes(head: bytes) -> int:
    """Linkers put the table of sections last."""
    table_offset, entry_bytes, entries = struct.unpack_from("<Q10xHH", head, 40)
    return table_offset + entry_bytes * entries
