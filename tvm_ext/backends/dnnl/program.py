"""The code of one oneDNN region: a set-up that runs once, and a run that shares nothing writable.

oneDNN picks layouts for the CPU that it finds, so the set-up, not the compiler, learns which
reorders are needed and how large each buffer is. It makes the primitives and packs the weights.
A run takes one block of TVM's workspace for all activations, and executes the primitives.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm

from tvm_ext.backends.dnnl import library as api
from tvm_ext.backends.dnnl.assembly import Cell, Module, Routine, Word
from tvm_ext.backends.dnnl.entry import write_entry

_ALIGNMENT = 64
_DLTENSOR_BYTE_OFFSET = 40
_MAX_ARGUMENTS = 5


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]  # as in Relay
    order: tuple[int, ...]  # the Relay axes in the order in which `descriptor` lists them
    descriptor: Cell
    pointer: Word  # for a constant, valid in the set-up too
    slots: frozenset[int] = frozenset()  # the parts of the workspace that it may lie in
    is_constant: bool = False
    is_private: bool = False  # surely in the workspace, not in the caller's memory
    is_plain: bool = False  # known to be compact, with Relay's axes in Relay's order


def plain_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Program:
    def __init__(self, symbol: str) -> None:
        self.symbol = symbol
        self.module = Module()
        self.library = api.Library(self.module)
        self.setup = Routine(self.module, "internal i32 @setup()")
        self.run = Routine(self.module, "internal i32 @run(i64 %args, i64 %workspace, i64 %stream)")
        self._release = Routine(self.module, f"hidden i32 @{symbol}_release()")
        self.engine = self.create("dnnl_engine_create", api.CPU, 0)
        self._setup_stream = self.create("dnnl_stream_create", self.engine, api.IN_ORDER)
        self._lists = {code: code.stack(2 * _MAX_ARGUMENTS) for code in (self.setup, self.run)}
        self._slots: list[tuple[Cell, Cell]] = []  # offset and size in bytes
        self._busy: set[int] = set()
        self._scratchpad = self._take_slot()
        self._argument_count = 0

    def create(self, function: str, *arguments: Word | float) -> Cell:
        return self.library.create(self.setup, function, *arguments)

    def configure(self, function: str, *arguments: Word | float) -> None:
        self.library.call(self.setup, function, *arguments)

    def strided(self, dims: Sequence[int], strides: Sequence[int]) -> Cell:
        dims, strides = dims or [1], strides or [1]
        shape, steps = self.module.words(dims), self.module.words(strides)
        return self.create("dnnl_memory_desc_create_with_strides", len(dims), shape, api.F32, steps)

    def plain(self, shape: Sequence[int], order: Sequence[int] | None = None) -> Cell:
        """Relay's own layout, with the axes listed in this order."""
        strides, order = plain_strides(shape), range(len(shape)) if order is None else order
        return self.strided([shape[axis] for axis in order], [strides[axis] for axis in order])

    def undecided(self, dims: Sequence[int]) -> Cell:
        """A descriptor that leaves the layout to the primitive."""
        shape = self.module.words(dims)
        return self.create(
            "dnnl_memory_desc_create_with_tag", len(dims), shape, api.F32, api.ANY_FORMAT
        )

    def attributes(self) -> Cell:
        attributes = self.create("dnnl_primitive_attr_create")
        # The library's own scratchpad would tie a primitive to the thread that made it.
        self.configure("dnnl_primitive_attr_set_scratchpad_mode", attributes, api.USER_SCRATCHPAD)
        return attributes

    def chosen(self, plan: Cell, role: int) -> Cell:
        """The layout that a primitive descriptor wants for one of its arguments."""
        query = self.library.function("dnnl_primitive_desc_query_md")
        return self.setup.keep(self.setup.call(query, plan, api.QUERY_ARGUMENT, role))

    def argument(self, shape: tuple[int, ...]) -> Tensor:
        """The next of the packed function's arguments: inputs, and then outputs."""
        tensor = self.run.load("%args", 8 * self._argument_count)
        self._argument_count += 1
        offset = self.run.load(tensor, _DLTENSOR_BYTE_OFFSET)
        pointer = self.run.combine("add", self.run.load(tensor), offset)
        return Tensor(shape, tuple(range(len(shape))), self.plain(shape), pointer, is_plain=True)

    def constant(self, array: np.ndarray) -> Tensor:
        order, pointer = tuple(range(array.ndim)), self.module.data(array.tobytes())
        descriptor = self.plain(array.shape)
        return Tensor(array.shape, order, descriptor, pointer, is_constant=True, is_plain=True)

    def new(self, shape: tuple[int, ...], order: tuple[int, ...], descriptor: Cell) -> Tensor:
        slot = self._take_slot()
        self._grow(slot, descriptor)
        return Tensor(
            shape, order, descriptor, self._pointer(slot), frozenset([slot]), is_private=True
        )

    def keep_only(self, tensors: Sequence[Tensor]) -> None:
        """Let later tensors reuse the memory of all others."""
        self._busy = {self._scratchpad}.union(*(tensor.slots for tensor in tensors))

    def listed(self, tensor: Tensor, order: tuple[int, ...]) -> Tensor:
        """The same memory, described with its axes in another order."""
        if order == tensor.order:
            return tensor
        places = np.array([order.index(axis) for axis in tensor.order], "<i4")
        permutation = self.module.data(places.tobytes())
        descriptor = self.create("dnnl_memory_desc_permute_axes", tensor.descriptor, permutation)
        return replace(tensor, order=order, descriptor=descriptor)

    def reshaped(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The tensor in Relay's own layout, with a shape of as many elements."""
        if not tensor.is_plain:
            tensor = self.converted(tensor, self.plain(tensor.shape, tensor.order))
        order, descriptor = tuple(range(len(shape))), self.plain(shape)
        return replace(tensor, shape=shape, order=order, descriptor=descriptor, is_plain=True)

    def converted(self, tensor: Tensor, descriptor: Cell) -> Tensor:
        """The tensor in another layout. If that turns out to be its own, nothing is copied."""
        if tensor.is_constant:
            return self._packed(tensor, descriptor)
        compare = self.library.function("dnnl_memory_desc_equal")
        equal = self.setup.keep(
            self.setup.call(compare, tensor.descriptor, descriptor, returns_int=True)
        )
        slot = self._take_slot()
        copy = Tensor(tensor.shape, tensor.order, descriptor, self._pointer(slot))
        with self.setup.when("eq", equal), self.run.when("eq", equal):
            self._grow(slot, descriptor)
            self.copy(tensor, copy)
        pointer = self.run.select(
            self.run.combine("icmp eq", equal, 0), copy.pointer, tensor.pointer
        )
        return replace(
            copy, pointer=pointer, slots=tensor.slots | {slot}, is_private=tensor.is_private
        )

    def copy(self, source: Tensor, destination: Tensor) -> None:
        self.execute(self._reorder(source, destination), {api.SRC: source, api.DST: destination})

    def execute(self, plan: Cell, arguments: Mapping[int, Tensor]) -> None:
        """Make the primitive of this descriptor in the set-up, and execute it in each run."""
        scratch = Tensor((), (), self.chosen(plan, api.SCRATCHPAD), self._pointer(self._scratchpad))
        self._grow(self._scratchpad, scratch.descriptor)
        self._launch(self.run, "%stream", plan, {**arguments, api.SCRATCHPAD: scratch})

    def finish(self, triple: str) -> tvm.runtime.Module:
        workspace_bytes: Word = _ALIGNMENT
        for offset, size in self._slots:
            self.setup.store(workspace_bytes, offset.address)
            workspace_bytes = self.setup.combine("add", workspace_bytes, size)
        total = self.setup.keep(workspace_bytes)
        write_entry(
            self.symbol, self.library, self.module, self.engine, total, self._argument_count
        )
        hook = f"{{ i32, ptr, ptr }} {{ i32 65535, ptr @{self.symbol}_release, ptr null }}"
        line = f"@llvm.global_dtors = appending global [1 x {{ i32, ptr, ptr }}] [{hook}]"
        self.module.declarations[line] = None
        return self.module.load(triple)

    def _reorder(self, source: Tensor, destination: Tensor, *, at_run: bool = True) -> Cell:
        ends = source.descriptor, self.engine, destination.descriptor, self.engine
        attributes = self.attributes() if at_run else 0
        return self.create("dnnl_reorder_primitive_desc_create", *ends, attributes)

    def _packed(self, tensor: Tensor, descriptor: Cell) -> Tensor:
        code = self.setup
        pointer = code.keep(code.libc("aligned_alloc", _ALIGNMENT, self._size(descriptor)))
        code.fail_if("eq", pointer, message="out of memory for oneDNN's packed weights.")
        self._release.libc("free", pointer)
        packed = replace(tensor, descriptor=descriptor, pointer=pointer, is_plain=False)
        plan = self._reorder(tensor, packed, at_run=False)
        self._launch(code, self._setup_stream, plan, {api.SRC: tensor, api.DST: packed})
        return packed

    def _launch(
        self, code: Routine, stream: Word, plan: Cell, tensors: Mapping[int, Tensor]
    ) -> None:
        primitive, pairs = self.create("dnnl_primitive_create", plan), self._lists[code]
        for index, (role, tensor) in enumerate(tensors.items()):  # an array of dnnl_exec_arg_t
            code.store(role, pairs, 16 * index)
            memory = code.combine("add", pairs, 16 * index + 8)
            self.library.call(
                code, "dnnl_memory_create", memory, tensor.descriptor, self.engine, tensor.pointer
            )
        self.library.call(code, "dnnl_primitive_execute", primitive, stream, len(tensors), pairs)
        for index in range(len(tensors)):
            code.call(
                self.library.function("dnnl_memory_destroy"), code.load(pairs, 16 * index + 8)
            )

    def _take_slot(self) -> int:
        slot = min(set(range(len(self._slots) + 1)) - self._busy)
        if slot == len(self._slots):
            self._slots.append((self.module.cell(), self.module.cell()))
        self._busy.add(slot)
        return slot

    def _pointer(self, slot: int) -> str:
        return self.run.combine("add", "%workspace", self._slots[slot][0])

    def _size(self, descriptor: Cell) -> str:
        size = self.setup.call(self.library.function("dnnl_memory_desc_get_size"), descriptor)
        return self.setup.combine("and", self.setup.combine("add", size, _ALIGNMENT), -_ALIGNMENT)

    def _grow(self, slot: int, descriptor: Cell) -> None:
        size, needed = self._slots[slot][1], self._size(descriptor)
        with self.setup.when("ugt", needed, size):
            self.setup.store(needed, size.address)
