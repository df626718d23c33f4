"""The k largest or smallest elements along an axis, without sorting the rest.

The best so far are kept in order on the stack, as integers that compare as the elements do. Few
elements beat the last of them, and each that does is inserted in one pass over vectors.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tvm import tir

from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.index_map import Shape
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.ir.sizes import is_free, most
from tvm_ext.kernels.arguments import Arguments
from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import INDEX, Index, as_expr, ceil_div
from tvm_ext.kernels.emit.places import Place
from tvm_ext.kernels.emit.vectors import Value, convert, literal, reinterpret, splat
from tvm_ext.kernels.kernel import Kernel, Schedule
from tvm_ext.kernels.select.formulas import Declined, Operands
from tvm_ext.kernels.select.matcher import Fused, Matcher, Proposal

_MOST = 1024  # kept; on a rising input, each element takes a pass over them
_HIGHEST, _NAN = 2**31 - 1, 0x7FC00000


@dataclass(frozen=True)
class Top(Kernel):
    """Of equal elements the first wins, and NaN is the largest."""

    shape: Shape  # as (outer, axis, inner)
    count: int
    is_ascending: bool
    gives_values: bool  # rather than positions
    data: Formula

    @property
    def kind(self) -> str:
        return "top"

    @property
    def cycles(self) -> float:
        return 4 * most(math.prod(self.shape))

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, lanes, (outer, length, inner) = arguments.code, self.cpu.lanes, self.shape
        vectors = ceil_div(self.count, lanes)
        # A first vector of keys that nothing beats ends each insertion.
        keys, places = (code.scratch("int32", (1 + vectors) * lanes) for _ in range(2))
        for row, column in code.tasks(outer, inner):

            def element(position: Index) -> Value:
                return arguments.value(self.data, Place(self.shape, (row, position, column), 1))

            for vector in code.loop(1 + vectors):
                code.store(keys, vector * lanes, literal(~_HIGHEST, "int32", lanes))
                code.store(places, vector * lanes, literal(0, "int32", lanes))
            code.store(keys, 0, literal(_HIGHEST, "int32", lanes))
            for position in code.loop(length):
                key = code.hold(self._key(code, element(position)))
                with code.when(key > keys.load(lanes + self.count - 1)):
                    new = key, convert(as_expr(position), "int32")
                    for vector in code.loop(vectors):
                        self._insert(code, (keys, places), new, (vectors - vector) * lanes)
            for rank in code.loop(self.count):
                place = code.hold(convert(places.load(lanes + rank), INDEX))
                value = element(place) if self.gives_values else place
                at = (row * self.count + rank) * inner + column
                code.store(arguments.result, at, convert(value, arguments.result.dtype))

    def _key(self, code: Code, value: Value) -> Value:
        value = code.hold(value)
        key = convert(value, "int32")
        if self.data.dtype == "float32":
            bits = code.hold(reinterpret(value, "int32"))
            size = code.hold(bits & _HIGHEST)
            signed = tir.Select(bits < 0, -size, size)
            key = tir.Select(tir.isnan(value), literal(_NAN, "int32", 1), signed)
        return -key if self.is_ascending else key

    def _insert(
        self, code: Code, arrays: tuple[Array, Array], new: tuple[Value, Value], at: Index
    ) -> None:
        """In one vector, what is worse than the new element moves up by a place."""
        lanes = self.cpu.lanes
        old = [[code.hold(array.load(at - n, lanes)) for n in (0, 1)] for array in arrays]
        stays, follows = (tir.GE(keys, splat(new[0], lanes)) for keys in old[0])
        for array, (own, before), value in zip(arrays, old, new, strict=True):
            moved = tir.Select(follows, splat(value, lanes), before)
            code.store(array, at, tir.Select(stays, own, moved))


class TopMatcher(Matcher):
    def proposals(self, node: Node) -> Iterator[Proposal]:
        call = node.inputs[0] if node.kind is Kind.ITEM else node
        if call.op == "topk" and call.is_static and not isinstance(node.type, tuple):
            is_first = node.kind is Kind.ITEM and node.index == 0
            yield partial(self._fuse, call, is_first or call.attrs["ret_type"] == "values")

    def _fuse(self, call: Node, gives_values: bool) -> Fused:
        data, count = call.inputs[0], call.attrs["k"]
        shape, axis = data.shape, call.attrs["axis"] % len(data.shape)
        if data.tensor.dtype not in ("float32", "int16", *BYTE_DTYPES):
            raise Declined(f"topk on {data.tensor.dtype} has no kernel of ours")
        if is_free(shape[axis]) or not data.tensor.elements:
            raise Declined("its axis is free or empty")
        if not 0 < count <= min(shape[axis], _MOST):
            raise Declined(f"it sorts its whole axis, or keeps over {_MOST} elements")
        operands = Operands(self.groups.stored, computed={call: None})
        cut = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        order = bool(call.attrs["is_ascend"])
        return Fused(
            Top(self.cpu, cut, count, order, gives_values, operands.formula(data)), operands
        )
