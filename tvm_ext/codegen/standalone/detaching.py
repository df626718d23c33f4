"""Kernel bodies that need neither TVM's runtime nor a large stack.

    allocate a[n]                       parallel for thread in team.threads:
    parallel for i in m: f(a, i)   ->     a = scratch + thread * team.scratch_stride
                                          for i in the thread's share of m: f(a, i)

The arithmetic is untouched, so the values are the same bits on any number of threads.
"""

from dataclasses import dataclass, replace

import tvm
from tvm import tir

from tvm_ext.codegen.bodies import Body, transform
from tvm_ext.codegen.standalone.sorting import own_code
from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.sizes import most
from tvm_ext.memory.program import ALIGNMENT, aligned
from tvm_ext.support.errors import Error

_STACK_BYTES = 2048  # of one allocation; a tile of 32 vectors, which LLVM keeps in registers
_VARIABLES = ("held", "registers")  # `Code`'s names for what LLVM takes apart, however large
_LAUNCH, _BARRIER = "pragma_parallel_launch_point", "pragma_parallel_barrier_when_finish"
_THREADS, _SCRATCH_STRIDE = 0, 1  # the first fields of `struct team`


@dataclass(frozen=True)
class Detached:
    body: Body  # its last two pointers are the team and the scratch
    scratch_bytes: int  # for each thread
    is_parallel: bool
    sorts: bool


def detach(body: Body, *, has_threads: bool, sort_symbol: str) -> Detached:
    rewriter = _Rewriter(body, has_threads, sort_symbol)
    statement = rewriter.rewrite(body.statement)
    pointers = (*body.pointers, rewriter.team.data, rewriter.scratch.data)
    detached = replace(body, pointers=pointers, statement=statement)
    return Detached(detached, rewriter.scratch_bytes, rewriter.is_parallel, rewriter.sorts)


class _Rewriter:
    def __init__(self, body: Body, has_threads: bool, sort_symbol: str) -> None:
        self._name, self._has_threads, self._sort_symbol = body.name, has_threads, sort_symbol
        self.team = tir.decl_buffer([2], "int32", "team")
        self.scratch = tir.decl_buffer([1], "uint8", "scratch")
        self.scratch_bytes = 0
        self.is_parallel = self.sorts = False
        self._has_barrier = False
        self._ranges = tvm.arith.Analyzer()
        for symbol in body.sizes:
            self._ranges.update(symbol.var, tvm.arith.ConstIntBound(0, most(symbol.size)))

    def rewrite(self, statement: tir.Stmt) -> tir.Stmt:
        kinds = ("tir.Evaluate", "tir.AssertStmt", "tir.AttrStmt")
        statement = transform(statement, self._without_runtime, *kinds)
        statement = tir.stmt_functor.ir_transform(
            statement, self._on_threads, lambda _: None, ["tir.For", "tir.AttrStmt"]
        )
        return self._in_scratch(statement, tir.const(0, "int64"))

    def _without_runtime(self, node: tir.Stmt) -> tir.Stmt | None:
        if isinstance(node, tir.AssertStmt):
            fail = tir.Evaluate(tir.call_intrin("int32", "tir.tvm_throw_last_error"))
            return tir.IfThenElse(node.condition, node.body, fail)
        if isinstance(node, tir.AttrStmt):
            # Each loop gets a launch of its own, which ends in a barrier anyway.
            self._has_barrier |= node.attr_key == _BARRIER
            is_idle = node.attr_key in (_BARRIER, "pragma_parallel_stride_pattern")
            return node.body if is_idle else None
        call = node.value
        if isinstance(call, tir.Call) and call.op.name == "tir.tvm_call_packed":
            self.sorts = True
            return own_code(call, self._sort_symbol)
        return None

    def _on_threads(self, node: tir.Stmt) -> tir.Stmt | None:
        if isinstance(node, tir.For):
            return self._launched(node) if node.kind == tir.ForKind.PARALLEL else None
        if node.attr_key != _LAUNCH:
            return None
        return self.rewrite(node.body) if self._has_barrier else self._launched(node.body)

    def _launched(self, region: tir.Stmt) -> tir.Stmt:
        thread = tir.Var("thread", "int32") if self._has_threads else tir.const(0, "int32")
        threads = self.team[_THREADS] if self._has_threads else tir.const(1, "int32")
        region = transform(region, lambda loop: _share(loop, thread, threads), "tir.For")
        start = thread.astype("int64") * self.team[_SCRATCH_STRIDE].astype("int64")
        region = self._in_scratch(region, start)
        if not self._has_threads:
            return region
        self.is_parallel = True
        # TVM makes a closure of the variables in order of use, so `launch` finds the team first.
        return tir.For(thread, 0, threads, tir.ForKind.PARALLEL, region)

    def _in_scratch(self, statement: tir.Stmt, start: tir.PrimExpr) -> tir.Stmt:
        places: dict[tir.Var, int] = {}

        def move(node: tir.Allocate) -> tir.Stmt | None:
            is_fixed = all(isinstance(extent, tir.IntImm) for extent in node.extents)
            size_bytes = self._largest_bytes(node, statement)
            if is_fixed and (size_bytes <= _STACK_BYTES or node.buffer_var.name in _VARIABLES):
                notes = {**node.annotations, "disable_lower_builtin": tir.const(True)}
                return tir.Allocate(
                    node.buffer_var, node.dtype, node.extents, node.condition, node.body, notes
                )
            places[node.buffer_var] = self.scratch_bytes
            self.scratch_bytes += aligned(size_bytes)
            return node.body

        moved = transform(statement, move, "tir.Allocate")
        if not places:
            return moved
        # In a function of its own the pointers are `noalias`, as the allocations were.
        moved = tir.AttrStmt(0, "compute_scope", tir.StringImm(f"{self._name}_share"), moved)
        # Without a statement after it, TVM's debug information stays in that function.
        moved = tir.SeqStmt([moved, tir.Evaluate(1)])
        for pointer, offset in places.items():
            moved = tir.AttrStmt(pointer, "storage_alignment", ALIGNMENT, moved)
            place = tir.address_of(tir.BufferLoad(self.scratch, [start + offset]))
            moved = tir.LetStmt(pointer, place, moved)
        return moved

    def _largest_bytes(self, node: tir.Allocate, within: tir.Stmt) -> int:
        if not all(isinstance(extent, tir.IntImm) for extent in node.extents):
            transform(within, self._note_range, "tir.For")
        bounds = [self._ranges.const_int_bound(extent).max_value for extent in node.extents]
        size_bytes = TensorType(tuple(bounds), str(node.dtype)).size_bytes
        if size_bytes >= 2**30:
            raise Error(
                f"TVM's kernel {self._name} allocates memory that has no useful bound, and a "
                "standalone library allocates nothing. Build for TVM's runtime."
            )
        return size_bytes

    def _note_range(self, loop: tir.For) -> None:
        last = self._ranges.const_int_bound(loop.extent).max_value - 1
        self._ranges.update(loop.loop_var, tvm.arith.ConstIntBound(0, last), True)


def _share(loop: tir.For, thread: tir.PrimExpr, threads: tir.PrimExpr) -> tir.Stmt | None:
    """One unbroken run of the iterations. Runs differ in length by one at most."""
    if loop.kind != tir.ForKind.PARALLEL:
        return None
    dtype, total = loop.loop_var.dtype, loop.extent.astype("int64")
    first, end = (
        tir.truncdiv(total * (thread + step).astype("int64"), threads.astype("int64")).astype(dtype)
        for step in (0, 1)
    )
    counter, loaded, start = (tir.Var(name, dtype) for name in ("step", "loaded", "first"))
    body = tir.LetStmt(loop.loop_var, start + counter, loop.body)
    steps = tir.For(counter, tir.const(0, dtype), end - start, tir.ForKind.SERIAL, body)
    # TVM divides faster what it can see is not negative.
    return tir.LetStmt(loaded, first, tir.LetStmt(start, tir.max(loaded, 0), steps))
