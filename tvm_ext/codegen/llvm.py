"""Compiling kernel bodies with LLVM, behind the small entry points that the executor calls.

An entry point loads the data pointers of its node's tensors, adds the planned offsets and calls
the body. It checks no arguments: the graph that calls it was made together with it.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import tvm
from tvm import tir

from tvm_ext.codegen.bodies import Body, transform
from tvm_ext.memory.program import ALIGNMENT

_BODIES_PER_MODULE = 6
_MOST_MODULES = 8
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
    entries: dict[Entry, str], target: tvm.target.Target, runtime: tvm.relay.backend.Runtime
) -> list[tvm.runtime.Module]:
    """LLVM modules that hold the entry points under their symbols, and each body once."""
    callers: dict[Body | None, list[Entry]] = {}
    for entry in entries:
        callers.setdefault(entry.body, []).append(entry)
    if not callers:
        return [tvm.get_global_func("codegen.LLVMModuleCreate")(str(target), "empty_module")]
    # LLVM's command-line options are global, and a system library registers one module.
    alone = "cl-opt" in target.attrs or ("system-lib" in runtime and runtime["system-lib"])
    count = 1 if alone else min(-(-len(callers) // _BODIES_PER_MODULE), _MOST_MODULES)
    groups = list(callers.items())

    def optimize(mod: tvm.IRModule) -> tvm.runtime.Module:
        with target:
            return tvm.get_global_func("target.build.llvm")(mod, target)

    # Passes run here, under the caller's context; only LLVM runs on other threads.
    with ThreadPoolExecutor(min(count, os.cpu_count() or 1)) as pool:
        jobs = []
        for index in range(count):
            mod = _module(groups[index::count], entries, target)
            jobs.append(pool.submit(optimize, mod.with_attr("runtime", runtime)))
        return [job.result() for job in jobs]


def _module(
    groups: Sequence[tuple[Body | None, list[Entry]]],
    symbols: dict[Entry, str],
    target: tvm.target.Target,
) -> tvm.IRModule:
    names = {body: tvm.ir.GlobalVar(body.name) for body, _ in groups if body is not None}
    bodies = tvm.IRModule({name: _internal(body, target) for body, name in names.items()})
    with target:
        for lowering in (
            tir.transform.UnrollLoop(),
            tir.transform.FP8ComputeLegalize(),
            tir.transform.FP8StorageLegalize(),
            tir.transform.BF16StorageLegalize(),
            tir.transform.LowerTVMBuiltin(),
            tir.transform.LowerCustomDatatypes(),
            tir.transform.LowerIntrin(),
        ):
            bodies = lowering(bodies)
    functions = {
        name: function.with_body(_without_value_lets(function.body))
        for name, function in bodies.functions.items()
    }
    for body, entries in groups:
        for entry in entries:
            function = _entry_point(entry, symbols[entry], names[body] if body else None)
            functions[tvm.ir.GlobalVar(symbols[entry])] = function
    return tvm.IRModule(functions)


def _internal(body: Body, target: tvm.target.Target) -> tir.PrimFunc:
    """A compute scope becomes an LLVM function that is never inlined, on `noalias` pointers."""
    zero = tir.const(0, "int32")
    statement = tir.AttrStmt(zero, "compute_scope", tir.StringImm(body.name), body.statement)
    for pointer in body.pointers:
        statement = tir.AttrStmt(pointer, "storage_alignment", ALIGNMENT, statement)
    statement = tir.AttrStmt(zero, "device_id", zero, statement)
    attrs = tvm.ir.make_node("DictAttrs", target=target, **{"tir.noalias": tir.const(True)})
    return tir.PrimFunc(body.pointers, statement, tvm.ir.PrimType("int32"), attrs=attrs)


def _without_value_lets(statement: tir.Stmt) -> tir.Stmt:
    """Bind floats and vectors through the stack, from where LLVM lifts them into registers.

    TVM emits a #dbg_declare for each let, and LLVM 22 accepts only pointers and integers there.
    """
    loads = {}

    def rebind(let: tir.LetStmt | tir.Let) -> tir.Stmt | tir.PrimExpr | None:
        dtype = let.var.dtype
        if "x" not in dtype and "float" not in dtype:
            return None
        if isinstance(let, tir.Let):
            return tir.stmt_functor.substitute(let.body, {let.var: let.value})
        stored = dtype.replace("uint1x", "int8x")
        slot = tir.decl_buffer([1], stored, let.var.name)
        loads[let.var] = tir.BufferLoad(slot, [0]).astype(dtype)
        body = tir.SeqStmt([tir.BufferStore(slot, let.value.astype(stored), [0]), let.body])
        return tir.Allocate(slot.data, stored, [1], tir.const(True), body)

    statement = transform(statement, rebind, "tir.LetStmt", "tir.Let")
    return tir.stmt_functor.substitute(statement, loads) if loads else statement


def _data(argument: int) -> tuple[tir.PrimExpr, tir.Buffer]:
    """The data pointer of a tensor argument, and a buffer of bytes that can be bound to it."""
    if argument not in _DATA:
        tensor = tir.tvm_struct_get(_PARAMETERS[0], argument, _VALUE_CONTENT, "handle")
        data = tir.tvm_struct_get(tensor, 0, _TENSOR_DATA, "handle")
        _DATA.setdefault(argument, (data, tir.decl_buffer([1], "uint8")))  # the first thread wins
    return _DATA[argument]


def _address(pointer: Pointer) -> tir.PrimExpr:
    data, buffer = _data(pointer.argument)
    if not pointer.offset:
        return data
    return tir.address_of(tir.BufferLoad(buffer, [_size(pointer.offset)]))


def _entry_point(entry: Entry, symbol: str, body: tvm.ir.GlobalVar | None) -> tir.PrimFunc:
    pointers = [_address(pointer) for pointer in entry.pointers]
    if body is None:
        moves = zip(pointers[len(entry.copied_bytes) :], pointers, entry.copied_bytes, strict=False)
        copies = [tir.call_extern("handle", "memcpy", to, at, _size(n)) for to, at, n in moves]
        statement = tir.stmt_seq(*map(tir.Evaluate, copies))
    else:
        fail = tir.Evaluate(tir.call_intrin("int32", "tir.tvm_throw_last_error"))
        statement = tir.IfThenElse(tir.NE(tir.Call("int32", body, pointers), 0), fail, None)
    for argument in sorted({pointer.argument for pointer in entry.pointers if pointer.offset}):
        data, buffer = _data(argument)
        statement = tir.LetStmt(buffer.data, data, statement)
    attrs = tvm.ir.make_node("DictAttrs", global_symbol=symbol, calling_conv=_C_PACKED_FUNC)
    return tir.PrimFunc(_PARAMETERS, statement, tvm.ir.PrimType("int32"), attrs=attrs)


def _size(size_bytes: int) -> tir.PrimExpr:
    return tir.IntImm("int64", size_bytes)
