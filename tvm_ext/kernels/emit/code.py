"""Writing lowered TIR as ordinary Python: `for i in code.loop(n): code.store(...)`.

Each of the generators below runs the caller's loop body once for each piece of code that it
emits, and yields the symbolic index.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import tir

from tvm_ext.ir.graph import TensorType
from tvm_ext.kernels.emit.indices import (
    INDEX,
    Index,
    as_expr,
    ceil_div,
    digits_of,
    is_extent,
    least,
    quotient,
    ramp,
)
from tvm_ext.kernels.emit.vectors import (
    Value,
    dtype_of,
    intrinsic,
    lanes_in,
    lanes_of,
    splat,
    vector_type,
)

LINE_BYTES = 64
# To read, into L2, as data. For each plain number in a call, TVM would take a backtrace.
_INTO_L2 = [tir.IntImm("int32", flag) for flag in (0, 2, 1)]


@dataclass(frozen=True)
class Array:
    """Flat memory."""

    buffer: tir.Buffer
    dtype: str

    def load(self, index: Index, lanes: int = 1, stride: int = 1) -> Value:
        if stride == 0:
            return splat(self.load(index), lanes)
        if not (isinstance(index, int) and lanes == 1):
            return tir.BufferLoad(self.buffer, _indices(index, lanes, stride))
        if index not in self._elements:
            self._elements[index] = tir.BufferLoad(self.buffer, _indices(index, 1))
        return self._elements[index]

    @functools.cached_property
    def _elements(self) -> dict[int, Value]:
        return {}


def _indices(index: Index, lanes: int, stride: int = 1) -> Sequence[Value]:
    if isinstance(index, int) and isinstance(stride, int):
        return _fixed_indices(index, lanes, stride)
    return [ramp(index, lanes, stride)]


# Each TIR node costs a foreign call. None ever changes, so the common ones are made once.
@functools.lru_cache(maxsize=1024)
def _fixed_indices(index: int, lanes: int, stride: int) -> Sequence[Value]:
    return tvm.runtime.convert([ramp(index, lanes, stride)])


@functools.cache
def _pointer_type(dtype: str) -> tvm.ir.PointerType:
    return tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global")


def _flat(data: tir.Var, dtype: str, elements: int) -> Array:
    return Array(tir.decl_buffer(_indices(elements, 1), dtype, data.name, data=data), dtype)


def _pointer(name: str, dtype: str) -> tir.Var:
    return tir.Var(name, _pointer_type(dtype))


@dataclass(frozen=True)
class Tables:
    """A CPU with fused multiply-adds that looks up `lanes` values in its registers at once."""

    lanes: int
    size: int
    look_up: Callable[[Sequence[int], Value], Value]  # int32 entries, by each lane's lowest bits


class Code:
    def __init__(
        self, parameters: Sequence[TensorType], *, parallel: bool = False, counter: str = INDEX,
        has_fmax: bool = False, tables: Tables | None = None,
    ) -> None:  # fmt: skip
        self._parallel, self._counter, self._has_fmax = parallel, counter, has_fmax
        self.tables = tables
        self._buffers = [
            tir.decl_buffer(t.shape, t.dtype, f"p{i}", data=_pointer(f"p{i}", t.dtype))
            for i, t in enumerate(parameters)
        ]
        pairs = zip(self._buffers, parameters, strict=True)
        self.parameters = [_flat(buffer.data, t.dtype, t.elements) for buffer, t in pairs]

        self._block: list[tir.Stmt] = []
        self._definitions: dict[str, None] = {}
        # The stack of one thread.
        self._arrays: list[tuple[Array, str, int]] = []
        self._pools: dict[str, tuple[Array, int]] = {}
        self._zero: Array | None = None  # volatile

    def function(self, name: str) -> tir.PrimFunc:
        body = self._with_stack(_sequence(self._block))
        if any(isinstance(s, tir.For) and s.kind == tir.ForKind.PARALLEL for s in self._block):
            body = tir.AttrStmt(0, "pragma_parallel_launch_point", 1, body)
        for definition in self._definitions:
            body = tir.AttrStmt(0, "pragma_import_llvm", tir.StringImm(definition), body)
        for array in self.parameters:
            body = tir.DeclBuffer(array.buffer, body)
        handles = [tir.Var(f"{buffer.name}_handle", "handle") for buffer in self._buffers]
        buffers = dict(zip(handles, self._buffers, strict=True))
        function = tir.PrimFunc(handles, body, buffer_map=buffers)
        return function.with_attr({"global_symbol": name, "tir.noalias": True})

    def define(self, llvm_ir: str) -> None:
        """A function that the code may call as an external one. LLVM inlines it."""
        self._definitions[llvm_ir] = None

    def resize_last(self, parameter: TensorType) -> Array:
        """Give the last parameter another shape, and return all of its memory."""
        old = self._buffers[-1]
        self._buffers[-1] = tir.decl_buffer(parameter.shape, old.dtype, old.name, data=old.data)
        self.parameters.append(_flat(old.data, old.dtype, parameter.elements))
        return self.parameters[-1]

    def store(self, array: Array, index: Index, value: Index) -> None:
        value = as_expr(value)
        lanes = 1 if lanes_in(array.dtype) > 1 else lanes_of(value)
        self._block.append(tir.BufferStore(array.buffer, value, _indices(index, lanes)))

    def prefetch(self, array: Array, index: Index) -> None:
        """Start to bring a line into the L2 cache. Any address is allowed."""
        address = tir.call_intrin("handle", "tir.address_of", array.load(index))
        self._block.append(tir.Evaluate(tir.Call("int32", "tir.prefetch", [address, *_INTO_L2])))

    def scratch(self, dtype: str, elements: int) -> Array:
        """Memory on this thread's stack, aligned to a cache line."""
        lines = ceil_div(elements * np.dtype(dtype).itemsize, LINE_BYTES)

        # TVM aligns the stack to 16 bytes at most, but LLVM aligns a vector to its size.
        line = vector_type(dtype, LINE_BYTES // np.dtype(dtype).itemsize)
        # Two variables of one name can abort LLVM, in its debug information.
        array = _flat(_pointer(f"scratch{len(self._arrays)}", line), dtype, elements)
        self._arrays.append((array, line, lines))
        return array

    def registers(self, dtype: str, count: int = 1) -> Array:
        """Variables. They stay in registers if every index is constant after unrolling."""
        array = _flat(_pointer("registers", dtype), dtype, count)
        self._arrays.append((array, dtype, count))
        return array

    def variable(self, initial: Index) -> Array:
        array = self.registers(str(as_expr(initial).dtype))
        self.store(array, 0, initial)
        return array

    def hold(self, value: Index) -> Index:
        """Compute a value once, here.

        A `Let` would do, but TVM's analyzer expands chains of them to exponential size.
        """
        if is_extent(value) or isinstance(value, tir.Var | tir.IntImm):
            return value
        dtype = dtype_of(as_expr(value))
        pool, used = self._pools.get(dtype) or (_flat(_pointer("held", dtype), dtype, 1), 0)
        self._pools[dtype] = pool, used + 1
        self._block.append(tir.BufferStore(pool.buffer, as_expr(value), _indices(used, 1)))
        return pool.load(used)

    def bounded(self, op: str, bound: Value, value: Value) -> Value:
        """The cheapest float "maximum" or "minimum" that keeps a NaN of `value`."""
        if self._has_fmax:
            return intrinsic(f"llvm.{op}", value.dtype, bound, value)
        return (tir.Max if op == "maximum" else tir.Min)(bound, value)

    def opaque(self, index: Index) -> Index:
        """The same index, but LLVM cannot tell, so it merges no loads that depend on it.

        Nor does it search the outer loops for the best way to step an address that starts from it.
        """
        if self._zero is None:
            self._zero = _flat(_pointer("zero", INDEX), INDEX, 1)
        return self.hold(as_expr(index) ^ self._zero.load(0))

    def loop(self, stop: Index, start: Index = 0, *, unroll: bool = False) -> Iterator[Index]:
        yield from self._for(start, stop, tir.ForKind.UNROLLED if unroll else tir.ForKind.SERIAL)

    def pieces(
        self, total: Index, size: int, *, unroll: bool = False
    ) -> Iterator[tuple[Index, int]]:
        """(start, length) of each piece: a loop over the whole ones, then what remains.

        Where that is known only at run time, it comes in pieces of one.
        """
        if not isinstance(total, int):
            whole = self.hold(quotient(total, size))
            for number in self.loop(whole):
                yield number * size, size
            if size > 1 and not (is_extent(total) and total % size == 0):
                yield from ((start, 1) for start in self.loop(total, whole * size))
            return
        for number in self.loop(total // size, unroll=unroll):
            yield number * size, size
        if total % size:
            yield total - total % size, total % size

    def piece(self, number: Index, total: int, size: int) -> Iterator[tuple[Index, Index]]:
        """(start, length) of the piece with this number, in one branch for each length.

        The length is a number unless the total is free.
        """
        if not isinstance(total, int):
            start = number * size
            yield start, size if total % size == 0 else self.hold(least(size, total - start))
            return
        whole = total // size
        if total % size == 0 or whole == 0:
            yield number * size, min(size, total)
            return
        with self.when(as_expr(number) < whole):
            yield number * size, size
        with self.when(as_expr(number) >= whole):
            yield whole * size, total % size

    @contextlib.contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        outer, self._block = self._block, []
        yield
        body = _sequence(self._block)
        outer.append(body if condition is True else tir.IfThenElse(condition, body, None))
        self._block = outer

    @contextlib.contextmanager
    def when_new(self, keys: Array, key: Index, slot: Index = 0) -> Iterator[None]:
        """Code that a thread skips if its last task had the same key."""
        with self.when(keys.load(slot) != as_expr(key)):
            self.store(keys, slot, key)
            yield

    def tasks(self, *extents: int) -> Iterator[list[Index]]:
        """The coordinates of each task. A thread takes one unbroken run of them, in order.

        There is one such loop, at the top level. Every thread runs the code around it.
        """
        kind = tir.ForKind.PARALLEL if self._parallel else tir.ForKind.SERIAL
        for task in self._for(0, math.prod(extents), kind):
            digits = zip(digits_of(task, extents), extents, strict=True)
            yield [0 if extent == 1 else self.hold(digit) for digit, extent in digits]

    def _for(self, start: Index, stop: Index, kind: tir.ForKind) -> Iterator[Index]:
        count = stop - start if is_extent(stop, start) else as_expr(stop) - start
        if isinstance(count, int) and count <= 1:
            yield from [start] * count
            return
        counter = tir.Var("i", self._counter)
        outer, self._block = self._block, []
        index, first, extent = counter, as_expr(0), as_expr(count)
        if self._counter != INDEX or not isinstance(count, int):
            index = counter.astype(INDEX)
            first, extent = first.astype(self._counter), extent.astype(self._counter)
        yield index if isinstance(start, int) and not start else index + start
        outer.append(tir.For(counter, first, extent, kind, _sequence(self._block)))
        self._block = outer

    def _with_stack(self, body: tir.Stmt) -> tir.Stmt:
        pools = [(pool, pool.dtype, used) for pool, used in self._pools.values()]
        if self._zero:
            pools.append((self._zero, INDEX, 1))
            body = tir.SeqStmt([tir.BufferStore(self._zero.buffer, as_expr(0), [as_expr(0)]), body])
            body = tir.AttrStmt(self._zero.buffer.data, "volatile_scope", 1, body)
        always, on_stack = tir.const(True), tvm.runtime.convert({"disable_lower_builtin": True})
        for array, dtype, count in self._arrays + pools:
            body = tir.DeclBuffer(array.buffer, body)
            body = tir.Allocate(array.buffer.data, dtype, [count], always, body, on_stack)
        return body


def _sequence(statements: list[tir.Stmt]) -> tir.Stmt:
    if len(statements) > 1:
        return tir.SeqStmt(statements)
    return statements[0] if statements else tir.Evaluate(0)
