"""Kernel bodies: lowered TIR on bare pointers, which allocates nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import tvm
from tvm import tir

from tvm_ext.ir.graph import TensorType, address
from tvm_ext.ir.index_map import strides_of
from tvm_ext.ir.sizes import Symbol, as_tir, most, read_extent, symbols_in

_SMALL_BYTES = 1024  # below this LLVM may keep an allocation in registers
_STACK_LIMIT_BYTES = 128 * 1024
_ON_STACK = "disable_lower_builtin"


@dataclass(frozen=True, eq=False)
class Body:
    name: str
    pointers: tuple[tir.Var, ...]  # arguments, results, workspaces
    statement: tir.Stmt
    workspace_bytes: tuple[int, ...]
    unaligned: frozenset[int] = frozenset()  # the pointers that are aligned only like an element
    symbol: str | None = None  # under which it is exported; without one it is private
    is_ours: bool = False  # and so vectorised and unrolled as it should run

    @staticmethod
    def of(name: str, function: tir.PrimFunc, *, is_ours: bool = False) -> Body:
        """The function's body, with its large allocations turned into parameters."""
        workspaces: dict[tir.Var, int] = {}

        def hoist(node: tir.Stmt) -> tir.Stmt | None:
            if not isinstance(node, tir.Allocate) or (size := _heap_bytes(node)) is None:
                return None
            if size < _SMALL_BYTES:
                return _on_stack(node)
            workspaces[node.buffer_var] = size
            return node.body

        def keep_private(node: tir.Stmt) -> tir.Stmt | None:
            return transform(node, _on_stack, "tir.Allocate") if _starts_threads(node) else None

        statement = tir.stmt_functor.ir_transform(
            function.body, keep_private, hoist, ["tir.For", "tir.AttrStmt", "tir.Allocate"]
        )
        tensors = [function.buffer_map[parameter].data for parameter in function.params]
        sizes = tuple(workspaces.values())
        return Body(name, (*tensors, *workspaces), statement, sizes, is_ours=is_ours)

    @cached_property
    def global_var(self) -> tvm.ir.GlobalVar:
        """What a caller calls, for a status that is 0 on success."""
        return tvm.ir.GlobalVar(self.name)

    @cached_property
    def sizes(self) -> tuple[Symbol, ...]:
        """The free dimensions that it takes after its pointers, as int32."""
        return symbols_in(self.statement)

    def without(self, unused: list[int]) -> Body:
        return replace(
            self, pointers=tuple(p for i, p in enumerate(self.pointers) if i not in unused)
        )

    def overwriting(self, argument: int, result: int) -> Body:
        """The variant that has one pointer for both.

        Dropping `noalias` would not do: TVM also tells LLVM, by type-based alias metadata, that
        different pointers never meet. One pointer is exact, and still lets LLVM vectorise.
        """
        merged = {self.pointers[result]: self.pointers[argument]}
        statement = tir.stmt_functor.substitute(self.statement, merged)
        name = f"{self.name}_over_{argument}"
        return replace(self.without([result]), name=name, statement=statement)

    def elementwise_arguments(self) -> tuple[int, ...]:
        """For a body with one store, the arguments that it reads only where it writes."""
        accesses: list[tir.BufferLoad | tir.BufferStore] = []
        transform(self.statement, accesses.append, "tir.BufferLoad", "tir.BufferStore")
        stores = [access for access in accesses if isinstance(access, tir.BufferStore)]
        if len(stores) != 1 or self.workspace_bytes:
            return ()
        store, bits = stores[0], tvm.DataType(stores[0].buffer.dtype).bits
        in_step: dict[int, bool] = {}
        for access in accesses:
            pointer = address(access.buffer.data)
            in_step[pointer] = (
                in_step.get(pointer, True)
                and tvm.DataType(access.buffer.dtype).bits == bits
                and tvm.ir.structural_equal(access.indices, store.indices)
            )
        return tuple(i for i, p in enumerate(self.pointers[:-1]) if in_step.get(address(p)))


class LateBody(Body):
    """A kernel of ours without workspaces, which is written when its code is first read."""

    def __init__(self, name: str, write: Callable[[], Body]) -> None:
        vars(self).update(name=name, workspace_bytes=(), is_ours=True, _write=write)

    def __getattr__(self, field: str) -> Any:
        if field not in ("pointers", "statement"):
            raise AttributeError(field)
        return getattr(self._written, field)

    @cached_property
    def _written(self) -> Body:
        body = self._write()
        assert not body.workspace_bytes, self.name
        return body

    def overwriting(self, argument: int, result: int) -> Body:
        name = f"{self.name}_over_{argument}"
        return LateBody(name, lambda: self._written.overwriting(argument, result))


def with_shapes(function: tir.PrimFunc, shapes: Sequence[tuple[int, ...]]) -> tir.PrimFunc:
    """Fill in the extents that some of TVM's kernels, such as topk, read from their arguments."""
    known = {}
    for parameter, shape in zip(function.params, shapes, strict=True):
        buffer = function.buffer_map[parameter]
        for symbol, value in (
            *zip(buffer.shape, shape, strict=False),
            *zip(buffer.strides, strides_of(shape), strict=False),
            (buffer.elem_offset, 0),
        ):
            if isinstance(symbol, tir.Var) and read_extent(symbol) is None:
                known[symbol] = as_tir(value, symbol.dtype)
    if not known:
        return function
    return function.with_body(tir.stmt_functor.substitute(function.body, known))


def transform(statement: tir.Stmt, rule: Callable, *kinds: str) -> tir.Stmt:
    """Rewrite the nodes of these kinds, innermost first; None keeps a node."""
    return tir.stmt_functor.ir_transform(statement, None, rule, list(kinds))


def _starts_threads(node: tir.Stmt) -> bool:
    if isinstance(node, tir.AttrStmt):
        return node.attr_key == "pragma_parallel_launch_point"
    return isinstance(node, tir.For) and node.kind == tir.ForKind.PARALLEL


def _heap_bytes(node: tir.Allocate) -> int | None:
    """The size of an allocation, at the bounds; None if the data set it, or it is on the stack."""
    if _ON_STACK in node.annotations or None in (extents := [*map(read_extent, node.extents)]):
        return None
    elements = math.prod(most(extent or 0) for extent in extents)
    return TensorType((elements,), str(node.dtype)).size_bytes


def _on_stack(node: tir.Allocate) -> tir.Stmt | None:
    """What is too large for a thread's stack stays with TVM's workspace pool."""
    size = _heap_bytes(node)
    if size is None or size > _STACK_LIMIT_BYTES:
        return None
    annotations = {**node.annotations, _ON_STACK: tir.const(True)}
    return tir.Allocate(
        node.buffer_var, node.dtype, node.extents, node.condition, node.body, annotations
    )
