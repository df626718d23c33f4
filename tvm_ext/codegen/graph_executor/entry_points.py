"""The small packed functions through which the graph executor calls kernel bodies.

An entry point loads the data pointers of its node's tensors, adds the planned offsets and calls
the body. It checks no arguments: the graph that calls it was made together with it.
"""

from dataclasses import dataclass

import tvm
from tvm import tir

from tvm_ext.codegen.bodies import Body
from tvm_ext.codegen.llvm import compile_bodies

_VALUE_CONTENT, _TENSOR_DATA = 12, 1  # fields for tir.tvm_struct_get
_C_PACKED_FUNC = 1
# The C signature of a packed function. Like `_DATA`, all entry points share it, for speed.
_PARAMETERS = [
    tir.Var(name, "int32" if name == "count" else "handle")
    for name in ("arguments", "codes", "count", "result", "result_code", "resource")
]
_DATA: dict[int, tuple[tir.PrimExpr, tir.Buffer]] = {}


@dataclass(frozen=True)
class Pointer:
    argument: int  # of the graph node
    offset: int


@dataclass(frozen=True)
class Entry:
    """Calls `body` on the pointers. Without a body it copies: sources, then destinations."""

    body: Body | None
    pointers: tuple[Pointer, ...]
    copied_bytes: tuple[int, ...] = ()


def compile_entries(
    entries: dict[Entry, str],
    target: tvm.target.Target,
    runtime: tvm.relay.backend.Runtime,
    *,
    in_one: bool = False,
) -> list[tvm.runtime.Module]:
    """LLVM modules that hold the entry points under their symbols, and each body once."""
    by_body: dict[Body | None, list[Entry]] = {}
    for entry in entries:
        by_body.setdefault(entry.body, []).append(entry)

    def callers(body: Body | None) -> list[tir.PrimFunc]:
        return [_entry_point(entry, entries[entry]) for entry in by_body[body]]

    return compile_bodies(list(by_body), callers, target, runtime, in_one=in_one)


def _data(argument: int) -> tuple[tir.PrimExpr, tir.Buffer]:
    """The data pointer of a tensor argument, and a buffer of bytes that can be bound to it."""
    if argument not in _DATA:
        data = _field(_field(_PARAMETERS[0], argument, _VALUE_CONTENT), 0, _TENSOR_DATA)
        _DATA.setdefault(argument, (data, tir.decl_buffer([1], "uint8")))  # the first thread wins
    return _DATA[argument]


def _field(array: tir.PrimExpr, index: int, field: int) -> tir.PrimExpr:
    # For each plain number in a call, TVM would take a backtrace.
    return tir.tvm_struct_get(array, tir.const(index), tir.const(field), "handle")


def _address(pointer: Pointer) -> tir.PrimExpr:
    data, buffer = _data(pointer.argument)
    if not pointer.offset:
        return data
    return tir.address_of(tir.BufferLoad(buffer, [_size(pointer.offset)]))


def _entry_point(entry: Entry, symbol: str) -> tir.PrimFunc:
    pointers = [_address(pointer) for pointer in entry.pointers]
    if entry.body is None:
        moves = zip(pointers[len(entry.copied_bytes) :], pointers, entry.copied_bytes, strict=False)
        copies = [tir.call_extern("handle", "memcpy", to, at, _size(n)) for to, at, n in moves]
        statement = tir.stmt_seq(*map(tir.Evaluate, copies))
    else:
        fail = tir.Evaluate(tir.call_intrin("int32", "tir.tvm_throw_last_error"))
        status = tir.Call("int32", entry.body.global_var, pointers)
        statement = tir.IfThenElse(tir.NE(status, 0), fail, None)
    for argument in sorted({pointer.argument for pointer in entry.pointers if pointer.offset}):
        data, buffer = _data(argument)
        statement = tir.LetStmt(buffer.data, data, statement)
    attrs = tvm.ir.make_node("DictAttrs", global_symbol=symbol, calling_conv=_C_PACKED_FUNC)
    return tir.PrimFunc(_PARAMETERS, statement, tvm.ir.PrimType("int32"), attrs=attrs)


def _size(size_bytes: int) -> tir.PrimExpr:
    return tir.IntImm("int64", size_bytes)
