"""Loading a standalone library, and reading what it says of its model."""

import _ctypes
import ctypes
import itertools
import os
import weakref
from typing import Any, NamedTuple

from tvm_ext.runtime import interface
from tvm_ext.support import elf
from tvm_ext.support.errors import Error

_ENTRY = "tvm_ext_loaded_model"
_SYMBOLS_WITHIN_BYTES = 64 * 1024  # linkers put the names of the exports near the start
_RECOMPILE = "Compile the model with tvm-ext compile --standalone -o model.so."
_INODES: dict[str, list[int]] = {}  # the files that each path has named


class Port(NamedTuple):
    """An input or an output."""

    dtype: str
    shape: tuple[int | str | None, ...]  # an extent that varies is its dimension's name, or None
    bounds: tuple[int, ...]

    def __str__(self) -> str:
        axes = (
            str(bound) if extent == bound else f"{extent or ''} up to {bound}".strip()
            for extent, bound in zip(self.shape, self.bounds, strict=True)
        )
        return f"{self.dtype}[{', '.join(axes)}]"


class Library:
    """It is unloaded with the last reference to it."""

    def __init__(self, path: str) -> None:
        if not is_standalone(path):
            raise Error(f"this is no standalone library. {_RECOMPILE}")
        with open(path, "rb") as file:
            head, status = file.read(elf.HEAD_BYTES), os.fstat(file.fileno())
        elf.require_own_machine(head)
        elf.require_whole(head, status.st_size)
        try:
            loaded = ctypes.CDLL(_spelling(path, status.st_ino))
        except OSError as error:
            raise Error(f"cannot load it ({error}). Compile it for this system.") from None
        weakref.finalize(self, _ctypes.dlclose, loaded._handle).atexit = False
        model = _function(loaded, _ENTRY, ctypes.POINTER(interface.Model))().contents
        if model.version != interface.VERSION:
            raise Error("a newer tvm_ext built this library. Upgrade, or compile the model again.")
        self.inputs = _ports(model.inputs[: model.input_count])
        self.outputs = _ports(model.outputs[: model.output_count])
        sets = map(model.instruction_sets.__getitem__, itertools.count())
        self.instruction_sets = tuple(name.decode() for name in itertools.takewhile(bool, sets))
        self.functions = {
            name: _function(loaded, f"{model.name.decode()}_{name}", *types)
            for name, types in interface.FUNCTIONS.items()
        }


def is_standalone(path: str | os.PathLike[str]) -> bool:
    """Told without loading, which would run a stranger's initialisers."""
    try:
        with open(path, "rb") as file:
            start = file.read(_SYMBOLS_WITHIN_BYTES)
    except OSError as error:
        raise Error(f"cannot read it ({error.strerror}). Check the path.") from None
    return start.startswith(elf.MAGIC) and f"{_ENTRY}\0".encode() in start


def _spelling(path: str, inode: int) -> str:
    """The loader knows a library by its path's text, and would give a replaced file's code."""
    folder, name = os.path.split(real := os.path.realpath(path))
    if inode not in (inodes := _INODES.setdefault(real, [])):
        inodes.append(inode)
    return f"{folder}/{'/' * inodes.index(inode)}./{name}"


def _function(loaded: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, loaded))


def _ports(ports: list[interface.Port]) -> dict[str, Port]:
    return {_text(port.name): _port(port) for port in ports}


def _port(port: interface.Port) -> Port:
    axes = port.axes[: port.rank]
    shape = (axis.extent if axis.extent >= 0 else axis.name and _text(axis.name) for axis in axes)
    return Port(port.dtype.decode(), tuple(shape), tuple(a.bound for a in axes))


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")
