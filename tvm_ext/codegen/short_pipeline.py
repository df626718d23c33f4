"""The few of LLVM's passes that our kernels need, run through its C interface.

They come vectorised and with their tiles unrolled, so most of a standard pipeline finds nothing.
TVM offers only those pipelines. So it builds at level 0, and the module comes here and goes back
as bitcode.
"""

import ctypes
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import tvm
from tvm._ffi.base import _LIB
from tvm.target import Target

from tvm_ext.support.errors import Error
from tvm_ext.support.target import features_of

_LLVM_VERSION = 22  # the names of passes change between versions
_COMBINE = "instcombine<no-verify-fixpoint>"
_FIRST = (
    "sroa,early-cse,simplifycfg",  # variables into registers
    "jump-threading",  # two branches on one condition, across which values would spill
    "loop-mssa(loop-rotate,licm),simplifycfg",
    "early-cse<memssa>",  # one load of a bias for a whole tile
    f"{_COMBINE},early-cse",
    "loop(indvars,loop-unroll-full),simplifycfg",  # the dearest, so they get the least code
)
_FOR_SMALL_TILES = ("loop-unroll<O2>", _COMBINE)  # beside which a loop's own instructions show
_LAST = ("early-cse<memssa>", "loop-mssa(licm),simplifycfg")
_LEVEL_2, _POSITION_INDEPENDENT = 2, 2


@functools.cache
def is_available() -> bool:
    """Whether TVM's LLVM is the one that the passes were chosen for, and exports its interface."""
    return tvm.target.codegen.llvm_version_major() == _LLVM_VERSION and hasattr(
        _LIB, "LLVMRunPasses"
    )


def optimized(build: Callable[[Target], tvm.runtime.Module], target: Target) -> tvm.runtime.Module:
    """What `build` makes at level 0, after the passes. Its machine code gets level 2."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "kernels.bc")
        plain = build(Target({**target.export(), "opt-level": 0}))
        wanted = plain["_get_target_string"]().replace("-opt-level=0", "-opt-level=2")
        plain.save(path)
        del plain  # one copy of the code at a time
        _rewrite(path, _passes(target), wanted)
        return tvm.runtime.load_module(path, "ll")


def _passes(target: Target) -> str:
    middle = () if "avx512f" in features_of(target) else _FOR_SMALL_TILES
    # `globalopt` drops an empty constructor, by which TVM would take this for a system library.
    return f"globalopt,function({','.join([*_FIRST, *middle, *_LAST])}),globaldce"


def _rewrite(path: str, passes: str, target: str) -> None:
    context = _call("ContextCreate")
    try:
        _call("ContextSetDiscardValueNames", context, 1)
        module = _read(context, path)
        _call("StripModuleDebugInfo", module)  # it has no lines or files, only costs
        _retype_arrays(context, module)
        _run_passes(module, passes)
        _set_target(context, module, target)
        if _status("WriteBitcodeToFile", module, os.fsencode(path)):
            raise Error(f"cannot write {path}. Make room there, or set TMPDIR.")
    finally:
        _call("ContextDispose", context)  # and with it the module


def _read(context: c_void_p, path: str) -> c_void_p:
    with open(path, "rb") as file:
        bitcode = file.read()
    buffer = _call("CreateMemoryBufferWithMemoryRange", bitcode, c_size_t(len(bitcode)), b"", 0)
    failed = _status("ParseBitcodeInContext2", context, buffer, byref(module := c_void_p()))
    _call("DisposeMemoryBuffer", buffer)
    assert not failed
    return module


def _retype_arrays(context: c_void_p, module: c_void_p) -> None:
    """`alloca T, n` becomes `alloca [n x T]`, which SROA can lift into registers at once."""
    builder = _call("CreateBuilderInContext", context)
    for function in _chain(_call("GetFirstFunction", module), "GetNextFunction"):
        entry = _call("GetFirstBasicBlock", function)
        for old in _chain(entry and _call("GetFirstInstruction", entry), "GetNextInstruction"):
            if not _call("IsAAllocaInst", old):
                break  # TVM puts them all first
            count = _call("ConstIntGetZExtValue", _call("GetOperand", old, 0)).value or 0
            if count > 1:
                array = _call("ArrayType2", _call("GetAllocatedType", old), c_uint64(count))
                _call("PositionBuilderBefore", builder, old)
                new = _call("BuildAlloca", builder, array, b"")
                _call("SetAlignment", new, _status("GetAlignment", old))
                _call("ReplaceAllUsesWith", old, new)
    _call("DisposeBuilder", builder)


def _run_passes(module: c_void_p, passes: str) -> None:
    triple = _call("GetTarget", module)
    failed = _status("GetTargetFromTriple", triple, byref(target := c_void_p()), None)
    assert not failed
    # Each function names its own CPU and features.
    machine = _call(
        "CreateTargetMachine", target, triple, b"", b"", _LEVEL_2, _POSITION_INDEPENDENT, 0
    )
    options = _call("CreatePassBuilderOptions")
    error = _call("RunPasses", module, passes.encode(), machine, options)
    _call("DisposePassBuilderOptions", options)
    _call("DisposeTargetMachine", machine)
    assert not error, c_char_p(_call("GetErrorMessage", error).value).value


def _set_target(context: c_void_p, module: c_void_p, target: str) -> None:
    """TVM makes machine code for the target that a flag of the module names."""
    name, text = b"llvm.module.flags", target.encode()
    flags = (c_void_p * _status("GetNamedMetadataNumOperands", module, name))()
    _call("GetNamedMetadataOperands", module, name, flags)
    for flag in map(c_void_p, flags):
        key = _call("GetMDString", _call("GetOperand", flag, 1), byref(length := c_uint()))
        if ctypes.string_at(key, length.value) == b"tvm_target":
            value = _call("MDStringInContext2", context, text, c_size_t(len(text)))
            _call("ReplaceMDNodeOperandWith", flag, 2, value)


def _chain(first: c_void_p, following: str) -> Iterator[c_void_p]:
    while first:
        yield first
        first = _call(following, first)


class _Pointer(c_void_p):
    """As a result, ctypes leaves a subclass as it is, so it can be passed on."""


@functools.cache
def _function(name: str, result: type) -> Any:
    return ctypes.CFUNCTYPE(result)((f"LLVM{name}", _LIB))


def _call(name: str, *arguments: object) -> c_void_p:
    return _function(name, _Pointer)(*arguments)


def _status(name: str, *arguments: object) -> int:
    return _function(name, ctypes.c_int)(*arguments)
