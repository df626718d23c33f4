"""`export_library` with the machine code made side by side, and the weights kept away from LLVM.

TVM's own writes one module after another. It then passes the weights to LLVM as one constant,
which takes three more copies of them.
"""

import ctypes
import math
import os
import struct
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
from tvm.runtime import Module

from tvm_ext.codegen.data_object import Piece, can_imitate, write_data_object
from tvm_ext.codegen.llvm import empty_module, workers

_ARRAY_MAGIC = 0xDD5E40F096B4A13F
_COUNT = struct.Struct("<Q")


def export_factory(
    factory: Module,
    file_name: str | os.PathLike[str],
    *,
    addons: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """Takes the arguments of `Module.export_library`, and gives the same library."""
    file_name, addons = os.fspath(file_name), list(addons or ())
    modules = factory._collect_dso_modules()
    if not _has_plain_objects(factory, modules, options):
        return factory.export_library(file_name, addons=addons, **options)
    empty = empty_module(modules[-1]["_get_target_string"]())
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(options.pop("workspace_dir", None) or temporary)
        empty.save(str(folder / "lib0.o"))
        if not can_imitate(model := (folder / "lib0.o").read_bytes()):
            return factory.export_library(file_name, addons=addons, workspace_dir=folder, **options)
        objects = [str(folder / f"lib{number}.o") for number in range(1, len(modules) + 1)]
        with ThreadPoolExecutor(workers(len(modules))) as pool:
            saved = pool.map(Module.save, modules, objects)
            symbol = tvm.get_global_func("runtime.ModuleImportsBlobName")()
            write_data_object(folder / "devc.o", model, symbol, _serialized(factory))
            list(saved)
        # TVM still picks the linker for the file's name, and hands it the options.
        addons += [*objects, str(folder / "devc.o")]
        if options.get("fcompile") is None and file_name.endswith(".so"):
            # Hashing the weights takes most of the linker's time. The user's options come later.
            options["options"] = ["-Wl,--build-id=none", *(options.get("options") or ())]
        return empty.export_library(file_name, addons=addons, workspace_dir=folder, **options)


def _has_plain_objects(factory: Module, modules: list[Module], options: dict[str, Any]) -> bool:
    """No C source, no bitcode for the linker, and weights that need not register themselves."""
    return (
        factory.type_key == "GraphExecutorFactory"
        and {module.type_key for module in modules} == {"llvm"}
        and not any(module["__tvm_is_system_module"]() for module in modules)
        and options.get("fpack_imports") is None
        and getattr(options.get("fcompile"), "object_format", "o") == "o"
    )


def _serialized(factory: Module) -> list[Piece]:
    """What TVM writes for the factory without weights, with views of the weights put in."""
    bare = factory["remove_params"]()
    for module in factory.imported_modules[1:]:
        bare.import_module(module)
    whole = tvm.get_global_func("runtime.ModulePackImportsToNDArray")(bare).numpy().tobytes()
    at = 2 * _COUNT.size  # the size in bytes, and the number of modules
    for _ in ("type key", "graph"):
        at += _COUNT.size + _COUNT.unpack_from(whole, at)[0]
    weights = {name.encode(): array for name, array in factory["get_graph_params"]().items()}
    pieces: list[Piece] = [whole[_COUNT.size : at], 2 * _COUNT.pack(len(weights))]
    pieces += [_COUNT.pack(len(name)) + name for name in sorted(weights)]
    pieces += [piece for name in sorted(weights) for piece in _array(weights[name])]
    pieces.append(whole[at + 2 * _COUNT.size :])
    return [_COUNT.pack(sum(map(len, pieces))), *pieces]


def _array(array: tvm.nd.NDArray) -> tuple[Piece, Piece]:
    """As TVM's `SaveDLTensor`. The view is valid while the factory holds the array."""
    tensor, shape = array.handle.contents, array.shape
    size = math.prod(shape) * -(-tensor.dtype.bits // 8)
    fields = (_ARRAY_MAGIC, 0, tvm.cpu().device_type, 0, len(shape), bytes(tensor.dtype))
    head = struct.pack(f"<QQiii4s{len(shape)}qq", *fields, *shape, size)
    if not size:
        return head, b""
    return head, memoryview((ctypes.c_uint8 * size).from_address(tensor.data + tensor.byte_offset))
